"""The readers by operator, which the other files of this package fill in."""

from collections.abc import Callable

from jgraph.formats.tflite.scope import Reader

READERS: dict[str, Reader] = {}


def reads(*codes: str) -> Callable[[Reader], Reader]:
    """Registers a function as the reader of these builtin or custom operators."""

    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(codes, reader))
        return reader

    return register
