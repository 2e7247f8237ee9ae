"""Runs the notebooks, each in a temporary folder. With --store, writes their outputs back."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def run(path: Path, store: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(NOTEBOOKS / "photos.py", folder)
        NotebookClient(notebook, timeout=600, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    if store:
        for cell in notebook.cells:
            if "outputs" in cell:
                cell.outputs = [output for output in cell.outputs if is_worth_keeping(output)]
        nbformat.write(notebook, path)


def is_worth_keeping(output: nbformat.NotebookNode) -> bool:
    """Not a finished progress bar, nor other libraries' chatter, which names this machine's folders."""
    return output.get("data") != {"text/html": ""} and output.get("name") != "stderr"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(NOTEBOOKS.glob("*.ipynb")))
    parser.add_argument("--store", action="store_true")
    arguments = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for path in arguments.paths:
        start = time.monotonic()
        run(path, arguments.store)
        print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)
