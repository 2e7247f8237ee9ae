"""The commands. Their docstrings are their help."""

import shlex
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

import jgraph as jg
from jgraph.cli.options import Data, DataOptions, Device, Model, ModelOptions, RecipeName, ReportPath, with_groups
from jgraph.errors import FileError
from jgraph.progress import bar
from jgraph.tables import Bytes, Table, printable

if TYPE_CHECKING:
    from jgraph.data import Batch, Batches
    from jgraph.ir import Graph

SUMMARY_SAMPLES = 128
CHECK_SAMPLES = 16
SUMMARY_ROWS = 10


@with_groups
def quantize(
    *,
    model: Model,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Calibration samples: a .npy or .npz file, or a folder of images.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .onnx or .safetensors file to write.")],
    recipe: RecipeName = "w8a8",
    validation: Annotated[
        Path | None, Option(metavar="PATH", help="Other samples, with any labels, for the closing summary.")
    ] = None,
    report: ReportPath = None,
    check: Annotated[bool, Option(help="Run the written ONNX file in ONNX Runtime, if that is installed.")] = True,
    device: Device = None,
    loading: ModelOptions,
    reading: DataOptions,
) -> None:
    """Quantize a model, write it, and say what it lost."""
    from jgraph.formats import check_destination

    check_destination(output, model)
    _check_report(report)
    chosen = jg.Recipe.of(recipe)
    graph = loading.load(model)
    if data and data.is_dir():
        graph = replace(graph, metadata={**graph.metadata, **reading.preprocessing(graph).to_metadata()})
    calibration = reading.open(data, graph) if data else None
    held_out = reading.open(validation, graph, labels=True) if validation else None
    quantized = jg.quantize(graph, calibration, recipe=chosen, device=device)
    with bar(f"Writing {output}"):
        jg.save(quantized, output)
    _print_summary(quantized)
    evaluation = checked = None
    if samples := held_out or calibration:
        scored = held_out or _first(samples, SUMMARY_SAMPLES)
        evaluation = jg.evaluate(quantized, scored, reference=graph, device=device)
        if not held_out:
            remark = "These are calibration samples, which flatter the model. --validation takes others."
            evaluation = replace(evaluation, remarks=(*evaluation.remarks, remark))
        if check and output.suffix.lower() == ".onnx" and find_spec("onnxruntime"):
            checked = _check_export(quantized, output, _first(samples, CHECK_SAMPLES), graph)
        print(f"\n{evaluation.to_text(SUMMARY_ROWS)}")
    print(f"\nWrote {printable(output)}: {_sizes(quantized, output, graph, Path(model))}.")
    _write_report(report, output, evaluation, checked, quantized.report, quantized)


@with_groups
def inspect(
    *,
    model: Model,
    nodes: Annotated[bool, Option("--nodes", help="List every node, and every quantized layer and tensor.")] = False,
    diagram: Annotated[Path | None, Option(metavar="FILE", help="Draw the graph in an .svg or .dot file.")] = None,
    report: ReportPath = None,
    loading: ModelOptions,
) -> None:
    """Show a model's inputs, outputs, ops and quantization."""
    _check_report(report)
    graph = loading.load(model)
    if diagram:
        jg.display.save_diagram(diagram, graph)
    if nodes:
        print(*(each.to_text() for each in (graph, graph.report) if each), sep="\n\n")
    else:
        counts = Table("Ops", ("op", "nodes"), Counter(node.op.name for node in graph.nodes).most_common())
        print(*map(printable, graph.notes()), "", counts.to_text(), sep="\n")
        if graph.report:
            print()
            _print_summary(graph)
    _write_report(report, model, graph, graph.report)


