"""Readers of the layers whose ONNX form differs from jgraph's."""

from collections.abc import Sequence

from jgraph import ops
from jgraph.formats.onnx.readers.table import READERS, like_input, read_as_function, reads
from jgraph.formats.onnx.scope import OnnxNode, Step
from jgraph.formats.onnx.tensors import integers
from jgraph.ir.builder import Operand


def read_gemm(n: OnnxNode, after: Sequence[Step] = ()) -> None:
    """`alpha * a @ b + beta * bias`, then the steps `after`. A factor goes into the constant that it scales, if any."""
    if n.opset >= 29 and n.descriptor(0).ndim != 2:
        read_as_function(n)
        return
    a, b = n.inputs[:2]
    alpha = n.take("alpha", 1.0)
    beta = n.take("beta", 1.0)

    def scaled(tensor: str, factor: float) -> str:
        return tensor if factor == 1 else n.add(ops.Mul(), tensor, like_input(n, factor))

    if n.take("transA"):
        a = n.add(ops.Transpose((1, 0)), a)
    bias = scaled(n.inputs[2], beta) if n.input(2) and beta else ""
    if alpha == 1 or b in n.builder.constants:
        steps: list[Step] = [(n.op(ops.Gemm), scaled(b, alpha), bias)]
    else:
        steps = [(n.op(ops.Gemm), b), (ops.Mul(), like_input(n, alpha))]
        if bias:
            steps.append((ops.Add(), bias))
    n.chain(a, [*steps, *after])


READERS["Gemm"] = read_gemm


@reads("Clip")
def _clip(n: OnnxNode) -> None:
    bounds = {"min": 1, "max": 2}
    fixed = {name: value.item() for name, index in bounds.items() if (value := n.constant(index)) is not None}
    if len(fixed) == sum(map(bool, n.inputs[1:])):
        n.finish(n.op(ops.Clip, **fixed), n.inputs[0])
    else:
        n.chain(n.inputs[0], [(op, bound) for op, bound in zip((ops.Max(), ops.Min()), n.inputs[1:]) if bound])


@reads("Softmax", "LogSoftmax", "Hardmax")
def _softmax(n: OnnxNode) -> None:
    n.chain(n.inputs[0], softmax_steps(n, n.node.op_type, n.inputs[0], n.opset))


def softmax_steps(n: OnnxNode, name: str, x: str, opset: int) -> list[Step]:
    """Before opset 13 the op takes all axes from `axis` on as one."""
    op_type, axis = getattr(ops, name), n.take("axis", 1 if opset < 13 else -1)
    descriptor = n.builder.descriptors.get(x)
    if opset >= 13 or axis == -1 or (descriptor and set(descriptor.dims[axis:][1:]) <= {1}):
        return [(n.op(op_type, axis=axis),)]
    return [(n.op(ops.Flatten, axis=axis),), (op_type(),), (ops.Reshape(), n.add(ops.Shape(), x))]


@reads("BatchNormalization")
def _batch_normalization(n: OnnxNode) -> None:
    if n.take("training_mode") or any(map(n.uses, range(1, 5))):
        raise n.unsupported("is in training mode; export the model for inference")
    x, scale, bias, mean, variance = n.inputs
    if n.take("spatial", 1) or n.descriptor(1).ndim == 1:
        n.finish(n.op(ops.BatchNormalization), *n.inputs, outputs=[0])
        return
    deviation = n.add(ops.Sqrt(), n.add(ops.Add(), variance, like_input(n, n.take("epsilon", 1e-5))))
    n.chain(x, [(ops.Sub(), mean), (ops.Mul(), n.add(ops.Div(), scale, deviation)), (ops.Add(), bias)])


@reads("LayerNormalization")
def _layer_normalization(n: OnnxNode) -> None:
    if n.uses(1) or n.uses(2):
        read_as_function(n)
    else:
        n.finish(n.op(ops.LayerNormalization), *n.inputs, outputs=[0])


@reads("GroupNormalization")
def _group_normalization(n: OnnxNode) -> None:
    x, *parameters = n.inputs
    if n.opset < 21:
        # The scale and bias were per group.
        channels, groups = n.descriptor(0).shape[1], n.descriptor(1).size
        group_of = integers(range(channels)) // (channels // groups)
        parameters = [n.add(ops.Gather(), vector, group_of) for vector in parameters]
    n.finish(n.op(ops.GroupNormalization), x, *parameters)


@reads("MaxPool")
def _max_pool(n: OnnxNode) -> None:
    if n.uses(1) and n.take("storage_order"):
        raise n.untraceable("counts positions column by column")
    op = n.op(ops.MaxPool)
    n.finish(op, n.inputs[0], outputs=[0])
    if n.uses(1):
        n.finish(ops.ArgMaxPool(**vars(op)), n.inputs[0], outputs=[1])


@reads("GlobalLpPool")
def _global_lp_pool(n: OnnxNode) -> None:
    p, spatial = n.take("p", 2), tuple(range(2, n.descriptor(0).ndim))
    powers: list[Step] = [(ops.Abs(),), (ops.Pow(), like_input(n, p))]
    n.chain(n.inputs[0], [*powers, (ops.ReduceSum(spatial),), (ops.Pow(), like_input(n, 1 / p))])


@reads("RNN", "GRU", "LSTM")
def _recurrent(n: OnnxNode) -> None:
    batch_first = n.take("layout")
    hidden_size = n.take("hidden_size") or n.descriptor(2).shape[-1]
    op = n.op(getattr(ops, n.node.op_type), hidden_size=hidden_size)
    if not batch_first:
        n.finish(op, *n.inputs)
        return
    swap = ops.Transpose((1, 0, 2))
    inputs: list[Operand] = [n.add(swap, x) if x and index in (0, 5, 6) else x for index, x in enumerate(n.inputs)]
    for index, result in enumerate(n.add_all(op, *inputs, count=len(n.outputs), main=True)):
        n.finish(swap if index else ops.Transpose((2, 0, 1, 3)), result, outputs=[index])
