"""Recognises quantization that is spelled out in arithmetic, as Qwix and hand-written training code do.

It takes two forms, and both end in a multiplication by a scale, so that is where the search starts:

    (clip(round(x / scale) + zero_point) - zero_point) * scale        fake quantization
    (input_codes @ weight_codes) * input_scale * weight_scale         a product of codes

What does not fit stays the arithmetic that it is, and so computes the same values.
"""

import contextlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.frontends.jaxpr import elementwise
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.frontends.jaxpr.quantizers import quantized_activation, quantized_constant
from jgraph.frontends.jaxpr.sizes import padded
from jgraph.ir import Node
from jgraph.numerics import Format
from jgraph.numerics.arrays import along
from jgraph.numerics.formats import FLOAT_TYPES, INTEGER_TYPES
from jgraph.ops.linear import Convolution

# How a traced cast to an integer turns NaN into 0.
NAN_GUARD = (ops.Where, (ops.Equal, "x", "x"), "inner", 0)
# How `x + stop_gradient(f(x) - x)` passes a gradient around f.
STRAIGHT_THROUGH = (ops.Add, "x", (ops.Sub, "inner", "x"))
PRODUCTS = (ops.MatMul, ops.Conv, ops.ConvInteger)


@dataclass
class Rounded:
    """A tensor that is `clip(round(source) + offset, low, high)`, perhaps moved about afterwards.

    Attributes:
        storage: The narrow type that it passed through, if any. For a float type, that is what it is rounded to.
        movers: The nodes that moved it, last first.
    """

    source: str
    offset: Any = 0.0
    low: Any = -math.inf
    high: Any = math.inf
    is_rounded: bool = False
    storage: Format | None = None
    movers: list[Node] = field(default_factory=list)

    def limit(self, low: Any, high: Any) -> None:
        """Takes in a clip of `source` to these bounds."""
        if not (self.storage and self.storage.is_float):
            low, high = np.rint(low), np.rint(high)
        self.low, self.high = (np.clip(bound + self.offset, self.low, self.high) for bound in (low, high))

    def minus(self, amount: np.ndarray) -> "Rounded":
        return replace(self, offset=self.offset - amount, low=self.low - amount, high=self.high - amount)

    def code_format(self) -> tuple[Format, np.ndarray]:
        """The narrowest format that holds the values, and its zero point."""
        if self.storage and self.storage.is_float:
            if np.any(self.offset):
                raise NoOpError
            return self.storage, np.zeros((), self.storage.storage)
        count = np.max(self.high - self.low) + 1
        if not 2 <= count <= 2**16 or np.max(self.low) > 0 or np.min(self.high) < 0:
            raise NoOpError
        bits = max(math.ceil(math.log2(count)), 2) if count <= 2**8 else 16
        is_centred = np.all(self.low >= -(2 ** (bits - 1))) and np.all(self.high < 2 ** (bits - 1))
        is_signed = is_centred or (self.storage and not self.storage.is_unsigned and np.any(self.low))
        format = Format.of(f"{'int' if is_signed else 'uint'}{bits}")
        return format, np.asarray(0 if is_centred else format.bounds[0] - self.low).astype(format.storage)


@dataclass(frozen=True)
class Product:
    """A layer's sums of codes, and the scales that have multiplied them so far.

    Attributes:
        zero_point: What is taken off the input's codes.
        reshape: The node between the sums and their scales, if any.
    """

    layer: Node
    zero_point: np.ndarray
    reshape: Node | None
    scales: tuple[Value, ...] = ()


def multiply(e: Emitter, a: Value, b: Value, **params: Any) -> Value:
    """A multiplication, which may be the last step of a quantizer."""
    plain = elementwise.multiply(e, a, b, **params)
    for codes, scale in ((a, b), (b, a)) if e.dtype(plain) == np.float32 else ():
        if codes.stored == plain.stored:
            for form in (_scaled_product, _scaled_codes):
                with contextlib.suppress(NoOpError):
                    return replace(form(e, Value.of(codes.name, codes.stored), scale), shape=plain.shape)
    return plain


def add(e: Emitter, a: Value, b: Value, **params: Any) -> Value:
    """An addition, unless it only carries a gradient around a quantizer."""
    total = elementwise.add(e, a, b, **params)
    found = e.matcher.match(total.name, STRAIGHT_THROUGH)
    if not found or e.matcher.shape(found["inner"]) != e.matcher.shape(total.name):
        return total
    reshape = e.matcher.producer(found["inner"], ops.Reshape)
    is_quantized = ("quantized", reshape.inputs[0] if reshape else found["inner"]) in e.meanings
    return replace(total, name=found["inner"]) if is_quantized else total


def _scaled_codes(e: Emitter, codes: Value, scale: Value) -> Value:
    if not e.is_constant(scale):
        raise NoOpError
    rounded = _rounded(e, codes.name)
    if e.is_constant(codes):
        return _weight(e, codes.name, rounded, e.peek(scale.name), scale.name)
    real, step = _activation(e, codes, rounded)
    if not np.allclose(step, e.peek(scale.name), rtol=1e-6, atol=0):
        raise NoOpError
    e.bake(scale.name)
    return real


