"""Which opset a node needs, and its form in older opsets.

Writers give each node in its newest form. `older_form` turns that into the form that means the same in the file's
opset, or raises `OpsetTooOld`. Most of that follows from ONNX's schemas: the op, each attribute and each input's type
must exist there. The tables here hold what the schemas do not say.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import OperatorSetIdProto, TensorProto

from jgraph.ir import Descriptor
from jgraph.ir.builder import Operand

OLDEST_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()
# The first opset with a scale for each channel. Files are older only for the sake of their source.
USUAL_OPSET = 13
# Before this IR version every initializer had to be an input too.
FREE_INITIALIZERS_IR_VERSION = 4
# The first opset that has each dtype, where that is after the oldest.
DTYPE_OPSETS = {
    "bfloat16": 13,
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 19),
    **dict.fromkeys(("int4", "uint4"), 21),
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    **dict.fromkeys(("int2", "uint2"), 25),
}
# Ops that exist in earlier opsets, but with another meaning or without broadcasting.
_FIRST_OPSETS = {"Max": 8, "Min": 8, "OneHot": 11, "GroupNormalization": 21}
# Values that attributes got later than the attributes themselves, by op, attribute and value.
_VALUE_OPSETS = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", value): 18 for op in ("ScatterND", "ScatterElements") for value in ("max", "min")},
}
# Inputs that older opsets take as attributes, in order from the second input on. Every reduction has "axes".
_FORMER_ATTRIBUTES = {
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
    "Split": ("split",),
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "TopK": ("k",),
    "DFT": (None, "axis"),
    "Upsample": ("scales",),
}
_NEGATIVE_AXES_OPSET = 11


class OpsetTooOld(Exception):
    """A node has no form in the opset that is being written."""


@dataclass
class OnnxCall:
    """An ONNX node without its names. An attribute of None is left out."""

    op_type: str
    inputs: list[Operand]
    attributes: dict[str, Any]


def older_form(
    call: OnnxCall,
    opset: int,
    values: Callable[[Operand], np.ndarray | None],
    describe: Callable[[Operand], Descriptor | None],
) -> OnnxCall:
    """The same node in this opset. `values` gives a constant's values, and `describe` what is known of an input."""
    op_type = call.op_type
    if opset < _FIRST_OPSETS.get(op_type, 0) or (schema := schema_at(op_type, opset)) is None:
        raise OpsetTooOld
    inputs = list(call.inputs)
    attributes = {name: value for name, value in call.attributes.items() if value is not None and value != ()}
    former = ("axes",) if op_type.startswith("Reduce") else _FORMER_ATTRIBUTES.get(op_type, ())
    for index, name in enumerate(former[: len(inputs) - 1], 1):
        if name in schema.attributes and is_given(inputs[index]):
            if (value := values(inputs[index])) is None:
                raise OpsetTooOld
            is_list = schema.attributes[name] in (onnx.AttributeProto.INTS, onnx.AttributeProto.FLOATS)
            attributes[name] = value.reshape(-1).tolist() if is_list else value.item()
            inputs[index] = None
    while len(inputs) > schema.min_input and not is_given(inputs[-1]):
        inputs.pop()
    if len(inputs) > schema.max_input or not attributes.keys() <= schema.attributes.keys():
        raise OpsetTooOld
    texts = ((name, value) for name, value in attributes.items() if isinstance(value, str))
    if any(opset < _VALUE_OPSETS.get((op_type, name, value), 0) for name, value in texts):
        raise OpsetTooOld
    if opset < _NEGATIVE_AXES_OPSET and inputs:
        _count_axes_from_the_start(op_type, attributes, describe(inputs[0]))
    return OnnxCall(op_type, inputs, attributes)


def ir_version_for(imports: Sequence[OperatorSetIdProto]) -> int:
    """The lowest IR version that a model with these opsets can have."""
    return max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), FREE_INITIALIZERS_IR_VERSION)


def is_given(operand: Operand) -> bool:
    """Whether an optional input is there."""
    return operand is not None and not (isinstance(operand, str) and not operand)


def _count_axes_from_the_start(op_type: str, attributes: dict[str, Any], x: Descriptor | None) -> None:
    for name in attributes.keys() & {"axis", "axes"}:
        axes = np.array(attributes[name])
        if (axes < 0).any():
            if x is None:
                raise OpsetTooOld
            rank = x.ndim + (axes.size if op_type == "Unsqueeze" else 0)
            attributes[name] = np.where(axes < 0, axes + rank, axes).tolist()


@dataclass(frozen=True)
class Schema:
    """What ONNX says of an op in one opset. Reading the same from its own schema objects each time would be slow.

    Attributes:
        attributes: Each attribute's type, as an `AttributeProto` code.
        input_types: For each formal input, the `TensorProto` codes that it allows. The last may be repeated.
    """

    since_version: int
    min_input: int
    max_input: int
    min_output: int
    attributes: dict[str, int]
    input_types: tuple[frozenset[int], ...]

    def allowed_types(self, index: int) -> frozenset[int]:
        return self.input_types[min(index, len(self.input_types) - 1)]


@functools.cache
def schema_at(op_type: str, opset: int) -> Schema | None:
    """A standard op's schema, or None if the opset lacks the op."""
    if not onnx.defs.has(op_type, opset) or (schema := onnx.defs.get_schema(op_type, opset)).deprecated:
        return None
    codes = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
    return Schema(
        schema.since_version,
        schema.min_input,
        schema.max_input,
        schema.min_output,
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},  # type: ignore[call-overload]
        tuple(frozenset(codes[kind] for kind in formal.types if kind in codes) for formal in schema.inputs),
    )
