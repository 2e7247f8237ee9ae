"""Puts a model and its weights on the disk, in one file or, above 2 GB, in two.

A model must never meet another model's weights. So a weights file is never written over: each save makes a new one
under a free name, and only then does the model that names it take the earlier model's place, in one rename.
"""

import glob
import itertools
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from jgraph.formats.files import creating, is_replaceable, replacing
from jgraph.formats.onnx.tensors import fill, tensor_header
from jgraph.formats.onnx.wire import write_model
from jgraph.formats.packing import pack
from jgraph.ir.graph import stored_bytes

# Protobuf holds at most 2 GiB.
LARGEST_MODEL_BYTES = 2**31 - 2**20
# Where each tensor starts in a weights file, so that a runtime can map it into memory. Smaller ones stay in the model.
ALIGNMENT = 4096
# A serialized model starts with the tag of its first field, the IR version.
_MODEL_START = b"\x08"


def store(model: ModelProto, arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """Writes a model whose initializers are still `arrays`. This changes `model`."""
    large = {name: value for name, value in arrays.items() if stored_bytes(value) >= ALIGNMENT}
    for name, value in arrays.items():
        if name not in large:
            fill(model.graph.initializer.add(), name, value)
    target = Path(os.path.realpath(path))
    earlier = [weights for weights in _weights_files(target) if _refers_to(target, weights)]
    created: Path | None = None
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            if model.ByteSize() + sum(map(stored_bytes, large.values())) <= LARGEST_MODEL_BYTES:
                write_model(model, large, file)
            else:
                created = next(name for name in _weights_names(target) if not os.path.lexists(name))
                with creating(created, like=target), created.open("wb") as weights:
                    _write_weights(model.graph, large, weights, created.name)
                file.write(model.SerializeToString())
    finally:
        # Whichever model is in place now, the other's weights go, unless a copy of that model still needs them.
        for weights_path in [*earlier, *filter(None, [created])]:
            with suppress(OSError):
                if is_replaceable(weights_path) and not any(
                    _refers_to(other, weights_path) for other in target.parent.iterdir()
                ):
                    weights_path.unlink()


def _write_weights(graph: GraphProto, arrays: Mapping[str, np.ndarray], file: BinaryIO, location: str) -> None:
    for name, value in arrays.items():
        file.write(bytes(-file.tell() % ALIGNMENT))
        tensor = tensor_header(name, value)
        tensor.data_location = TensorProto.EXTERNAL
        for key, entry in {"location": location, "offset": file.tell(), "length": stored_bytes(value)}.items():
            tensor.external_data.add(key=key, value=str(entry))
        graph.initializer.append(tensor)
        file.write(pack(value).data)


def _weights_names(model: Path) -> Iterator[Path]:
    yield model.with_name(f"{model.name}.data")
    for number in itertools.count(1):
        yield model.with_name(f"{model.name}.{number}.data")


def _weights_files(model: Path) -> list[Path]:
    """The files beside a model that have such names."""
    return list(model.parent.glob(f"{glob.escape(model.name)}*.data"))


def _refers_to(model: Path, weights: Path) -> bool:
    """Whether a file may be an ONNX model that has these weights."""
    if model == weights or not model.is_file():
        return False
    with model.open("rb") as file:
        if file.read(1) != _MODEL_START:
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(os.fsencode(weights.name)) >= 0
