"""Pools, and the window arguments that they share with convolutions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext

# One number for all spatial axes, or one for each.
Sizes = int | Sequence[int]
# "same", "valid", one amount for all sides, or for each spatial axis an amount or a (before, after) pair.
Padding = str | int | Sequence[int | tuple[int, int]]


def window_attributes(site: LayerContext, stride: Sizes, padding: Padding, dilation: Sizes = 1) -> dict[str, Any]:
    """A layer's window as the attributes of an op."""
    attributes = {
        "layout": site.layout,
        "strides": site.per_axis(stride, "stride"),
        "dilations": site.per_axis(dilation, "dilation"),
    }
    if not isinstance(padding, str):
        befores, afters = zip(*padding_pairs(site.per_axis(padding, "padding")))
        return {**attributes, "pads": befores + afters}
    if padding.lower() not in ("same", "valid"):
        raise ValueError(f"its padding must be 'same', 'valid' or numbers, not {padding!r}")
    return {**attributes, "auto_pad": "SAME_UPPER"} if padding.lower() == "same" else attributes


def padding_pairs(amounts: Sequence[Any]) -> list[tuple[int, int]]:
    pairs = [tuple(amount) if isinstance(amount, tuple | list) else (amount, amount) for amount in amounts]
    if any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError("the padding of each axis must be an amount or a (before, after) pair, and not negative")
    return [(int(before), int(after)) for before, after in pairs]


@dataclass(eq=False)
class Pool(Layer):
    """The stride is the kernel size unless given."""

    kernel_size: Sizes = 2
    stride: Sizes | None = None
    padding: Padding = "valid"
    _: KW_ONLY
    ceil_mode: bool = False

    def attributes(self, site: LayerContext) -> dict[str, Any]:
        window = window_attributes(site, self.kernel_size if self.stride is None else self.stride, self.padding)
        del window["dilations"]
        return {"kernel_shape": site.per_axis(self.kernel_size, "kernel size"), "ceil_mode": self.ceil_mode, **window}


class MaxPool(Pool):
    """The greatest value in each window."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.MaxPool(**self.attributes(site)), site.x)


@dataclass(eq=False, kw_only=True)
class AveragePool(Pool):
    """The mean of each window. Padding counts as zeros only with `count_include_pad`."""

    count_include_pad: bool = False

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.AveragePool(count_include_pad=self.count_include_pad, **self.attributes(site)), site.x)


class L2Pool(AveragePool):
    """The root of the mean square of each window."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        mean = ops.AveragePool(count_include_pad=self.count_include_pad, **self.attributes(site))
        return site.finish(ops.Sqrt(), site.step(mean, site.step(ops.Mul(), site.x, site.x)))


@dataclass(eq=False)
class GlobalPool(Layer):
    """Gives [batch, channels], or with `keepdims` a size of 1 on each spatial axis."""

    keepdims: bool = False

    def pool(self, site: LayerContext, op: type[ops.GlobalAveragePool | ops.GlobalMaxPool]) -> tuple[str, ...]:
        if self.keepdims:
            return site.finish(op(layout=site.layout), site.x)
        return site.finish(ops.Flatten(), site.step(op(layout=site.layout), site.x, main=True))


class GlobalAveragePool(GlobalPool):
    """The mean over all spatial axes."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return self.pool(site, ops.GlobalAveragePool)


class GlobalMaxPool(GlobalPool):
    """The greatest value over all spatial axes."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return self.pool(site, ops.GlobalMaxPool)