def _scaled_product(e: Emitter, sums: Value, scale: Value) -> Value:
    product = e.meanings.get(("product", sums.name)) or _product(e, sums.name)
    product = replace(product, scales=(*product.scales, scale))
    layer, weight = product.layer, product.layer.inputs[1]
    rounded_weight = _rounded(e, weight)
    # The scales that are fixed for each channel become the weight's. The others stay multiplications.
    factors = {each: _by_channel(e, layer, sums, each) for each in product.scales}
    folded = [each for each in product.scales if factors[each] is not None]
    x, step, left = _layer_input(e, product, [each for each in product.scales if factors[each] is None])
    weight_scale = math.prod((factors[each] for each in folded), start=np.ones(())) / step
    op = ops.Conv(**vars(layer.op)) if isinstance(layer.op, ops.ConvInteger) else layer.op
    name = e.emit(op, x, _weight(e, weight, rounded_weight, weight_scale, *(each.name for each in folded)).name)
    if product.reshape:
        name = e.emit(product.reshape.op, name, *product.reshape.inputs[1:])
    result = replace(sums, name=name)
    for each in left:
        result = e.apply(ops.Mul(), result, replace(each, shape=each.stored))
    if len(product.scales) < 2:  # One is the input's, and one the weight's.
        e.meanings["product", result.name] = product
    return result


def _layer_input(e: Emitter, product: Product, scales: list[Value]) -> tuple[str, float, list[Value]]:
    """A layer's input in float, the factor by which that exceeds its codes, and the scales that are still to apply."""
    name = product.layer.inputs[0]
    codes = Value.of(name, e.matcher.shape(name))  # Only its rank counts here.
    with contextlib.suppress(NoOpError):
        real, step = _activation(e, codes, _rounded(e, name).minus(product.zero_point))
        if step.size == 1:
            return real.name, step.item(), scales
        # A scale for each row of a matrix product passes through it.
        if isinstance(product.layer.op, ops.MatMul) and len(scales) == 1 and e.is_constant(scales[0]):
            later = e.peek(scales[0].name)
            same_axes = step.ndim == codes.ndim and later.shape[: step.ndim] == (*step.shape[:-1], 1) == step.shape
            if same_axes and np.array_equal(later.ravel(), step.ravel()):
                return real.name, 1.0, []
    # The input is float, or has scales that are found at run time.
    real = e.cast(codes, np.float32)
    return (e.apply(ops.Sub(), real, float(product.zero_point)) if product.zero_point else real).name, 1.0, scales


def _product(e: Emitter, tensor: str) -> Product:
    def layer_behind(name: str) -> tuple[Node, Node | None]:
        reshape = e.matcher.producer(name, ops.Reshape)
        layer = e.matcher.producer(reshape.inputs[0] if reshape else name, PRODUCTS)
        if layer is None or not e.matcher.is_constant(layer.inputs[1]):
            raise NoOpError
        return layer, reshape

    if (cast := e.matcher.producer(tensor, ops.Cast)) and e.builder.descriptors[cast.inputs[0]].dtype == np.int32:
        tensor = cast.inputs[0]
    difference = e.matcher.producer(tensor, ops.Sub)
    layer, reshape = layer_behind(difference.inputs[0] if difference else tensor)
    if e.matcher.is_constant(layer.inputs[0]):
        raise NoOpError
    if difference is None:
        return Product(layer, np.zeros(()), reshape)
    # (codes - zero_point) @ weight is spelled as codes @ weight - zero_point @ weight.
    correction, _ = layer_behind(difference.inputs[1])
    filler = correction.inputs[0]
    while spread := e.matcher.producer(filler, (ops.Expand, ops.Reshape, ops.Cast)):
        filler = spread.inputs[0]
    if (correction.op, correction.inputs[1]) != (layer.op, layer.inputs[1]) or not e.matcher.is_constant(filler):
        raise NoOpError
    if len(zero_points := np.unique(e.peek(filler).astype(np.float64))) != 1:
        raise NoOpError
    return Product(layer, zero_points.reshape(()), reshape)


def _by_channel(e: Emitter, layer: Node, sums: Value, scale: Value) -> Any:
    """A scale on a layer's outputs as one on its weight; None unless it is fixed for each channel."""
    if not e.is_constant(scale):
        return None
    factor, shape = e.peek(scale.name), e.matcher.shape(sums.name)
    if factor.size == 1:
        return factor.reshape(())
    ndim = len(e.matcher.shape(layer.inputs[1]))
    if isinstance(layer.op, Convolution):
        is_vector = factor.size == shape[layer.op.channel_axis] == padded(factor.shape, ndim)[layer.op.channel_axis]
        is_plain = shape == e.matcher.shape(layer.output)
        return along(factor.ravel(), layer.op.weight_order(ndim)[0], ndim) if is_vector and is_plain else None
    # A reshape may have split the channels into heads.
    channels = e.matcher.shape(layer.output)[-1]
    heads = [shape[start:] for start in range(len(shape)) if math.prod(shape[start:]) == channels]
    if not heads or math.prod(factor.shape[: -len(heads[-1])]) != 1:
        return None
    return np.broadcast_to(factor.reshape(factor.shape[-len(heads[-1]) :]), heads[-1]).ravel()


