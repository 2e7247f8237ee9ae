"""Builds the ops that LiteRT has no operator for from ops that it has. Each rule states one identity."""

import functools
import math
from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.schema import FUSED_ACTIVATIONS
from jgraph.formats.tflite.writing import einsum
from jgraph.formats.tflite.writing.expansion import Expansion, Rule
from jgraph.formats.tflite.writing.windows import find_resize_kernel, resize_matrix
from jgraph.ir import Op
from jgraph.ir.evaluator import fold
from jgraph.numerics.arrays import is_float
from jgraph.ops.elementwise import Variadic
from jgraph.ops.normalization import TrailingNorm
from jgraph.ops.reductions import ArgExtreme, Reduce
from jgraph.ops.windows import Spatial

Add, Sub, Mul, Div = ops.Add(), ops.Sub(), ops.Mul(), ops.Div()

# Abramowitz and Stegun, formula 7.1.26. It is within 1.5e-7 of erf.
ERF_SCALE = 0.3275911
ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _hard_sigmoid(e: Expansion, op: ops.HardSigmoid, x: str) -> str:
    if op.alpha <= 0:
        return e.finish(ops.Clip(0.0, 1.0), e(Add, e(Mul, x, op.alpha), op.beta))
    # In this form the clip fuses into the Add.
    sixfold = x if math.isclose(6 * op.alpha, 1, rel_tol=1e-7) else e(Mul, x, 6 * op.alpha)
    return e.finish(Mul, e(ops.Clip(0.0, 6.0), e(Add, sixfold, 6 * op.beta)), 1 / 6)


def _clip(e: Expansion, op: ops.Clip, x: str) -> str | None:
    if op in FUSED_ACTIVATIONS.values() and is_float(e.descriptor(x).dtype):
        return None
    if op.min is not None:
        x = e(ops.Relu(), x) if op.min == 0 else e(ops.Max(), x, op.min)
    return e.finish(ops.Identity(), x) if op.max is None else e.finish(ops.Min(), x, op.max)


def _relu(e: Expansion, op: ops.Relu, x: str) -> str | None:
    return None if is_float(e.descriptor(x).dtype) else e.finish(ops.Max(), x, 0)


def _elu(e: Expansion, op: ops.Elu, x: str) -> str | None:
    if op.alpha == 1:
        return None
    return e.finish(Add, e(ops.Relu(), x), e(Mul, e(ops.Elu(), e(ops.Min(), x, 0)), op.alpha))


def _softplus(e: Expansion, op: ops.Softplus, x: str) -> str:
    # The exponent is never positive, so nothing overflows.
    tail = e(ops.Log(), e(Add, e(ops.Exp(), e(ops.Neg(), e(ops.Abs(), x))), 1))
    return e.finish(Add, e(ops.Relu(), x), tail)


def _erf(e: Expansion, op: ops.Erf, x: str) -> str:
    t = e(Div, 1, e(Add, e(Mul, e(ops.Abs(), x), ERF_SCALE), 1))
    polynomial = e(Mul, t, ERF_COEFFICIENTS[0])
    for coefficient in ERF_COEFFICIENTS[1:]:
        polynomial = e(Mul, e(Add, polynomial, coefficient), t)
    size = e(Sub, 1, e(Mul, polynomial, e(ops.Exp(), e(ops.Neg(), e(Mul, x, x)))))
    return e.finish(ops.Where(), e(ops.Less(), x, 0), e(ops.Neg(), size), size)


def _power(e: Expansion, op: ops.Pow, base: str, exponent: str) -> str | None:
    value, dtype = e.value(exponent), e.descriptor(base).dtype
    if value is not None and value.size == 1 and value.ndim <= e.descriptor(base).ndim:
        match value.item():
            case 1:
                return e.finish(ops.Identity(), base)
            case 2:
                return e.finish(Mul, base, base)
            case 3:
                return e.finish(Mul, e(Mul, base, base), base)
            case 0.5:
                return e.finish(ops.Sqrt(), base)
    return None if e.descriptor(exponent).dtype == dtype else e.finish(op, base, e(ops.Cast(dtype.name), exponent))


