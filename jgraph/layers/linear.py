"""Convolutions and dense layers."""

import math
from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext
from jgraph.frontends.stream_weights import filled, he_normal
from jgraph.layers.windows import Padding, Sizes, window_attributes


@dataclass(eq=False)
class Conv(Layer):
    """A convolution of any rank.

    The weight is [..., in / groups, out] with channels last, and [out, in / groups, ...] with channels first.
    `bias` is True, False or an array.
    """

    features: int
    kernel_size: Sizes = 3
    stride: Sizes = 1
    padding: Padding = "same"
    _: KW_ONLY
    dilation: Sizes = 1
    groups: int = 1
    weight: ArrayLike | None = None
    bias: ArrayLike | bool | None = True

    def add(self, site: LayerContext) -> tuple[str, ...]:
        kernel = site.per_axis(self.kernel_size, "kernel size")
        if self.groups < 1 or site.channels % self.groups or self.features % self.groups:
            raise ValueError(
                f"{self.groups} groups must divide its {site.channels} channels and {self.features} features"
            )
        inputs = site.channels // self.groups
        shape = (*kernel, inputs, self.features) if site.layout == "channels_last" else (self.features, inputs, *kernel)
        weight = site.weight("weight", shape, he_normal(inputs * math.prod(kernel)), self.weight)
        op = ops.Conv(group=self.groups, **window_attributes(site, self.stride, self.padding, self.dilation))
        return site.finish(op, site.x, weight, optional_bias(site, self.features, self.bias))


@dataclass(eq=False)
class DepthwiseConv(Layer):
    """A `Conv` with a group for each channel, and `multiplier` features in each group."""

    kernel_size: Sizes = 3
    stride: Sizes = 1
    padding: Padding = "same"
    _: KW_ONLY
    dilation: Sizes = 1
    multiplier: int = 1
    weight: ArrayLike | None = None
    bias: ArrayLike | bool | None = True

    def add(self, site: LayerContext) -> tuple[str, ...]:
        shared = {key: value for key, value in vars(self).items() if key != "multiplier"}
        return Conv(site.channels * self.multiplier, groups=site.channels, **shared).add(site)


@dataclass(eq=False)
class ConvTranspose(Layer):
    """A deconvolution: the gradient of a `Conv` with the same arguments. "same" multiplies sizes by the stride.

    The weight is [in, out, ...] with channels first, and [..., out, in] with channels last: that of the `Conv`.
    """

    features: int
    kernel_size: Sizes = 3
    stride: Sizes = 1
    padding: Padding = "same"
    _: KW_ONLY
    dilation: Sizes = 1
    output_padding: Sizes = 0
    weight: ArrayLike | None = None
    bias: ArrayLike | bool | None = True

    def add(self, site: LayerContext) -> tuple[str, ...]:
        kernel = site.per_axis(self.kernel_size, "kernel size")
        extra = site.per_axis(self.output_padding, "output padding")
        padding = self.padding
        if isinstance(padding, str) and padding.lower() == "same":
            # Written out, because runtimes disagree on "same" where the stride exceeds the kernel.
            steps = zip(kernel, site.per_axis(self.dilation, "dilation"), site.per_axis(self.stride, "stride"))
            overlaps = [(size - 1) * dilation + 1 - stride for size, dilation, stride in steps]
            padding = [(max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in overlaps]
            extra = tuple(more + max(-total, 0) for more, total in zip(extra, overlaps))
        last = site.layout == "channels_last"
        shape = (*kernel, self.features, site.channels) if last else (site.channels, self.features, *kernel)
        weight = site.weight("weight", shape, he_normal(site.channels * math.prod(kernel)), self.weight)
        op = ops.ConvTranspose(output_padding=extra, **window_attributes(site, self.stride, padding, self.dilation))
        return site.finish(op, site.x, weight, optional_bias(site, self.features, self.bias))


@dataclass(eq=False)
class Dense(Layer):
    """`x @ weight + bias` over the last axis. The weight is [in, out]; `bias` is True, False or an array."""

    features: int
    _: KW_ONLY
    weight: ArrayLike | None = None
    bias: ArrayLike | bool | None = True

    def add(self, site: LayerContext) -> tuple[str, ...]:
        inputs = site.size(-1)
        weight = site.weight("weight", (inputs, self.features), he_normal(inputs), self.weight)
        bias = optional_bias(site, self.features, self.bias)
        if site.ndim == 2:
            return site.finish(ops.Gemm(), site.x, weight, bias)
        if bias is None:
            return site.finish(ops.MatMul(), site.x, weight)
        return site.finish(ops.Add(), site.step(ops.MatMul(), site.x, weight, main=True), bias)


def optional_bias(site: LayerContext, size: int, bias: ArrayLike | bool | None) -> str | None:
    if bias is None or bias is False:
        return None
    return site.weight("bias", (size,), filled(0), None if bias is True else bias)