def _weight(e: Emitter, tensor: str, rounded: Rounded, scale: np.ndarray, *scale_tensors: str) -> Value:
    format, zero_point = rounded.code_format()
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise NoOpError
    for name in scale_tensors:
        e.bake(name)
    codes = e.bake_with_xla(tensor).astype(np.float32) + zero_point.astype(np.float32)
    return quantized_constant(e, tensor, codes.astype(format.storage), scale, zero_point, format)


def _activation(e: Emitter, codes: Value, rounded: Rounded) -> tuple[Value, np.ndarray]:
    """The real values that centred codes stand for, and their scale."""
    format, zero_point = rounded.code_format()
    node = e.matcher.producer(rounded.source, (ops.Div, ops.Mul))
    orders = [pair for pair in e.matcher.orders(node) if e.matcher.is_constant(pair[1])] if node else []
    if not orders or np.any(rounded.offset):
        raise NoOpError
    name, constant = orders[0]
    scale = e.peek(constant) if isinstance(node.op, ops.Div) else 1 / e.peek(constant)
    if e.matcher.shape(name) != e.matcher.shape(rounded.source) or (rounded.movers and scale.size > 1):
        raise NoOpError
    x = Value.of(name, e.matcher.shape(name))  # Only its rank counts here.
    least, greatest = (bound - zero_point.astype(np.float64) for bound in format.bounds)
    if np.any(rounded.low > least):
        x = e.apply(ops.Max(), x, e.constant(rounded.low * scale, np.float32))
    if np.any(rounded.high < greatest):
        x = e.apply(ops.Min(), x, e.constant(rounded.high * scale, np.float32))
    name = quantized_activation(e, x, scale, zero_point, format).name
    e.bake(constant)
    for mover in reversed(rounded.movers):
        name = e.emit(mover.op, name, *mover.inputs[1:])
    return replace(codes, name=name), scale


def _rounded(e: Emitter, tensor: str) -> Rounded:
    """Follows a tensor back through all that can lie between a rounding and the use of its codes."""
    found, types = Rounded(tensor), []
    while True:
        dtype = e.builder.descriptors[found.source].dtype.name
        if dtype in INTEGER_TYPES + FLOAT_TYPES and dtype != "int32":
            if found.is_rounded and found.storage is None:
                raise NoOpError  # Codes that are shifted and rounded again are no longer a quantizer's.
            found.storage = found.storage or Format.of(dtype)
            found.is_rounded |= dtype in FLOAT_TYPES
            types.append([bound + found.offset for bound in Format.of(dtype).bounds])
        if not _step_back(e, found):
            break
    if types and found.source in e.weights and e.builder.descriptors[found.source].dtype.name == dtype != "float32":
        found.is_rounded = True  # A checkpoint that holds codes.
        found.limit(*Format.of(dtype).bounds)
    # A cast that could wrap around is no clip.
    if not found.is_rounded or any(np.any(found.low < low) or np.any(found.high > high) for low, high in types):
        raise NoOpError
    return found


def _step_back(e: Emitter, found: Rounded) -> bool:
    """Moves `found.source` to the input of the node that writes it, if that node fits."""
    node, m = e.builder.producer(found.source), e.matcher
    if node is None:
        return False
    op, source = node.op, node.inputs[0]
    if wrapped := m.match(node, NAN_GUARD) or m.match(node, STRAIGHT_THROUGH):
        source = wrapped["inner"]
    elif isinstance(op, ops.Round):
        found.is_rounded = True
    elif isinstance(op, ops.Cast):
        if found.is_rounded and op.to not in FLOAT_TYPES:
            return False
    elif isinstance(op, ops.Clip):
        found.limit(op.ranges.low, op.ranges.high)
    elif isinstance(op, ops.Reshape | ops.Transpose) and not found.is_rounded:
        found.movers.append(node)
    elif isinstance(op, ops.Max | ops.Min | ops.Add | ops.Sub):
        # Of two constants, the larger holds the codes.
        source, other = max(m.orders(node), key=lambda pair: (m.is_constant(pair[1]), math.prod(m.shape(pair[0]))))
        if not m.is_constant(other) or m.shape(source) != m.shape(node.output):
            return False
        value = e.peek(other).astype(np.float64)
        if value.size > 1 and found.movers:
            return False
        value = value.reshape(()) if value.size == 1 else value
        if isinstance(op, ops.Max | ops.Min):
            found.limit(*((value, math.inf) if isinstance(op, ops.Max) else (-math.inf, value)))
        elif (value == np.rint(value)).all():
            found.offset = found.offset + (value if isinstance(op, ops.Add) else -value)
        else:
            return False
    else:
        return False
    found.source = source
    return True


PRIMITIVES = {"add": add, "mul": multiply}