def _divide(e: Expansion, op: ops.Div, a: str, b: str) -> str | None:
    dtype = e.descriptor(a).dtype
    if is_float(dtype) or dtype == np.int32:
        return None
    # DIV takes no other integers.
    return e.finish(ops.Cast(dtype.name), e(op, e(ops.Cast("int32"), a), e(ops.Cast("int32"), b)))


def _remainder(e: Expansion, op: ops.Mod, a: str, b: str) -> str | None:
    if not op.fmod:
        return None
    size = e(ops.Mod(), e(ops.Abs(), a), e(ops.Abs(), b))
    return e.finish(ops.Where(), e(ops.Less(), a, 0), e(ops.Neg(), size), size)


def _absolute(e: Expansion, op: ops.Abs, x: str) -> str | None:
    return None if is_float(e.descriptor(x).dtype) else e.finish(ops.Max(), x, e(ops.Neg(), x))


def _is_infinite(e: Expansion, op: ops.IsInf, x: str) -> str:
    negative = e(ops.Equal(), x, -math.inf if op.detect_negative else math.nan)
    return e.finish(ops.Or(), negative, e(ops.Equal(), x, math.inf if op.detect_positive else math.nan))


def _pairwise(e: Expansion, op: Variadic, *inputs: str) -> str | None:
    if len(inputs) < 3:
        return e.finish(ops.Identity(), *inputs) if len(inputs) == 1 else None
    return e.finish(op, functools.reduce(lambda a, b: e(op, a, b), inputs[:-1]), inputs[-1])


def _standardize(e: Expansion, x: str, axes: tuple[int, ...], epsilon: float, centre: bool = True) -> str:
    mean = ops.ReduceMean(axes)
    if centre:
        x = e(Sub, x, e(mean, x))
    return e(Mul, x, e(ops.Pow(), e(Add, e(mean, e(Mul, x, x)), epsilon), -0.5))


def _trailing_norm(e: Expansion, op: TrailingNorm, x: str, scale: str, bias: str = "") -> str:
    ndim = e.descriptor(x).ndim
    y = _standardize(e, x, tuple(range(op.axis % ndim, ndim)), op.epsilon, isinstance(op, ops.LayerNormalization))
    return e.finish(Add, e(Mul, y, scale), bias) if bias else e.finish(Mul, y, scale)


def _per_channel(e: Expansion, op: Spatial, x: str, scale: str, bias: str) -> str:
    shape = [-1] + [1] * (e.descriptor(x).ndim - 1 - op.channel_axis % e.descriptor(x).ndim)
    return e.finish(Add, e(Mul, x, e.reshape(scale, shape)), e.reshape(bias, shape))


def _batch_norm(e: Expansion, op: ops.BatchNormalization, x: str, scale: str, bias: str, mean: str, var: str) -> str:
    factor = e(Div, scale, e(ops.Sqrt(), e(Add, var, op.epsilon)))
    return _per_channel(e, op, x, factor, e(Sub, bias, e(Mul, mean, factor)))


def _instance_norm(e: Expansion, op: ops.InstanceNormalization, x: str, scale: str, bias: str) -> str:
    return _per_channel(e, op, _standardize(e, x, op.spatial_axes(e.descriptor(x).ndim), op.epsilon), scale, bias)


def _group_norm(e: Expansion, op: ops.GroupNormalization, x: str, scale: str, bias: str) -> str:
    ndim, size = e.descriptor(x).ndim, e.shape(x)[op.channel_axis] // op.num_groups
    order = (0, *op.spatial_axes(ndim), op.channel_axis % ndim)
    last = e.transpose(x, order)
    groups = _standardize(e, e.reshape(last, (0, -1, op.num_groups, size)), (1, 3), op.epsilon)
    y = e(ops.Reshape(), groups, e(ops.Shape(), last))
    return _per_channel(e, op, e.transpose(y, np.argsort(order).tolist()), scale, bias)


