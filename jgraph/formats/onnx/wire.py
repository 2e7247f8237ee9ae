"""Moves large tensors between a file and NumPy directly, past protobuf, which would copy each of them three times.

This needs only the outline of protobuf's encoding. A message is its fields one after another. Each starts with its
number and its kind, and a field that holds bytes or another message goes on with its length and its contents.
"""

import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from jgraph.formats.onnx.tensors import tensor_header
from jgraph.formats.packing import pack
from jgraph.ir.graph import stored_bytes

# Smaller tensors are not worth reading apart.
LEAST_BYTES = 2**16

_VARINT, _SIZED = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}


class _Field(NamedTuple):
    """Where a field and its contents lie in the file. The number is 0 for one that has no length."""

    number: int
    start: int
    contents: int
    end: int


def write_model(model: ModelProto, arrays: Mapping[str, np.ndarray], file: BinaryIO) -> None:
    """Writes a model with these further initializers. This takes the graph out of `model`."""
    starts = []
    for name, value in arrays.items():
        header = tensor_header(name, value).SerializeToString()
        header += _field_start(TensorProto.RAW_DATA_FIELD_NUMBER, stored_bytes(value))
        starts.append(_field_start(GraphProto.INITIALIZER_FIELD_NUMBER, len(header) + stored_bytes(value)) + header)
    graph = model.graph.SerializeToString()
    length = len(graph) + sum(map(len, starts)) + sum(map(stored_bytes, arrays.values()))
    model.ClearField("graph")
    file.write(model.SerializeToString() + _field_start(ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
    for start, value in zip(starts, arrays.values()):
        file.write(start)
        file.write(pack(value).data)


def read_model(file: BinaryIO) -> tuple[ModelProto, dict[str, np.ndarray]]:
    """The model in a file, whose large weights have no values, and the bytes of those by name.

    Raises `DecodeError` if the file is no model.
    """
    model = ModelProto()
    weights: dict[str, np.ndarray] = {}
    for number, start, contents, end in _fields(file, 0, os.fstat(file.fileno()).st_size):
        if number == ModelProto.GRAPH_FIELD_NUMBER:
            _read_graph(file, contents, end, model.graph, weights)
        else:
            model.MergeFromString(_read(file, start, end))
    return model, weights


def _read_graph(file: BinaryIO, position: int, limit: int, graph: GraphProto, weights: dict[str, np.ndarray]) -> None:
    # All that lies between two large tensors is parsed in one call.
    for number, start, contents, end in _fields(file, position, limit):
        if number == GraphProto.INITIALIZER_FIELD_NUMBER and end - contents >= LEAST_BYTES:
            graph.MergeFromString(_read(file, position, start))
            _read_tensor(file, contents, end, graph.initializer.add(), weights)
            position = end
    graph.MergeFromString(_read(file, position, limit))


def _read_tensor(
    file: BinaryIO, position: int, limit: int, tensor: TensorProto, weights: dict[str, np.ndarray]
) -> None:
    raw = next((f for f in _fields(file, position, limit) if f.number == TensorProto.RAW_DATA_FIELD_NUMBER), None)
    if raw is None:
        tensor.MergeFromString(_read(file, position, limit))
        return
    tensor.MergeFromString(_read(file, position, raw.start) + _read(file, raw.end, limit))
    data = np.empty(raw.end - raw.contents, np.uint8)
    file.seek(raw.contents)
    if file.readinto(data.data) != data.size:  # type: ignore[attr-defined]
        raise DecodeError("the file is cut short")
    if len(tensor.dims) > 1:
        weights[tensor.name] = data
    else:
        # A vector may hold indices, which the code that matches patterns of nodes reads from the model.
        tensor.raw_data = data.tobytes()


def _fields(file: BinaryIO, position: int, limit: int) -> Iterator[_Field]:
    while position < limit:
        file.seek(position)
        number, kind = divmod(_read_varint(file), 8)
        if kind == _VARINT:
            _read_varint(file)
            length = 0
        elif kind == _SIZED:
            length = _read_varint(file)
        elif kind in _FIXED_LENGTHS:
            length = _FIXED_LENGTHS[kind]
        else:
            raise DecodeError(f"a field is of the unknown kind {kind}")
        contents = file.tell()
        if not number or contents + length > limit:
            raise DecodeError("a field has no number, or is cut short")
        yield _Field(number if kind == _SIZED else 0, position, contents, contents + length)
        position = contents + length


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _field_start(number: int, length: int) -> bytes:
    return _varint(number * 8 + _SIZED) + _varint(length)


def _varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first, with the top bit set in all but the last."""
    groups = [(number >> shift) & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number has no end")
