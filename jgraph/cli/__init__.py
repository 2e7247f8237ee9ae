"""The command line: a thin shell over the library. Nothing imports JAX until a command runs."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from jgraph.cli import commands
from jgraph.errors import Error
from jgraph.tables import printable

CACHE_BYTES = 2 * 10**9

app = typer.Typer(
    help="Quantize neural networks, and see what it costs them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (commands.quantize, commands.inspect, commands.evaluate, commands.sensitivity, commands.demo):
    app.command()(command)


def main() -> None:
    """The `jgraph` program."""
    _use_compilation_cache()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    run(sys.argv[1:])


def run(arguments: Sequence[str]) -> None:
    """Runs one command and exits. A user's mistake is a short message, not a traceback."""
    try:
        app(list(arguments), prog_name="jgraph")
    except Error as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(1)


def _use_compilation_cache() -> None:
    """Lets JAX keep compiled programs between runs, unless the user's environment says otherwise."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = home / "jgraph"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            return  # A read-only home only costs time.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
