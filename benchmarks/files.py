"""The worst output's SQNR against its spread on the real ONNX files in the data folder, beside the peers'.

python -m benchmarks.files [NAME ...] [--quantizers ...]

Image models get photos, scaled to their input range. A file-type model gets files of many types from
Python's own installation. The others get seeded noise in their range.
"""

import argparse
import functools
import json
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.accuracy import sqnr
from benchmarks.common import folder, session
from benchmarks.quantizers import Inputs, run_quantizer

SAMPLES = {"calibration": 32, "validation": 16}
QUANTIZERS = ("ort minmax", "nncf", "jgraph")


@functools.cache
def files_by_suffix() -> list[list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted(Path(sysconfig.get_path("purelib")).glob("*/*/*.*")):
        if path.is_file() and 2048 < path.stat().st_size < 2**20:
            found.setdefault(path.suffix, []).append(path)
    return list(found.values())


def file_of_any_type(random: np.random.Generator) -> Path:
    paths = files_by_suffix()[random.integers(len(files_by_suffix()))]
    return paths[random.integers(len(paths))]


def batches(name: str, split: str, count: int | None = None) -> list[Inputs]:
    """So many inputs for a file, from the "calibration" or the "validation" photos or seed."""
    specs = json.loads((folder("JGRAPH_DATA") / "onnx" / "inputs.json").read_text())[f"{name}.onnx"]
    files = sorted((folder("JGRAPH_DATA") / "photos" / split).glob("*.JPEG"))[: count or SAMPLES[split]]
    random = np.random.default_rng(SAMPLES[split])

    def sample(file: Path, shape: list[int], dtype: str, low: float, high: float) -> np.ndarray:
        if len(shape) == 4 and shape[0] == 1 and shape[1] in (1, 3):
            image = Image.open(file).convert("RGB" if shape[1] == 3 else "L").resize((shape[3], shape[2]))
            values = np.atleast_3d(image).transpose(2, 0, 1)[None] / 255
        elif dtype == "int32":
            values = np.resize(np.frombuffer(file_of_any_type(random).read_bytes(), np.uint8), shape) / high
        else:
            values = random.random(shape)
        return np.asarray(low + values * (high - low)).astype(dtype)

    return [{key: sample(file, **spec) for key, spec in specs.items()} for file in files]


def outputs(model: Path, data: list[Inputs]) -> list[np.ndarray]:
    runner = session(model)
    return [np.stack(values).astype(np.float32) for values in zip(*(runner.run(None, batch) for batch in data))]


def worst_spread_sqnr(exact: list[np.ndarray], found: list[np.ndarray]) -> float:
    """The least SQNR of any output, once its mean over the samples is taken from both sides."""
    return min(sqnr(x - x.mean(0), y - x.mean(0)) for x, y in zip(exact, found))


def details(file: Path, data: list[Inputs]) -> str:
    """The share of the weights' bytes that are integers, and the worst output's SQNR against fake-quant."""
    import jgraph as jg
    from jgraph.ir.graph import stored_bytes

    graph = jg.load(file)
    integer = sum(stored_bytes(weight.codes) for weight in graph.weights.values())
    weights = {node.inputs[index] for node in graph.nodes for index, _ in graph.weight_inputs(node)}
    floats = sum(graph.constants[name].nbytes for name in weights & graph.constants.keys())
    results = map(jg.compile(graph), data)
    rows = [[y[name] for name in graph.outputs] if isinstance(y, dict) else [y] for y in results]
    simulated = [np.stack(values).astype(np.float32) for values in zip(*rows)]
    return f" | {integer / (integer + floats):.0%} | {min(map(sqnr, simulated, outputs(file, data))):.1f}"


def main() -> None:
    root = folder("JGRAPH_DATA") / "onnx"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=[f.stem for f in sorted(root.glob("*.onnx")) if "int8" not in f.stem]
    )
    parser.add_argument("--quantizers", nargs="+", default=QUANTIZERS)
    arguments = parser.parse_args()
    print("The worst output's dB against its spread, and the size; for jgraph, integer weights and dB to fake-quant.")
    print("| File |", " | ".join(arguments.quantizers), "|")
    for name in arguments.names:
        model, scored, cells = root / f"{name}.onnx", batches(name, "validation"), []
        exact = outputs(model, scored)
        for quantizer in arguments.quantizers:
            with tempfile.TemporaryDirectory() as scratch:
                file = Path(scratch) / "quantized.onnx"
                try:
                    run_quantizer(quantizer, model, functools.partial(batches, name, "calibration"), file)
                    worst = worst_spread_sqnr(exact, outputs(file, scored))
                    cells.append(f"{worst:.1f} ({file.stat().st_size / model.stat().st_size:.2f}×)")
                    cells[-1] += details(file, scored) if quantizer.startswith("jgraph") else ""
                except Exception:
                    if quantizer.startswith("jgraph"):
                        raise
                    cells.append("fails")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
