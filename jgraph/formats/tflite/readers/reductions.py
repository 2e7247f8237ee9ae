"""Readers of reductions, searches and normalizations."""

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.readers.table import reads
from jgraph.formats.tflite.scope import Source

_REDUCTIONS = {
    "MEAN": ops.ReduceMean,
    "SUM": ops.ReduceSum,
    "REDUCE_PROD": ops.ReduceProd,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_ANY": ops.ReduceMax,
    "REDUCE_ALL": ops.ReduceMin,
}


@reads(*_REDUCTIONS)
def _reduce(n: Source) -> None:
    rank = max(len(n.tensor(0).shape), 1)
    axes = tuple(sorted({axis % rank for axis in n.axes(1)})) if n.tensor(0).shape else ()
    n.finish(_REDUCTIONS[n.call.code](axes, n.option("keepDims", False)), n.real(0))


@reads("ARG_MAX", "ARG_MIN")
def _arg_extreme(n: Source) -> None:
    op = (ops.ArgMax if n.call.code == "ARG_MAX" else ops.ArgMin)(n.axes(1)[0], keepdims=False)
    if n.result.type == "INT64":
        n.finish(op, n.real(0))
    else:
        n.finish(ops.Cast(n.result.dtype.name), n.add(op, n.real(0), main=True))


@reads("TOPK_V2")
def _top_k(n: Source) -> None:
    count = n.add(ops.Reshape(), n.indices(1), np.array([1]))
    values, positions = n.add_all(ops.TopK(), n.moved(0), count, count=2, main=True)
    n.finish(ops.Identity(), values, outputs=[0])
    n.finish(ops.Cast(n.scope.subgraph.tensors[n.call.outputs[1]].dtype.name), positions, outputs=[1])


@reads("CUMSUM")
def _cumsum(n: Source) -> None:
    n.finish(ops.CumSum(n.axes(1)[0], n.option("exclusive", False), n.option("reverse", False)), n.real(0))


@reads("SOFTMAX")
def _softmax(n: Source) -> None:
    x, beta = n.real(0), n.option("beta", 0.0)
    n.finish(ops.Softmax(), x if beta == 1 else n.add(ops.Mul(), x, n.scalar(beta)))


@reads("LOG_SOFTMAX")
def _log_softmax(n: Source) -> None:
    n.finish(ops.LogSoftmax(), n.real(0))


@reads("L2_NORMALIZATION")
def _l2_normalization(n: Source) -> None:
    n.finish_with_activation(ops.LpNormalization(), n.real(0))


@reads("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(n: Source) -> None:
    size = 2 * n.options.radius + 1
    n.finish(ops.LRN(size, n.options.alpha * size, n.options.beta, n.options.bias, layout="channels_last"), n.real(0))
