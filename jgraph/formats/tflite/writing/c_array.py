"""A .tflite file as the C array that firmware links, and back."""

import re

import numpy as np

from jgraph.formats.tflite.schema import enum_name, schema

BYTES_PER_LINE = 16
_LITERALS = np.array([f"0x{value:02x}," for value in range(256)], "S5")


def to_c_array(model: bytes, name: str) -> bytes:
    """C++ source that defines `NAME_tflite` and `NAME_tflite_size`, with NAME made into an identifier."""
    root = schema().Model.GetRootAs(model)
    codes = (root.OperatorCodes(index) for index in range(root.OperatorCodesLength()))
    operators = {
        (code.CustomCode() or b"").decode() or enum_name("BuiltinOperator", code.BuiltinCode()) for code in codes
    }
    identifier = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_") or "model"
    identifier = f"{'model_' if identifier[0].isdigit() else ''}{identifier}_tflite"
    literals = _LITERALS[np.frombuffer(model, np.uint8)].tobytes()
    width = BYTES_PER_LINE * _LITERALS.itemsize
    lines = b"".join(b"    %s\n" % literals[start : start + width] for start in range(0, len(literals), width))
    head = f"""\
// A LiteRT model, written by jgraph. Its operators are {", ".join(sorted(operators))}.
// Copy these two declarations into a header, and pass the array to tflite::GetModel.
extern "C" const unsigned char {identifier}[];
extern "C" const unsigned int {identifier}_size;

const unsigned int {identifier}_size = {len(model)};
// The kernels read the weights where they lie, so the array must be aligned.
alignas(16) const unsigned char {identifier}[] = {{
"""
    return head.encode() + lines + b"};\n"


def from_c_array(source: bytes) -> bytes:
    """The model in what `to_c_array` wrote."""
    literals = source[source.index(b"{") + 1 : source.rindex(b"}")]
    return bytes.fromhex(literals.replace(b"0x", b"").replace(b",", b"").decode("ascii"))
