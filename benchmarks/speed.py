"""Times jgraph beside its peers on a CPU, taking turns in one run: python -m benchmarks.speed --help."""

import argparse
import contextlib
import statistics
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks import contenders
from benchmarks.common import CNNS, MODELS, alternate
from benchmarks.networks import NETWORKS

# Each row divides the first contender's rate by the second's, on these models.
ROWS = {
    "fake-quant": ("jgraph fake-quant", "ORT fake-quant", MODELS),
    "float": ("jgraph float", "ORT float", MODELS),
    "integer": ("jgraph integer", "ORT fused", CNNS),
    "qwix": ("jgraph fake-quant", "Qwix fake-quant", tuple(NETWORKS)),
    "flax": ("jgraph fake-quant", "Flax float", tuple(NETWORKS)),
}

# Samples per second, by model, batch size and contender.
Rates = dict[tuple[str, int, str], float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "min-max"], default=[*ROWS, "min-max"])
    parser.add_argument("--batches", nargs="+", type=int, default=[16, 1])
    parser.add_argument("--recipe", default="w8a8-fast", help="how the quantized files are made")
    parser.add_argument("--files", type=Path, help="a folder that keeps the quantized files between runs")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each contender gets")
    options = parser.parse_args()
    rows = options.rows
    print(", ".join(f"{name} {version(name)}" for name in ("jax", "onnxruntime", "flax")))
    if set(rows) & ROWS.keys():
        print(f"{'model':<24}{'batch':>5}  {'contender':<20}{'samples/s':>10}{'compile s':>11}{'peak GB':>9}")
    rates: Rates = {}
    with tempfile.TemporaryDirectory() as temporary:
        for model in options.models:
            pairs = [ROWS[row][:2] for row in rows if row in ROWS and model in ROWS[row][2]]
            names = list(dict.fromkeys(name for pair in pairs for name in pair))
            path = (options.files or Path(temporary)) / f"{model}.{options.recipe}.onnx"
            if any(not name.endswith("float") for name in names) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with contenders.process() as process:
                    process.submit(contenders.write_quantized, model, options.recipe, path).result()
            rates |= race(model, names, path, options)
    for batch in options.batches if rates else ():
        Console(width=120).print(ratios(rates, [row for row in rows if row in ROWS], options.models, batch))
    if "min-max" in rows:
        time_min_max("cpu")


def race(model: str, names: list[str], quantized: Path, options: argparse.Namespace) -> Rates:
    """Times the contenders on one model. Peak memory is the most so far, so the largest batch should come first."""
    rates: Rates = {}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(contenders.process()) for name in names}
        for batch in options.batches:
            compiling = {
                name: process.submit(contenders.prepare, name, model, quantized, batch).result()
                for name, process in processes.items()
            }
            times = defaultdict(list)
            for _ in range(options.rounds):
                for name, process in processes.items():
                    times[name] += process.submit(contenders.turn, 0.3).result()
            for name, process in processes.items():
                median, peak = statistics.median(times[name]), process.submit(contenders.peak_gigabytes).result()
                rates[model, batch, name] = rate = batch / median
                print(
                    f"{model:<24}{batch:>5}  {name:<20}{rate:>10.1f}{compiling[name] - median:>11.1f}{peak:>9.2f}",
                    flush=True,
                )
    return rates


def ratios(rates: Rates, rows: list[str], models: list[str], batch: int) -> Table:
    """How many times as fast as its peer each row's contender is."""
    table = Table("model", *(f"{ROWS[row][0]} / {ROWS[row][1]}" for row in rows), title=f"Batch {batch}")
    columns = [
        {m: rates[m, batch, ours] / rates[m, batch, peer] for m in models if m in covered}
        for ours, peer, covered in map(ROWS.__getitem__, rows)
    ]
    for model in models:
        table.add_row(model, *(f"{column[model]:.2f}" if model in column else "" for column in columns))
    table.add_row("geometric mean", *(f"{statistics.geometric_mean(c.values()):.2f}" if c else "" for c in columns))
    return table


def time_min_max(device: str) -> None:
    """`min_max` of a large array that is already on the device, beside NumPy and beside reading it once."""
    import jax

    from jgraph.numerics import min_max

    x = np.random.default_rng(0).standard_normal((64, 112, 112, 64), np.float32)
    placed, axes = jax.device_put(x, jax.devices(device)[0]), (1, 2, 3)
    total = jax.jit(lambda x: x.sum(axes))
    work = {
        "jgraph": lambda: min_max(placed).block_until_ready(),
        "NumPy": lambda: (x.min(axes), x.max(axes)),
        "one read": lambda: total(placed).block_until_ready(),
    }
    for call in work.values():
        call()
    times = alternate(work)
    ours = times.pop("jgraph")
    peers = ", ".join(f"{seconds / ours:.2f}× {name}" for name, seconds in times.items())
    print(f"min_max of float32{list(x.shape)}: {ours * 1e3:.1f} ms, {x.nbytes / ours / 1e9:.0f} GB/s, {peers}")


if __name__ == "__main__":
    main()
