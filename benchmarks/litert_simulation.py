"""How much faster `jg.evaluate` simulates tflite-micro than its interpreter runs, and whether every output is equal.

python -m benchmarks.litert_simulation [MODEL ...] [--samples COUNT]

It runs MLPerf Tiny's int8 files in JGRAPH_DATA/tflite on random codes, once with their free batch and once saved for
litert-micro, which fixes the batch at 1.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tflite_micro import runtime

import jgraph as jg
from benchmarks.common import alternate, folder, seconds

MODELS = ("tiny_ic_int8", "tiny_kws_int8", "tiny_ad_int8", "micro_speech_int8")
# The interpreter's rate is taken on this many of the samples, and its outputs are compared on the same.
INTERPRETED = 64


def compare(name: str, path: Path, samples: int) -> None:
    graph = jg.load(path, target="litert-micro")
    first, last = graph.descriptor(graph.inputs[0]), graph.descriptor(graph.outputs[0])
    codes = np.random.default_rng(0).integers(-128, 128, (samples, *first.shape[1:]), np.int8)
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**20)

    def interpret() -> np.ndarray:
        outputs = []
        for sample in codes[:INTERPRETED, None]:
            interpreter.set_input(sample, 0)
            interpreter.invoke()
            outputs.append(interpreter.get_output(0))
        return np.concatenate(outputs)

    simulated: list[np.ndarray] = []

    def keep(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        simulated.append(outputs)
        return np.zeros(len(outputs))

    def simulate() -> None:
        simulated.clear()
        jg.evaluate(graph, codes, labels=np.zeros(samples, int), metric=keep)

    with_compilation = seconds(simulate)
    assert last.quantization is not None
    expected = jg.numerics.dequantize(interpret(), last.quantization.scale, last.quantization.zero_point)
    equal = np.mean(np.concatenate(simulated)[:INTERPRETED] == expected)
    times = alternate({"micro": interpret, "jgraph": simulate})
    theirs, own = INTERPRETED / times["micro"], samples / times["jgraph"]
    print(
        f"| {name} | {first.dims[0]} | {theirs:,.0f} | {own:,.0f} | {own / theirs:.0f} "
        f"| {samples / with_compilation / theirs:.1f} | {equal:.0%} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--samples", type=int, default=10_000)
    arguments = parser.parse_args()
    print("| Model | Batch | tflite-micro, samples/s | jgraph, samples/s | Ratio | Ratio with compiling | Equal |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            published, fixed = folder("JGRAPH_DATA") / "tflite" / f"{name}.tflite", Path(scratch) / "fixed.tflite"
            compare(name, published, arguments.samples)
            graph = jg.load(published)
            if any(graph.descriptor(graph.inputs[0]).dynamic):
                jg.save(graph, fixed, target="litert-micro")
                compare(name, fixed, arguments.samples)


if __name__ == "__main__":
    main()
