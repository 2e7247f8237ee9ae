"""ONNX's tensors and types, and NumPy's."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from jgraph.errors import FileError, UnsupportedError
from jgraph.formats import limits
from jgraph.formats.packing import pack, unpack
from jgraph.ir import Descriptor
from jgraph.ir.descriptor import UNNAMED
from jgraph.ir.graph import stored_bits


class Untraceable(UnsupportedError):
    """A node has no form that JAX could trace. The reader then carries it through unchanged, where it can."""


def to_dtype(code: int) -> np.dtype:
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise FileError(f"the model has a tensor of the unknown type {code}.")
    name = TensorProto.DataType.Name(code)
    if name.startswith(("FLOAT6", "FLOAT8E8M0")):
        raise UnsupportedError(f"the model has a tensor of type {name}, which jgraph cannot compute with.")
    return helper.tensor_dtype_to_np_dtype(code)


def to_array(tensor: TensorProto, model_path: Path | None, data: np.ndarray | None = None) -> np.ndarray:
    """A tensor's values as a read-only array. `data` holds its bytes, if they were read apart from the model."""
    descriptor = Descriptor(tuple(tensor.dims), to_dtype(tensor.data_type))
    limits.check_tensor(tensor.name, descriptor)
    if tensor.data_type == TensorProto.STRING:
        raise Untraceable(f"tensor {tensor.name!r} holds strings, which jgraph cannot compute with.")
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return unpack(_external_bytes(tensor, descriptor, model_path), descriptor.dtype, descriptor.shape)
        if tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        if data is not None:
            return unpack(data, descriptor.dtype, descriptor.shape)
        value = numpy_helper.to_array(tensor)
    except ValueError as error:
        raise FileError(f"tensor {tensor.name!r} is damaged: {error}.") from error
    value.flags.writeable = False
    return value


def integers(values: object) -> np.ndarray:
    """An int64 constant, as ONNX takes its sizes, axes and indices."""
    return np.array(values, np.int64)


def declared_dims(value: ValueInfoProto) -> tuple[int | str, ...] | None:
    """The sizes that a model states, with a name for each that may vary. None if it states not even the rank."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or UNNAMED for dim in dims)


def value_info(name: str, descriptor: Descriptor, with_shape: bool = True) -> ValueInfoProto:
    dims = [None if dim == UNNAMED else dim for dim in descriptor.dims] if with_shape else None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(descriptor.dtype), dims)


def tensor_header(name: str, value: np.ndarray) -> TensorProto:
    """A tensor without its values."""
    return TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(value.dtype), dims=value.shape)


def fill(tensor: TensorProto, name: str, value: np.ndarray) -> None:
    """Fills an empty tensor."""
    tensor.CopyFrom(tensor_header(name, value))
    tensor.raw_data = pack(value).tobytes()


def _external_bytes(tensor: TensorProto, descriptor: Descriptor, model_path: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    offset = int(entries.get("offset", 0))
    where = f"tensor {tensor.name!r} is stored in {location!r}"
    if model_path is None:
        raise FileError(f"{where}. Load the model by its path, so that this file can be found.")
    path = (model_path.parent / location).resolve()
    # In a download cache the model and its data are both links, into one other folder.
    if not any(path.is_relative_to(folder) for folder in (model_path.parent.resolve(), model_path.resolve().parent)):
        raise FileError(f"{where}, which is outside the model's folder. Move it there.")
    if not path.is_file():
        raise FileError(f"{where}, which is missing from '{model_path.parent}'. Copy it along with the model.")
    length = -(-descriptor.size * stored_bits(descriptor.dtype) // 8)
    if offset < 0 or offset + length > path.stat().st_size or int(entries.get("length", length)) != length:
        raise FileError(f"{where}, which is cut short or belongs to another model.")
    return np.fromfile(path, np.uint8, length, offset=offset)
