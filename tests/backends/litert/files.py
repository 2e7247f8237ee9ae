"""Looks into .tflite files, and runs them in the real runtimes."""

import subprocess
import sys

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from tflite_micro import runtime as micro

from jgraph.formats.tflite.schema import enum_name


def unpack(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes())


def operator_codes(path):
    model = unpack(path)
    numbers = [model.operatorCodes[operator.opcodeIndex].builtinCode for operator in model.subgraphs[0].operators]
    return [enum_name("BuiltinOperator", number) for number in numbers]


def tensor_types(path):
    return {enum_name("TensorType", tensor.type) for tensor in unpack(path).subgraphs[0].tensors}


def xnnpack_takes_all(path):
    """Whether one XNNPACK partition leads from the file's inputs to its outputs."""
    interpreter = Interpreter(model_path=str(path))
    interpreter.allocate_tensors()
    partitions = [each for each in interpreter._get_ops_details() if each["op_name"] == "DELEGATE"]
    subgraph = unpack(path).subgraphs[0]
    ends = {*subgraph.inputs, *subgraph.outputs}
    return len(partitions) == 1 and ends <= {*partitions[0]["inputs"], *partitions[0]["outputs"]}


def run_default(path, feeds, decode=True):
    """The outputs by name, through the file's signature. Integer ends take real values, and by default give them."""
    runner = Interpreter(model_path=str(path)).get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()
    results = runner(**{name: _encode(value, inputs[name]) for name, value in feeds.items()})
    return {name: _decode(value, outputs[name]) if decode else value for name, value in results.items()}


def run_micro(path, *inputs):
    """The first output in tflite-micro, for each sample in turn."""
    interpreter = micro.Interpreter.from_file(str(path), arena_size=2**22)
    results = []
    for sample in zip(*inputs):
        for index, value in enumerate(sample):
            interpreter.set_input(_encode(value[None], interpreter.get_input_details(index)), index)
        interpreter.invoke()
        results.append(_decode(interpreter.get_output(0), interpreter.get_output_details(0)))
    return np.concatenate(results)


def cpu_operators_in_vela(path):
    """How many operators Vela leaves to the CPU. It exits with 0 even if that is all of them."""
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", str(path.parent / "vela")]
    done = subprocess.run([sys.executable, "-m", "ethosu.vela", path, *options], capture_output=True, text=True)
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("CPU operators"))
    return int(line.split()[3])


def _encode(value, details):
    parameters = details["quantization_parameters"]
    if value.dtype == details["dtype"]:
        return value
    limits = np.iinfo(details["dtype"])
    codes = np.rint(value / parameters["scales"][0]) + parameters["zero_points"][0]
    return codes.clip(limits.min, limits.max).astype(details["dtype"])


def _decode(value, details):
    parameters = details["quantization_parameters"]
    if value.dtype.kind == "f" or not len(parameters["scales"]):
        return value
    return (value.astype(np.float32) - parameters["zero_points"][0]) * parameters["scales"][0]