@with_groups
def evaluate(
    *,
    model: Model,
    data: Data,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The float model to compare with.")] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Classes in a .npy file or, for images, a CSV file.")
    ] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="The model's class names in order, one a line.")
    ] = None,
    integer: Annotated[
        bool | None, Option("--integer/--fake-quant", help="The arithmetic; integer where the target has kernels.")
    ] = None,
    report: ReportPath = None,
    device: Device = None,
    loading: ModelOptions,
    reading: DataOptions,
) -> None:
    """Measure accuracy, and the error against float."""
    _check_report(report)
    graphs = [loading.load(each) for each in (model, reference) if each]
    samples = reading.open(data, *graphs, labels=labels or True, classes=classes)
    result = jg.evaluate(graphs[0], samples, reference=graphs[1] if reference else None, integer=integer, device=device)
    print(result.to_text())
    if not (result.scores or result.remarks or reference):
        print("\nThe data has no labels. Add --labels for accuracy, or --reference for the error against float.")
    _write_report(report, model, result)


@with_groups
def sensitivity(
    *,
    model: Model,
    data: Data,
    recipe: RecipeName = "w8a8-fast",
    exact: Annotated[bool, Option("--exact", help="Quantize one tensor at a time, which is much slower.")] = False,
    top: Annotated[int, Option(metavar="N", min=1, help="How many rows to print.")] = 20,
    report: ReportPath = None,
    device: Device = None,
    loading: ModelOptions,
    reading: DataOptions,
) -> None:
    """Rank tensors by the error that quantizing them causes."""
    _check_report(report)
    chosen = jg.Recipe.of(recipe)
    graph = loading.load(model)
    result = jg.sensitivity(graph, reading.open(data, graph), recipe=chosen, exact=exact, device=device)
    print(result.to_text(top))
    _write_report(report, model, result)


def demo(
    context: Context,
    folder: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where to write.")] = Path("jgraph-demo"),
) -> None:
    """Train, quantize and export a small CNN. No download."""
    from jgraph.cli.digits import write_example

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {str(folder)!r}: {error.strerror}.") from error
    model, train, test = write_example(folder)
    output, report = folder / "digits.int8.onnx", folder / "report.html"
    print(f"Trained a Flax CNN on scikit-learn's digits, and saved it as {printable(model)}. Now running\n")
    arguments = list(
        map(str, ["quantize", model, "--data", train, "--validation", test, "-o", output, "--report", report])
    )
    print(f"  jgraph {printable(shlex.join(arguments))}\n")
    context.find_root().command.main(arguments, standalone_mode=False)


def _first(data: "Batches", samples: int) -> list["Batch"]:
    return list(takewhile(lambda batch: batch.start < samples, data))


def _check_export(quantized: "Graph", output: Path, samples: list["Batch"], graph: "Graph") -> Any:
    from jgraph.analysis import check_export

    try:
        checked = check_export(quantized, output, samples, reference=graph)
    except jg.Error as error:
        raise FileError(f"'{output}' is written, but its check failed (--no-check skips that): {error}") from error
    distances, in_float, _ = checked.tables()
    print("", *map(printable, checked.notes()), sep="\n")
    known = quantized.report.float_layers if quantized.report else {}
    unexpected = replace(in_float, title="Also in float", rows=[row for row in in_float.rows if row[0] not in known])
    for table, matters in ((distances, not checked.exact), (unexpected, unexpected.rows)):
        if matters:
            print(f"\n{table.to_text(SUMMARY_ROWS)}")
    return checked


def _print_summary(graph: "Graph") -> None:
    if report := graph.report:
        print(*map(printable, report.notes()), sep="\n")
        if report.float_layers:
            table = Table("Left wholly or partly in float", ("layer", "why"), list(report.float_layers.items()))
            print(f"\n{table.to_text(SUMMARY_ROWS)}")


def _sizes(quantized: "Graph", output: Path, graph: "Graph", model: Path) -> str:
    """Large models keep their weights beside the file, so a file counts as no less than its constants."""
    after = max(output.stat().st_size, quantized.nbytes)
    before = max(model.stat().st_size if model.is_file() else 1, graph.nbytes)
    return f"{Bytes(after)}, {after / before:.2f}× the {Bytes(before)} of the original"


def _check_report(report: Path | None) -> None:
    if report:
        jg.display.html.check_page_path(report)


def _write_report(report: Path | None, subject: str | Path, *values: Any) -> None:
    if report:
        jg.display.save_html(report, *filter(None, values), title=Path(subject).name)
        print(f"Wrote {printable(report)}.")
