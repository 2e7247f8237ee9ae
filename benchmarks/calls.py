"""Times every public call and command: on a tiny model, on real files, and on a very long graph.

python -m benchmarks.calls --help
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jgraph as jg
from benchmarks.common import folder
from jgraph.passes.layout import to_layout

LONG = 10_000


class Timings:
    """Seconds by call and column. A call that jgraph refuses shows as a dash."""

    def __init__(self, title: str, clock: Callable[[], float]) -> None:
        self.title, self.clock = title, clock
        self.cells: dict[str, dict[str, str]] = {}

    @contextlib.contextmanager
    def time(self, row: str, column: str) -> Iterator[None]:
        cells = self.cells.setdefault(row, {})
        cells[column], start = "-", self.clock()
        with contextlib.suppress(jg.Error):
            yield
            cells[column] = f"{self.clock() - start:.2f}"

    def show(self) -> None:
        columns = list(dict.fromkeys(column for cells in self.cells.values() for column in cells))
        width = max(map(len, [self.title, *self.cells]))
        for name, cells in {self.title: dict(zip(columns, columns)), **self.cells}.items():
            print(name.ljust(width), *(cells.get(column, "").rjust(max(len(column), 6) + 1) for column in columns))
        print(flush=True)


def chain(nodes: int) -> jg.Graph:
    """Residual blocks of a convolution and a ReLU, then a pool, with about this many nodes."""
    builder, random = jg.GraphBuilder(), np.random.default_rng(0)
    x = builder.input("x", jg.Descriptor((1, 8, 8, 8), np.dtype(np.float32), ("batch", None, None, None)))
    for _ in range(nodes // 3):
        weight = random.normal(0, 1 / nodes, (8, 8, 3, 3)).astype(np.float32)
        y = builder.add(jg.ops.Conv(pads=(1, 1, 1, 1)), x, weight, np.zeros(8, np.float32))
        x = builder.add(jg.ops.Add(), x, builder.add(jg.ops.Relu(), y))
    return builder.build([builder.add(jg.ops.Flatten(), builder.add(jg.ops.GlobalAveragePool(), x))])


def samples(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, 8, 8, 8), np.float32)


def graph_calls(graph: jg.Graph, scratch: Path) -> dict[str, Callable[[], Any]]:
    """The calls that need no data."""
    return {
        "save .onnx": lambda: jg.save(graph, scratch / "model.onnx"),
        "load .onnx": lambda: jg.load(scratch / "model.onnx"),
        "save .safetensors": lambda: jg.save(graph, scratch / "model.safetensors"),
        "load .safetensors": lambda: jg.load(scratch / "model.safetensors"),
        "text": lambda: str(graph),
        "HTML": graph._repr_html_,
        "to_layout": lambda: to_layout(graph, "channels_last"),
        "static_ranges": lambda: jg.static_ranges(graph),
        "quantize, no data": lambda: jg.quantize(graph, ranges=jg.static_ranges(graph)),
        "compile": lambda: jg.compile(graph),
    }


def tiny(timings: Timings, scratch: Path) -> None:
    graph, x = chain(9), samples(64)
    weight, quantized = np.ones((8, 4), np.float32), jg.quantize(graph, ranges=jg.static_ranges(graph))
    calls = graph_calls(graph, scratch) | {
        "trace": lambda: jg.trace(lambda x: jax.nn.relu(x @ weight), x[:1]),
        "run": lambda: np.asarray(jg.compile(graph)(x)),
        "run fake-quant": lambda: np.asarray(jg.compile(quantized)(x)),
        "run integer": lambda: np.asarray(jg.compile(quantized, integer=True)(x)),
        "calibrate": lambda: jg.calibrate(graph, x),
        "quantize": lambda: jg.quantize(graph, x),
        "evaluate": lambda: jg.evaluate(quantized, x, reference=graph),
        "compare": lambda: jg.compare(quantized, x, reference=graph),
        "sensitivity": lambda: jg.sensitivity(graph, x),
        "tune": lambda: jg.tune(graph, x, size=graph.nbytes // 3),
        "finetune": lambda: jg.finetune(quantized, x, reference=graph, steps=10),
    }
    for name, call in calls.items():
        for column in ("first", "again"):
            with timings.time(name, column):
                call()


def commands(timings: Timings, scratch: Path) -> None:
    jg.save(chain(9), scratch / "model.onnx")
    np.save(scratch / "x.npy", samples(64))
    python = {"import jgraph": "import jgraph", "import jax": "import jax", "jg.load": "from jgraph import load"}
    lines = {name: [sys.executable, "-c", code] for name, code in python.items()}
    for arguments in (
        "--help",
        "inspect model.onnx",
        "quantize model.onnx --data x.npy -o int8.onnx",
        "evaluate int8.onnx --data x.npy",
        "sensitivity model.onnx --data x.npy",
    ):
        lines[f"jgraph {arguments.split()[0]}"] = [str(Path(sys.executable).with_name("jgraph")), *arguments.split()]
    # An empty cache of compiled programs, which the second run finds filled.
    environment = os.environ | {"XDG_CACHE_HOME": str(scratch)}
    for name, line in lines.items():
        for column in ("first", "again"):
            with timings.time(name, column):
                subprocess.run(line, cwd=scratch, env=environment, check=True, capture_output=True)


def files(timings: Timings, scratch: Path) -> None:
    for path in sorted((folder("JGRAPH_DATA") / "onnx").glob("*.onnx")):
        with timings.time(path.stem, "load"):
            graph = jg.load(path)
        calls = graph_calls(graph, scratch)
        for name in ("save .onnx", "text", "HTML", "quantize, no data", "compile"):
            with timings.time(path.stem, name):
                calls[name]()
        declared = {name: graph.descriptors[name] for name in graph.inputs}
        inputs = {name: np.ones(found.shape, found.dtype) for name, found in declared.items()}
        run = jg.compile(graph)
        for column in ("first run", "again"):
            with timings.time(path.stem, column):
                jax.block_until_ready(run(inputs))


def long(timings: Timings, scratch: Path) -> None:
    for nodes in (LONG // 10, LONG):
        with timings.time("build", f"{nodes:,} nodes"):
            graph = chain(nodes)
        for name, call in graph_calls(graph, scratch).items():
            with timings.time(name, f"{nodes:,} nodes"):
                call()
        with timings.time("first run", f"{nodes:,} nodes"):
            jg.compile(graph)(samples(1)).block_until_ready()


def data(timings: Timings, scratch: Path) -> None:
    graph = chain(9)
    quantized = jg.quantize(graph, samples(64))
    calls: dict[str, Callable[[Any], Any]] = {
        "calibrate": lambda x: jg.calibrate(graph, x, observer="percentile"),
        "quantize": lambda x: jg.quantize(graph, x),
        "evaluate": lambda x: jg.evaluate(quantized, x, reference=graph),
    }
    for name, call in calls.items():
        call(samples(4096))
        for count in (4096, 40960):
            x = samples(count)
            with timings.time(name, f"{count:,} samples"):
                call(x)
            tracemalloc.start()
            call(x)
            timings.cells[name][f"{count:,} peak MB"] = f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}"
            tracemalloc.stop()


PARTS = {part.__name__: part for part in (tiny, commands, files, long, data)}


def processor_seconds() -> float:
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--processor-time", action="store_true", help="steadier than the clock on a busy machine")
    options = parser.parse_args()
    for name in options.parts:
        timings = Timings(f"{name} (seconds)", processor_seconds if options.processor_time else time.perf_counter)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](timings, Path(scratch))
        timings.show()


if __name__ == "__main__":
    main()
