"""What each of the quantizer's heuristics is worth: the change in SQNR when only that one is taken out.

python -m benchmarks.ablation [MODEL ...] [--calibration N] [--scored N] [--only WORD ...]

A model is a classifier of JGRAPH_MODELS or a file in JGRAPH_DATA's onnx folder. The repair is off, since it would make
up for what is taken out. A figure is the worst output's SQNR against its spread in ONNX Runtime, on other samples.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import jgraph as jg
from benchmarks import files
from benchmarks.common import CNNS, folder, model_path, photos
from benchmarks.quantizers import Inputs, in_batches
from jgraph.quantization import Measurements
from jgraph.quantization.calibration.choosing import ChooseRanges
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.equalization.equalizer import Equalize
from jgraph.quantization.plan import Plan
from jgraph.quantization.preparation import prepare
from jgraph.quantization.steps import STEPS, Step, run_steps

MODELS = ("mobilenetv2_100", "mobilenetv3_large_100", "fastestdet", "yunet_n_320", "mnist_cntk", "nnsplit_bilstm")


@dataclass(frozen=True)
class Variant:
    """The default with other steps by name, other settings, or other constants by their path in the quantizer."""

    steps: Mapping[str, Step] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)


def skip(plan: Plan, measurements: Measurements) -> Plan:
    return plan


def without_corrections(plan: Plan, measurements: Measurements) -> Plan:
    return replace(plan, corrections={})


def without_input_corrections(plan: Plan, measurements: Measurements) -> Plan:
    corrections = {name: found._replace(for_input=0 * found.for_input) for name, found in plan.corrections.items()}
    return replace(plan, corrections=corrections)


VARIANTS = {
    "Equalization": Variant({"Equalizing": skip}),
    "Smoothing by a Mul": Variant({"Equalizing": Equalize(smooth=False)}),
    "A floor under narrow channels": Variant(constants={"equalization.factors.FLOORS": (0,)}),
    "Tail extension": Variant({"Choosing ranges": ChooseRanges(extend_tails=False)}),
    "Whole ranges for results": Variant({"Choosing ranges": ChooseRanges(keep_results_whole=False)}),
    "Extra weight on clipping": Variant(constants={"calibration.observers.CLIPPING_WEIGHT": 1.0}),
    "Unlike joins in float": Variant({"Separating unlike ranges": skip}),
    "Compensated rounding": Variant(settings={"rounding": "nearest"}),
    "Bias correction": Variant({"Refining weights": without_corrections}),
    "Bias correction for the input": Variant({"Refining weights": without_input_corrections}),
    "16 bits for small layers": Variant(settings={"spare": 0.0}),
    "The MSE observer": Variant(settings={"observer": "minmax"}),
}


def load(name: str, calibration: int, scored: int) -> tuple[Path, list[Inputs], list[Inputs]]:
    """A model's file, the batches to calibrate on, and those to score on."""
    if name in CNNS:
        splits = ("calibration", calibration), ("validation", scored)
        first, second = (list(in_batches({"x": photos(*split)[0]}, 1)) for split in splits)
        return model_path(name), first, second
    path = folder("JGRAPH_DATA") / "onnx" / f"{name}.onnx"
    return path, files.batches(name, "calibration", calibration), files.batches(name, "validation", scored)


def ablate(path: Path, calibration: list[Inputs], scored: list[Inputs], variants: Iterable[Variant]) -> list[float]:
    """The default's SQNR, and then each variant's."""
    graph, exact = jg.load(path), files.outputs(path, scored)
    measurements = Measurements(graph, calibration)
    results = []
    for variant in (Variant(), *variants):
        with contextlib.ExitStack() as stack:
            for name, value in variant.constants.items():
                stack.enter_context(mock.patch(f"jgraph.quantization.{name}", value))
            plan = prepare(graph, jg.Recipe(repair=False, **variant.settings), None)
            file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "quantized.onnx"
            jg.save(to_graph(run_steps(plan, measurements, {**STEPS, **variant.steps})), file)
            results.append(files.worst_spread_sqnr(exact, files.outputs(file, scored)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--calibration", type=int, default=32)
    parser.add_argument("--scored", type=int, default=48)
    parser.add_argument("--only", nargs="+", default=[""], help="take out only the heuristics with these words")
    arguments = parser.parse_args()
    variants = {name: each for name, each in VARIANTS.items() if any(word in name for word in arguments.only)}
    print("| Model | Default, dB |", " | ".join(variants), "|")
    for name in arguments.models:
        default, *others = ablate(*load(name, arguments.calibration, arguments.scored), variants.values())
        print(f"| {name} | {default:.1f} |", " | ".join(f"{x - default:+.1f}" for x in others), "|", flush=True)


if __name__ == "__main__":
    main()
