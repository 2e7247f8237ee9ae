"""The `demo` command."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Context

from jgraph.cli.options import path_option
from jgraph.errors import FileError
from jgraph.progress import bar
from jgraph.tables import printable


def demo(
    context: Context,
    folder: Annotated[Path, path_option("--output", "-o", metavar="FOLDER", help="Where to write.")] = Path(
        "jgraph-demo"
    ),
) -> None:
    """Train, quantize and export a small CNN. No download."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    with bar("Making a small CNN for digits"):
        from jgraph.cli.digits import write_example

        model, train, test = write_example(folder)
    print(f"Trained a Flax CNN on scikit-learn's digits, and saved it as {printable(model)}.")

    def quantize(purpose: str, *options: str | Path) -> None:
        arguments = list(map(str, ["quantize", model, "--data", train, "--validation", test, *options]))
        print(f"\n{purpose}:\n$ jgraph {printable(shlex.join(arguments))}\n")
        context.find_root().command.main(arguments, standalone_mode=False)

    quantize("For ONNX Runtime", "-o", folder / "digits.int8.onnx", "--report", folder / "report.html")
    if find_spec("ai_edge_litert"):
        quantize("For phones, with LiteRT", "-o", folder / "digits.int8.tflite")
    else:
        print("\nWith ai-edge-litert installed, the demo writes a .tflite file too.")
