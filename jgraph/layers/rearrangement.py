"""Layers that move an image's values between its channels, its pixels and the batch, in TensorFlow's order."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext
from jgraph.ir import Op
from jgraph.layers.movement import pad_amounts
from jgraph.ops.movement import NO_END


@dataclass(eq=False)
class ChannelShuffle(Layer):
    """Interleaves the channels of `groups` equal groups."""

    groups: int

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if self.groups < 1 or site.channels % self.groups:
            raise ValueError(f"{self.groups} groups must divide its {site.channels} channels")
        order = np.arange(site.channels).reshape(self.groups, -1).T.ravel()
        return site.finish(ops.Gather(axis=site.channel_axis), site.x, order)


@dataclass(eq=False)
class DepthToSpace(Layer):
    """Spreads the channels over square blocks of pixels."""

    block_size: int

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(*_on_axes(site, ops.DepthToSpace(self.block_size), site.x, 0, site.channel_axis))


@dataclass(eq=False)
class SpaceToDepth(Layer):
    """Gathers square blocks of pixels into the channels."""

    block_size: int

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(*_on_axes(site, ops.SpaceToDepth(self.block_size), site.x, 0, site.channel_axis))


class Reorg(SpaceToDepth):
    """Gathers square blocks of pixels into the channels: the Arm Compute Library's name for `SpaceToDepth`."""


@dataclass(eq=False)
class SpaceToBatch(Layer):
    """Pads with zeros, then gathers square blocks of pixels into the batch."""

    block_size: int
    padding: Any = 0

    def add(self, site: LayerContext) -> tuple[str, ...]:
        pads = pad_amounts(site, self.padding)
        x = site.step(ops.Pad(), site.x, pads) if pads.any() else site.x
        return site.finish(*_on_axes(site, ops.SpaceToDepth(self.block_size), x, site.channel_axis, 0))


@dataclass(eq=False)
class BatchToSpace(Layer):
    """Spreads the batch over square blocks of pixels, then crops."""

    block_size: int
    crops: Any = 0

    def add(self, site: LayerContext) -> tuple[str, ...]:
        befores, afters = pad_amounts(site, self.crops).reshape(2, -1)
        last = _on_axes(site, ops.DepthToSpace(self.block_size), site.x, site.channel_axis, 0)
        if not (befores.any() or afters.any()):
            return site.finish(*last)
        return site.finish(ops.Slice(), site.step(*last), befores, np.where(afters, -afters, NO_END))


def _on_axes(site: LayerContext, op: Op, x: str, kept: int, depth: int) -> tuple[Op, str]:
    """Applies an op that wants its axes in the order [kept, depth, height, width], with transposes around it.

    Returns the last op and its input, for the caller to add as the layer's last node or as a further step.
    """
    if site.ndim != 4:
        raise ValueError("it needs images, with two spatial axes")
    order = (kept, depth, *site.spatial_axes)
    if order == (0, 1, 2, 3):
        return op, x
    return ops.Transpose(tuple(np.argsort(order).tolist())), site.step(op, site.step(ops.Transpose(order), x))
