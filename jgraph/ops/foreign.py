"""What a graph keeps of its ONNX source without a JAX form: nodes that jgraph lacks, and inputs that have defaults."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jgraph.errors import UnsupportedError
from jgraph.ir import Descriptor, Op
from jgraph.ir.descriptor import UNNAMED
from jgraph.ir.inference import LARGEST_TRACKED_VALUE
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

# The example of a size that the data decides. It must be long enough for the layers that follow.
_EXAMPLE_SIZE = 16


@dataclass(frozen=True)
class InputDefault(Op):
    """Gives its input, a constant. In an ONNX file that constant is the default of the input named `input_name`."""

    input_name: str
    dims: tuple[int | str, ...] | None = None
    ranges = NotQuantized()
    folds = False

    def __call__(self, value: Array) -> Array:
        return value


@dataclass(frozen=True)
class Foreign(Op):
    """An ONNX node that is carried through unchanged, because jgraph lacks its op or the data decides its shape.

    It runs on the host, in ONNX's reference implementation if that has the op. Strings, sequences and maps are arrays
    of Python objects.

    Attributes:
        op_type: The op with its domain, such as "ai.onnx.ml.ZipMap".
        model: An ONNX model of just this node, in base64. Its outputs have the types that the source declared.
    """

    op_type: str
    model: str
    ranges = NotQuantized()
    folds = False
    runs_on_host = True

    @classmethod
    def of(cls, model: "ModelProto") -> "Foreign":
        """The op for a model of one node."""
        (node,) = model.graph.node
        return cls(f"{node.domain or 'ai.onnx'}.{node.op_type}", base64.b64encode(model.SerializeToString()).decode())

    @property
    def name(self) -> str:
        return self.op_type

    def __repr__(self) -> str:
        return f"Foreign({self.op_type!r})"

    def to_model(self) -> "ModelProto":
        """A new copy of the model."""
        import onnx
        from google.protobuf.message import DecodeError

        try:
            return onnx.ModelProto.FromString(base64.b64decode(self.model))
        except DecodeError as error:
            raise ValueError("its ONNX node is damaged") from error

    def __call__(self, *inputs: Array) -> tuple[np.ndarray, ...]:
        feeds = {
            name: list(value) if is_sequence else np.asarray(value)
            for (name, is_sequence), value in zip(self._formal_inputs, inputs, strict=True)
        }
        try:
            results = self._evaluator.run(None, feeds)
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        return tuple(np.fromiter(value, object) if isinstance(value, list) else np.asarray(value) for value in results)

    def __getstate__(self) -> dict[str, str]:
        return {"op_type": self.op_type, "model": self.model}

    def describe(self, inputs: Sequence[Array]) -> tuple[Descriptor, ...]:
        """ONNX's own inference. What that leaves open is as the source declared it, or else like the first input."""
        declared = [value.type for value in self.to_model().graph.output]
        like = inputs[0] if inputs else np.zeros((), np.float32)
        return tuple(_descriptor(*types, like) for types in zip(self.inferred_types(inputs), declared))

    def inferred_types(self, inputs: Sequence[Array]) -> list["TypeProto"]:
        """What ONNX infers of the outputs from these inputs. A type is empty if ONNX does not know the op."""
        import onnx

        model = self.to_model()
        for formal, value in zip(model.graph.input, inputs, strict=True):
            if formal.type.HasField("tensor_type"):
                code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
                formal.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, value.shape))
            if isinstance(value, np.ndarray) and value.size <= LARGEST_TRACKED_VALUE:
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, formal.name))
        for output in model.graph.output:
            output.ClearField("type")
        try:
            model = onnx.shape_inference.infer_shapes(model)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(str(error)) from error
        return [output.type for output in model.graph.output]

    @cached_property
    def _formal_inputs(self) -> list[tuple[str, bool]]:
        return [(value.name, value.type.HasField("sequence_type")) for value in self.to_model().graph.input]

    @cached_property
    def _evaluator(self) -> Any:
        from onnx.reference import ReferenceEvaluator
        from onnx.reference.op_run import OpRun

        class ZipMap(OpRun):
            """The reference implementation lacks this op, which scikit-learn's classifiers end with."""

            op_domain = "ai.onnx.ml"

            def _run(self, x: np.ndarray, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Any:  # type: ignore[override]
                return (
                    [dict(zip(classlabels_int64s or classlabels_strings, row)) for row in np.atleast_2d(x).tolist()],
                )

        try:
            return ReferenceEvaluator(self.to_model(), new_ops=[ZipMap])
        except (NotImplementedError, RuntimeError) as error:
            raise UnsupportedError(
                f"jgraph cannot run the op {self.op_type}. It can still inspect and save the model, and quantize it "
                "with a recipe that needs no data, such as w8. To run what comes before, load it with outputs=."
            ) from error


def _descriptor(inferred: "TypeProto", declared: "TypeProto", like: Array) -> Descriptor:
    from onnx import helper

    if {inferred.WhichOneof("value"), declared.WhichOneof("value")} - {"tensor_type", None}:
        return Descriptor((like.shape[0] if like.ndim else 1,), np.dtype(object), (UNNAMED,))
    code = declared.tensor_type.elem_type or inferred.tensor_type.elem_type
    dtype = helper.tensor_dtype_to_np_dtype(code) if code else like.dtype
    # A size of 0 stands for one that is not known.
    stated = [
        [max(dim.dim_value, 0) for dim in kind.tensor_type.shape.dim]
        for kind in (declared, inferred)
        if kind.tensor_type.HasField("shape")
    ]
    rank = len(stated[0]) if stated else like.ndim
    sizes = [0] * rank
    for known in stated:
        if len(known) == rank:
            sizes = [new or old for new, old in zip(known, sizes)]
    examples = like.shape if like.ndim == rank else (_EXAMPLE_SIZE,) * rank
    if rank > 1 and like.ndim and not inferred.WhichOneof("value"):
        # An op that ONNX does not know most likely keeps the batch.
        examples = (like.shape[0], *examples[1:])
    shape = tuple(size or example for size, example in zip(sizes, examples))
    return Descriptor(shape, dtype, tuple(None if size else UNNAMED for size in sizes))