def _local_response_norm(e: Expansion, op: ops.LRN, x: str) -> str:
    axis, channels = op.channel_axis % e.descriptor(x).ndim, e.shape(x)[op.channel_axis]
    pads = np.array([(op.size - 1) // 2, op.size // 2])
    squares = e(ops.Pad(), e(Mul, x, x), pads, None, np.array([axis]))
    shifted = (e.slice(squares, axis, start, start + channels) for start in range(op.size))
    total = functools.reduce(lambda a, b: e(Add, a, b), shifted)
    return e.finish(Mul, x, e(ops.Pow(), e(Add, e(Mul, total, op.alpha / op.size), op.bias), -op.beta))


def _unit_norm(e: Expansion, op: ops.LpNormalization, x: str) -> str:
    norm = e((ops.ReduceL1 if op.p == 1 else ops.ReduceL2)((op.axis,)), x)
    return e.finish(Div, x, e(ops.Max(), norm, float(np.finfo(np.float32).tiny)))


def _sum(op: Reduce) -> ops.ReduceSum:
    return ops.ReduceSum(op.axes, op.keepdims)


def _log_sum_exp(e: Expansion, op: ops.ReduceLogSumExp, x: str) -> str:
    shifted = e(Sub, x, e(ops.ReduceMax(op.axes), x))
    return e.finish(Add, e(ops.Log(), e(_sum(op), e(ops.Exp(), shifted))), e(ops.ReduceMax(op.axes, op.keepdims), x))


def _lp_pool(e: Expansion, op: ops.LpPool, x: str) -> str:
    pool = ops.AveragePool(**{name: value for name, value in vars(op).items() if name != "p"})
    sums = e(Mul, e(pool, e(ops.Pow(), e(ops.Abs(), x), op.p)), pool.counts(e.shape(x)).astype(np.float32))
    return e.finish(ops.Pow(), sums, 1 / op.p)


def _last_extreme(e: Expansion, op: ArgExtreme, x: str) -> str | None:
    if not op.select_last_index:
        return None
    length = e.shape(x)[op.axis]
    return e.finish(Sub, length - 1, e(type(op)(op.axis, op.keepdims), e.slice(x, op.axis, -1, -length - 1, -1)))


def _positions(length: int, axis: int, ndim: int, dtype: np.dtype) -> np.ndarray:
    """0, 1, 2 and so on along one axis."""
    return np.arange(length, dtype=dtype).reshape([-1 if other == axis % ndim else 1 for other in range(ndim)])


def _hardmax(e: Expansion, op: ops.Hardmax, x: str) -> str:
    steps = _positions(e.shape(x)[op.axis], op.axis, e.descriptor(x).ndim, np.dtype(np.int64))
    return e.finish(ops.Cast(e.descriptor(x).dtype.name), e(ops.Equal(), e(ops.ArgMax(op.axis), x), steps))


def _from_start(e: Expansion, indices: str, length: int | tuple[int, ...]) -> str:
    """Indices as int32, with the negative ones counted from the start. LiteRT's kernels refuse negative ones."""
    indices = e(ops.Cast("int32"), indices)
    return e(Add, indices, e(Mul, e(ops.Cast("int32"), e(ops.Less(), indices, 0)), np.array(length, np.int32)))


def _one_hot(e: Expansion, op: ops.OneHot, indices: str, depth: str, values: str) -> str:
    count = int(e.builder.constants[depth].item())
    wide = e(ops.Unsqueeze((op.axis,)), _from_start(e, indices, count))
    hot = e(ops.Equal(), wide, _positions(count, op.axis, e.descriptor(wide).ndim, np.dtype(np.int32)))
    return e.finish(ops.Where(), hot, e.slice(values, 0, 1, 2), e.slice(values, 0, 0, 1))


def _triangle(e: Expansion, op: ops.Trilu, x: str, k: str = "") -> str:
    rows, columns = e.shape(x)[-2:]
    diagonals = np.arange(columns, dtype=np.int64) - np.arange(rows)[:, None]
    compare = ops.GreaterOrEqual() if op.upper else ops.LessOrEqual()
    kept = e(compare, diagonals, k or np.zeros((), np.int64))
    return e.finish(ops.Where(), kept, x, np.zeros((), e.descriptor(x).dtype))


def _gather(e: Expansion, op: ops.Gather, x: str, indices: str) -> str | None:
    """An embedding gets no negative indices, so only other tensors pay for turning them around."""
    producer = e.builder.producer(x)
    is_table = e.value(producer.inputs[0] if producer and isinstance(producer.op, ops.Dequantize) else x) is not None
    if is_table or e.value(indices) is not None or e.descriptor(indices).dtype.kind == "u":
        return None
    return e.keep(op, x, _from_start(e, indices, e.shape(x)[op.axis]))


def _gather_elements(e: Expansion, op: ops.GatherElements, x: str, indices: str) -> str:
    shape = e.shape(x)
    coordinates = list(np.indices(e.shape(indices), sparse=True))
    coordinates[op.axis] = np.zeros((), np.int64)
    starts = np.asarray(np.ravel_multi_index(coordinates, shape), np.int32)
    steps = e(Mul, _from_start(e, indices, shape[op.axis]), math.prod(shape[op.axis % len(shape) + 1 :]))
    return e.keep(ops.Gather(), e.reshape(x, [-1]), e(Add, steps, starts))


def _gather_nd(e: Expansion, op: ops.GatherND, x: str, indices: str) -> str | None:
    if e.value(indices) is not None:
        return None
    *leading, depth = e.shape(indices)
    indices = _from_start(e, indices, e.shape(x)[op.batch_dims :][:depth])
    if op.batch_dims:
        batches = np.stack(list(np.indices(leading, np.int32)[: op.batch_dims]), -1)
        indices = e(ops.Concat(-1), batches, indices)
    return e.keep(ops.GatherND(), x, indices)


def _scatter(e: Expansion, op: ops.ScatterND | ops.ScatterElements, x: str, indices: str, updates: str) -> str | None:
    places, size = e.value(indices), e.descriptor(x).size
    if places is None or op.reduction != "none":
        if isinstance(op, ops.ScatterElements):
            return None
        return e.keep(op, x, _from_start(e, indices, e.shape(x)[: e.shape(indices)[-1]]), updates)
    # With constant indices, each value of the result comes from a known place in the tensor or in its updates.
    numbered = size + np.arange(e.descriptor(updates).size, dtype=np.int32).reshape(e.shape(updates))
    sources = np.asarray(op(np.arange(size, dtype=np.int32).reshape(e.shape(x)), places, numbered))
    return e.finish(ops.Gather(), e(ops.Concat(0), e.reshape(x, [-1]), e.reshape(updates, [-1])), sources)


def _gemm(e: Expansion, op: ops.Gemm, x: str, weight: str, bias: str = "") -> str | None:
    outputs = e.shape(weight)[0 if op.transB else 1]
    if not bias or e.shape(bias) in ((outputs,), (1, outputs)):
        return None
    return e.finish(Add, e(op, x, weight), bias)


def _resize(e: Expansion, op: ops.Resize, x: str, *operands: str) -> str | None:
    """An interpolation that LiteRT lacks is linear, so it is a matrix product along each axis."""
    values = [e.value(name) for name in operands]
    crops = op.coordinate_transformation_mode == "tf_crop_and_resize"
    if op.mode == "nearest" or crops or find_resize_kernel(op, e.shape(x), values):
        return None
    for stretch in op.stretches(e.shape(x), *values):
        order = [axis for axis in range(e.descriptor(x).ndim) if axis != stretch.axis] + [stretch.axis]
        matrix = resize_matrix(op, stretch).T
        x = e.transpose(e(ops.MatMul(), e.transpose(x, order), matrix), np.argsort(order).tolist())
    return e.finish(ops.Identity(), x)


def _fourier(e: Expansion, op: ops.DFT, x: str, length: str = "") -> str:
    """The transform is linear in a signal's parts, so it is a product with the transforms of single impulses."""
    ndim, parts = e.descriptor(x).ndim, e.shape(x)[-1]
    axis = op.axis % ndim
    count = e.shape(x)[axis]
    impulses = np.eye(count * parts, dtype=np.float32).reshape(-1, count, parts)
    (responses,) = fold(replace(op, axis=1), [impulses, e.value(length)])
    order = [*(other for other in range(ndim - 1) if other != axis), axis, ndim - 1]
    leading = [e.shape(x)[other] for other in order[:-2]]
    y = e(ops.MatMul(), e.reshape(e.transpose(x, order), [*leading, -1]), responses.reshape(count * parts, -1))
    return e.finish(ops.Transpose(tuple(np.argsort(order).tolist())), e.reshape(y, [*leading, *responses.shape[1:]]))


def _short_time_fourier(e: Expansion, op: ops.STFT, x: str, step: str, window: str = "", length: str = "") -> str:
    size = int(e.builder.constants[length].item()) if length else e.shape(window)[0]
    starts = np.arange(0, e.shape(x)[1] - size + 1, e.builder.constants[step].item())
    frames = e(ops.Gather(1), e.reshape(x, [*e.shape(x)[:2], -1]), starts[:, None] + np.arange(size))
    return e.finish(ops.DFT(onesided=op.onesided), e(Mul, frames, e.reshape(window, [-1, 1])) if window else frames)


def _half_sum(e: Expansion, combine: Op, x: str) -> str:
    return e.finish(Mul, e(combine, e(ops.Exp(), x), e(ops.Exp(), e(ops.Neg(), x))), 0.5)


RULES: dict[type[Op], Rule] = {
    ops.Silu: lambda e, op, x: e.finish(Mul, x, e(ops.Sigmoid(), x)),
    ops.Mish: lambda e, op, x: e.finish(Mul, x, e(ops.Tanh(), e(ops.Softplus(), x))),
    ops.Selu: lambda e, op, x: e.finish(Mul, e(ops.Elu(op.alpha), x), op.gamma),
    ops.Celu: lambda e, op, x: e.finish(Mul, e(ops.Elu(), e(Mul, x, 1 / op.alpha)), op.alpha),
    ops.Softsign: lambda e, op, x: e.finish(Div, x, e(Add, e(ops.Abs(), x), 1)),
    ops.HardSigmoid: _hard_sigmoid,
    ops.Clip: _clip,
    ops.Relu: _relu,
    ops.Elu: _elu,
    ops.Softplus: _softplus,
    ops.Erf: _erf,
    ops.Hardmax: _hardmax,
    ops.Reciprocal: lambda e, op, x: e.finish(Div, 1, x),
    ops.Tan: lambda e, op, x: e.finish(Div, e(ops.Sin(), x), e(ops.Cos(), x)),
    ops.Sinh: lambda e, op, x: _half_sum(e, Sub, x),
    ops.Cosh: lambda e, op, x: _half_sum(e, Add, x),
    ops.IsNaN: lambda e, op, x: e.finish(ops.Not(), e(ops.Equal(), x, x)),
    ops.IsInf: _is_infinite,
    ops.Pow: _power,
    ops.Div: _divide,
    ops.Mod: _remainder,
    ops.Abs: _absolute,
    ops.Max: _pairwise,
    ops.Min: _pairwise,
    ops.LayerNormalization: _trailing_norm,
    ops.RMSNormalization: _trailing_norm,
    ops.BatchNormalization: _batch_norm,
    ops.InstanceNormalization: _instance_norm,
    ops.GroupNormalization: _group_norm,
    ops.LRN: _local_response_norm,
    ops.LpNormalization: _unit_norm,
    ops.ReduceL1: lambda e, op, x: e.finish(_sum(op), e(ops.Abs(), x)),
    ops.ReduceSumSquare: lambda e, op, x: e.finish(_sum(op), e(Mul, x, x)),
    ops.ReduceL2: lambda e, op, x: e.finish(ops.Sqrt(), e(_sum(op), e(Mul, x, x))),
    ops.ReduceLogSum: lambda e, op, x: e.finish(ops.Log(), e(_sum(op), x)),
    ops.ReduceLogSumExp: _log_sum_exp,
    ops.LpPool: _lp_pool,
    ops.ArgMax: _last_extreme,
    ops.ArgMin: _last_extreme,
    ops.OneHot: _one_hot,
    ops.Trilu: _triangle,
    ops.Gather: _gather,
    ops.GatherElements: _gather_elements,
    ops.GatherND: _gather_nd,
    ops.ScatterND: _scatter,
    ops.ScatterElements: _scatter,
    ops.Gemm: _gemm,
    ops.DFT: _fourier,
    ops.STFT: _short_time_fourier,
    ops.Einsum: einsum.as_matmul,
    ops.Resize: _resize,
    ops.InputDefault: lambda e, op, x: e.finish(ops.Identity(), x),
}
