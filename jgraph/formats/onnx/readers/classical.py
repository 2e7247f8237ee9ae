"""Readers of the domain ai.onnx.ml, in which scikit-learn's models are exported. Its other ops are carried through."""

import numpy as np
from onnx import TensorProto, helper

from jgraph import ops
from jgraph.formats.onnx.readers.table import reads
from jgraph.formats.onnx.scope import OnnxNode, Step
from jgraph.formats.onnx.tensors import integers

ML = "ai.onnx.ml."
_NORMS = {"MAX": ops.ReduceMax, "L1": ops.ReduceL1, "L2": ops.ReduceL2}


@reads(ML + "Scaler")
def _scaler(n: OnnxNode) -> None:
    offset, scale = (np.array(n.take(name, [neutral]), np.float32) for name, neutral in (("offset", 0), ("scale", 1)))
    if n.descriptor(0).dtype == np.float64:
        # Doubles stay doubles until their offset is gone, which may be far larger than their spread.
        wide: list[Step] = [(ops.Sub(), offset.astype(np.float64)), (ops.Mul(), scale.astype(np.float64))]
        n.chain(n.inputs[0], [*wide, (ops.Cast("float32"),)])
    else:
        n.chain(_as_float(n), [(ops.Sub(), offset), (ops.Mul(), scale)])


@reads(ML + "Normalizer")
def _normalizer(n: OnnxNode) -> None:
    x = _as_float(n)
    norm = n.add(_NORMS[n.take("norm", "MAX")]((-1,)), x)
    # A row of zeros stays as it is.
    n.finish(ops.Div(), x, n.add(ops.Where(), n.add(ops.Equal(), norm, np.float32(0)), np.float32(1), norm))


@reads(ML + "ArrayFeatureExtractor")
def _array_feature_extractor(n: OnnxNode) -> None:
    """Takes along the last axis. A vector becomes a matrix of one row."""
    x = n.add(ops.Unsqueeze((0,)), n.inputs[0]) if n.descriptor(0).ndim == 1 else n.inputs[0]
    n.finish(ops.Gather(-1), x, n.add(ops.Reshape(), n.inputs[1], integers([-1])))


@reads(ML + "LinearRegressor")
def _linear_regressor(n: OnnxNode) -> None:
    targets, transform = n.take("targets", 1), n.take("post_transform", "NONE")
    if transform != "NONE":
        raise n.untraceable(f"has the transform {transform}")
    n.finish(ops.Gemm(transB=True), *_linear_inputs(n, targets))


@reads(ML + "LinearClassifier")
def _linear_classifier(n: OnnxNode) -> None:
    numbers, texts = n.take("classlabels_ints"), n.take("classlabels_strings")
    count, transform = len(numbers or texts), n.take("post_transform", "NONE")
    n.take("multi_class")
    steps = {"NONE": ops.Identity(), "LOGISTIC": ops.Sigmoid(), "SOFTMAX": ops.Softmax()}
    rows = len(n.attributes["coefficients"].floats) // n.descriptor(0).shape[-1]
    if transform not in steps or rows != count or count < 2:
        raise n.untraceable(f"has the transform {transform}, and {rows} scores for {count} classes")
    scores = n.add(ops.Gemm(transB=True), *_linear_inputs(n, count), main=True)
    n.finish(steps[transform], scores, outputs=[1])
    best = n.add(ops.ArgMax(1, keepdims=False), scores)
    if numbers:
        n.finish(ops.Gather(), integers(numbers), best, outputs=[0])
    elif n.uses(0):
        labels = helper.make_tensor(n.builder.fresh(f"{n.name}/labels"), TensorProto.STRING, [count], texts)
        n.scope.initializers = {**n.scope.initializers, labels.name: labels}
        n.scope.tensors[best] = best
        n.scope.carry(helper.make_node("Gather", [labels.name, best], n.outputs[:1]), n.builder.step(n.name, "Gather"))


def _linear_inputs(n: OnnxNode, count: int) -> tuple[str, np.ndarray, np.ndarray]:
    """The samples as a matrix, the weights with a row for each score, and the bias."""
    x = _as_float(n)
    if n.descriptor(0).ndim == 1:
        x = n.add(ops.Unsqueeze((0,)), x)
    weight = np.array(n.take("coefficients"), np.float32).reshape(count, -1)
    return x, weight, np.array(n.take("intercepts", [0] * count), np.float32)


def _as_float(n: OnnxNode) -> str:
    return n.inputs[0] if n.descriptor(0).dtype == np.float32 else n.add(ops.Cast("float32"), n.inputs[0])
