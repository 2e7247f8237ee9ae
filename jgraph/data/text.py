"""A text file as token ids."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jgraph.data.fitting import Inputs
from jgraph.errors import DataError, FileError, require
from jgraph.formats.files import user_path
from jgraph.ir import Graph

DEFAULT_LENGTH = 128


@dataclass(frozen=True)
class Text:
    """A UTF-8 text file as a language model's data. It needs the `text` extra.

    A model that scores its vocabulary at each token gets the text as consecutive passages of `length` tokens. Any other
    model, such as a classifier or an embedder, gets a sample for each line, cut or padded to one length.

    Attributes:
        path: The file.
        tokenizer: A tokenizer.json file, a folder that holds one, or a model's name on the Hugging Face hub.
        length: The most tokens in a sample. By default, what the model's input fixes, or else 128.

    Example:
        >>> import jgraph as jg
        >>> jg.data.Text("articles.txt", "distilbert/distilgpt2", length=256).length
        256
    """

    path: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str]
    length: int | None = None


def tokenize(text: Text, graph: Graph) -> dict[str, np.ndarray]:
    """The text as arrays of samples, by input name."""
    tokens = Inputs(graph).tokens
    if tokens.ids is None:
        raise DataError(f"text needs one input of token ids, and the model takes {', '.join(map(repr, graph.inputs))}.")
    fixed = graph.descriptors[tokens.ids].dims[1]
    length = text.length if text.length is not None else fixed if isinstance(fixed, int) else DEFAULT_LENGTH
    if length < 1:
        raise DataError(f"a sample needs at least one token, so its length cannot be {length}.")
    content = read_text(user_path(text.path))
    if not content.strip():
        raise DataError(f"there is no text in {str(text.path)!r}.")
    tokenizer = _load_tokenizer(text.tokenizer)
    if tokens.named("cache") or _scores_vocabulary(graph, tokenizer.get_vocab_size()):
        return {tokens.ids: _passages(tokenizer, content, length)}
    ids, mask = _lines(tokenizer, content, length, pad_to_length=isinstance(fixed, int))
    return {tokens.ids: ids, **dict.fromkeys(tokens.named("mask"), mask)}


def read_text(path: Path) -> str:
    """A UTF-8 file's text, or an error that names the file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{str(path)!r} is not text in UTF-8. Save it in that encoding.") from error


def _load_tokenizer(source: str | os.PathLike[str]) -> Any:
    tokenizer = require("tokenizers", "Reading text").Tokenizer
    path = user_path(source)
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        if path.exists() or path.suffix == ".json":
            return tokenizer.from_file(str(path)).compile()
        return tokenizer.from_pretrained(str(source)).compile()
    except Exception as error:  # The library and the hub's client share no base for their errors.
        reason = str(error).strip().partition("\n")[0]
        raise FileError(
            f"cannot load the tokenizer {str(source)!r} ({reason}). Give a tokenizer.json file, or a model's name on "
            "the Hugging Face hub."
        ) from error


def _scores_vocabulary(graph: Graph, vocabulary: int) -> bool:
    first = graph.descriptors[graph.outputs[0]]
    # A tokenizer may have a few added tokens that the model lacks.
    return first.ndim == 3 and first.shape[-1] >= 0.9 * vocabulary


def _passages(tokenizer: Any, content: str, length: int) -> np.ndarray:
    ids = np.array(tokenizer.encode(content, padding=None, truncation=None).ids, np.int32)
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].reshape(-1, length)


def _lines(tokenizer: Any, content: str, length: int, pad_to_length: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each line's ids, padded on the right, and the mask that tells text from padding."""
    truncation = require("tokenizers", "Reading text").Truncation(max_length=length)
    lines = [line.strip() for line in content.split("\n") if line.strip()]
    rows = [found.ids for found in tokenizer.encode_batch(lines, padding=None, truncation=truncation)]
    counts = np.array([len(row) for row in rows])
    mask = np.arange(length if pad_to_length else counts.max()) < counts[:, None]
    padding = [tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>")]
    ids = np.full(mask.shape, next((found for found in padding if found is not None), 0), np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask
