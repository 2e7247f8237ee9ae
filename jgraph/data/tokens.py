"""The inputs of a language model that follow from its token ids: the mask, the positions and an empty cache.

They are recognized by the names that Hugging Face's exporters and TensorFlow's BERT give them.
"""

import re
from collections.abc import Mapping

import numpy as np

from jgraph.ir import Descriptor

_ROLES = {
    "mask": re.compile(r"(decoder_)?attention_mask|input_mask"),
    "encoder mask": re.compile(r"encoder_attention_mask"),
    "positions": re.compile(r"position_ids|cache_position"),
    "segments": re.compile(r"token_type_ids|segment_ids"),
    "cache": re.compile(r"past|past_key.*|past(_value)?[._]?\d.*"),
    "cache switch": re.compile(r"use_cache_branch"),
}
_ENCODER_STATES = "encoder_hidden_states"


class TokenInputs:
    """Which input of a model takes token ids, and the values of the inputs that go with it.

    Attributes:
        ids: The name of the input that takes token ids, or None if the model has none.
        roles: The role of each input that the data may leave out.
    """

    def __init__(self, inputs: Mapping[str, Descriptor]) -> None:
        self._inputs = inputs
        roles = {name: role for name in inputs for role, pattern in _ROLES.items() if pattern.fullmatch(name)}
        if "cache switch" not in roles.values():
            # Without the switch, a decoder expects the encoder's keys and values to be in its cache already.
            roles = {name: role for name, role in roles.items() if role != "cache" or "encoder" not in name}
        if _ENCODER_STATES not in inputs:
            roles = {name: role for name, role in roles.items() if role != "encoder mask"}
        candidates = [
            name for name, found in inputs.items() if name not in roles and found.ndim == 2 and found.dtype.kind in "iu"
        ]
        self.ids = candidates[0] if len(candidates) == 1 else None
        self.roles = roles if self.ids else {}

    def named(self, role: str) -> list[str]:
        """The inputs that have this role."""
        return [name for name, found in self.roles.items() if found == role]

    def complete(self, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The given arrays, and what the model expects at the start of a sequence for each input that is left out."""
        missing = [name for name in self.roles if name not in given]
        if not missing or self.ids is None:
            return dict(given)
        rows, length = given[self.ids].shape
        cached = self._cached_tokens(given)
        values = dict(given)
        for name in missing:
            descriptor, role = self._inputs[name], self.roles[name]
            if role == "mask":
                value = _mask(descriptor, rows, cached + length)
            elif role == "encoder mask":
                value = np.ones(given[_ENCODER_STATES].shape[:2])
            elif role == "positions":
                value = self._positions(given, descriptor, cached)
            elif role == "segments":
                value = np.zeros((rows, length))
            elif role == "cache":
                value = np.zeros(_empty_cache_shape(descriptor, rows), descriptor.dtype)
            else:
                value = np.full(descriptor.shape, cached > 0)
            values[name] = value.astype(descriptor.dtype)
        return values

    def real_tokens(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """For each token id of a batch, whether it is text and not padding."""
        assert self.ids is not None
        rows, length = inputs[self.ids].shape
        mask = self._given_mask(inputs)
        return np.ones((rows, length), bool) if mask is None else mask[:, -length:] != 0

    def _given_mask(self, given: Mapping[str, np.ndarray]) -> np.ndarray | None:
        return next((given[name] for name in self.named("mask") if name in given and given[name].ndim == 2), None)

    def _cached_tokens(self, given: Mapping[str, np.ndarray]) -> int:
        """How many earlier tokens the data's own cache holds."""
        caches = [given[name] for name in self.named("cache") if name in given and "encoder" not in name]
        return caches[0].shape[-2] if caches else 0

    def _positions(self, given: Mapping[str, np.ndarray], descriptor: Descriptor, cached: int) -> np.ndarray:
        assert self.ids is not None
        rows, length = given[self.ids].shape
        mask = self._given_mask(given)
        if descriptor.ndim == 1:
            return cached + np.arange(length)
        if mask is None:
            return np.tile(cached + np.arange(length), (rows, 1))
        # Padding on the left takes up no positions.
        return np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0)[:, -length:]


def _mask(descriptor: Descriptor, rows: int, tokens: int) -> np.ndarray:
    """Ones for the tokens. A longer mask of fixed length also covers a cache of fixed length, which is unused."""
    width = descriptor.dims[-1]
    unused = width - tokens if isinstance(width, int) else 0
    return np.pad(np.ones((rows, tokens), np.uint8), ((0, 0), (max(unused, 0), 0)))


def _empty_cache_shape(descriptor: Descriptor, rows: int) -> list[int]:
    """The first size that may vary is the batch, unless it is the only one. The others count tokens."""
    varying = [axis for axis, name in enumerate(descriptor.dynamic) if name]
    shape = [0 if axis in varying else size for axis, size in enumerate(descriptor.shape)]
    if len(varying) > 1 or varying == [0]:
        shape[varying[0]] = rows
    return shape
