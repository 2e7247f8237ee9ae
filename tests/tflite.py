"""Small .tflite files made with the schema alone, and both engines to run them. None of it uses jgraph's writer."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from tflite_micro import runtime

import jgraph as jg


@dataclass(eq=False)
class Tensor:
    """A tensor of a file. With `values` it is a constant, and a size of None in its shape may vary."""

    shape: tuple = ()
    dtype: str = "float32"
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    values: object = None
    name: str = ""
    fields: dict = field(default_factory=dict)

    def like(self, *shape):
        return Tensor(shape or self.shape, self.dtype, self.scale, self.zero_point)

    def sample(self, rng):
        shape = [size or 1 for size in self.shape]
        if self.dtype == "bool":
            return rng.random(shape) < 0.5
        if self.dtype.startswith("float"):
            return rng.normal(size=shape).astype(self.dtype)
        limits = np.iinfo(self.dtype if self.scale is not None else np.int8)
        return rng.integers(limits.min, limits.max + 1, shape).astype(self.dtype)


def constant(values, dtype=None, **fields):
    values = np.asarray(values, dtype or (np.int32 if isinstance(values, int | list | tuple) else None))
    return Tensor(values.shape, values.dtype.name, values=values, **fields)


def table(kind, **fields):
    """One of the schema's tables. An enum's value may be given by name, as in padding="Padding.SAME"."""
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(made, name), name
        if isinstance(value, str) and hasattr(schema, value.partition(".")[0]) and "." in value:
            enum, member = value.split(".")
            value = getattr(getattr(schema, enum), member)
        setattr(made, name, value)
    return made


@dataclass
class Operator:
    """Inputs that are not tensors are constants. `options` is a table, or the bytes of a custom operator's."""

    code: str
    inputs: list
    outputs: object
    options: object = None

    def __post_init__(self):
        self.inputs = [each if each is None or isinstance(each, Tensor) else constant(each) for each in self.inputs]
        self.outputs = [self.outputs] if isinstance(self.outputs, Tensor) else list(self.outputs)


@dataclass
class Subgraph:
    """By default, its inputs are what no operator writes, and its outputs what none reads."""

    operators: list
    inputs: list = None
    outputs: list = None

    def __post_init__(self):
        read = dict.fromkeys(each for operator in self.operators for each in operator.inputs if each)
        written = [each for operator in self.operators for each in operator.outputs]
        if self.inputs is None:
            self.inputs = [t for t in read if t not in written and t.values is None and not t.fields.get("isVariable")]
        if self.outputs is None:
            self.outputs = [each for each in written if each not in read]


def model(*subgraphs):
    """The schema's `ModelT` of these subgraphs. An operator stands for a subgraph of its own."""
    made = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[], subgraphs=[])
    for subgraph in subgraphs:
        made.subgraphs.append(_subgraph(made, Subgraph([subgraph]) if isinstance(subgraph, Operator) else subgraph))
    return made


def pack(made):
    builder = flatbuffers.Builder()
    builder.Finish(made.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def load(folder, data, **options):
    """The graph of a file with these bytes, or of a `ModelT`."""
    (path := folder / "model.tflite").write_bytes(data if isinstance(data, bytes) else pack(data))
    return jg.load(path, **options)


def run_default(data, inputs):
    """The default interpreter's outputs, in order."""
    interpreter = Interpreter(model_content=data)
    for end, value in zip(interpreter.get_input_details(), inputs, strict=True):
        if tuple(end["shape"]) != value.shape:
            interpreter.resize_tensor_input(end["index"], value.shape)
    interpreter.allocate_tensors()
    for end, value in zip(interpreter.get_input_details(), inputs):
        interpreter.set_tensor(end["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(end["index"]) for end in interpreter.get_output_details()]


def run_micro(data, inputs):
    """tflite-micro's outputs, in order."""
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=2**23)
    for index, value in enumerate(inputs):
        interpreter.set_input(value, index)
    interpreter.invoke()
    return [interpreter.get_output(i) for i in range(schema.Model.GetRootAs(data).Subgraphs(0).OutputsLength())]


ENGINES = {"litert": run_default, "litert-micro": run_micro}


def run_graph(graph, inputs, **options):
    """jgraph's outputs, in order."""
    outputs = jg.compile(graph, **options)(dict(zip(graph.inputs, inputs, strict=True)))
    return [np.asarray(outputs[name] if isinstance(outputs, dict) else outputs) for name in graph.outputs]


def _subgraph(made, subgraph):
    tensors = [*subgraph.inputs, *(t for each in subgraph.operators for t in (*each.inputs, *each.outputs) if t)]
    positions = {tensor: position for position, tensor in enumerate(dict.fromkeys(tensors))}

    def places(tensors):
        return [positions.get(tensor, -1) for tensor in tensors]

    return table(
        "SubGraph",
        tensors=[_tensor(made, tensor, f"t{position}") for tensor, position in positions.items()],
        inputs=places(subgraph.inputs),
        outputs=places(subgraph.outputs),
        operators=[_operator(made, each, places(each.inputs), places(each.outputs)) for each in subgraph.operators],
    )


def _tensor(made, tensor, name):
    result = table("Tensor", name=tensor.name or name, type=f"TensorType.{tensor.dtype.upper()}", **tensor.fields)
    result.shape = [1 if size is None else size for size in tensor.shape]
    if None in tensor.shape:
        result.shapeSignature = [-1 if size is None else size for size in tensor.shape]
    if tensor.scale is not None:
        scale = np.ravel(tensor.scale).astype(np.float32)
        zero_point = np.broadcast_to(tensor.zero_point, scale.shape).astype(np.int64)
        result.quantization = table(
            "QuantizationParameters", scale=scale, zeroPoint=zero_point, quantizedDimension=tensor.axis
        )
    if tensor.values is not None:
        result.buffer = len(made.buffers)
        made.buffers.append(table("Buffer", data=np.frombuffer(tensor.values.tobytes(), np.uint8)))
    return result


def _operator(made, operator, inputs, outputs):
    code = getattr(schema.BuiltinOperator, operator.code, schema.BuiltinOperator.CUSTOM)
    custom = operator.code if code == schema.BuiltinOperator.CUSTOM else None
    result = table("Operator", opcodeIndex=len(made.operatorCodes), inputs=inputs, outputs=outputs)
    made.operatorCodes.append(
        table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), customCode=custom)
    )
    made.operatorCodes[-1].version = 2 if operator.code == "BROADCAST_TO" else 1  # It has no version 1.
    kind = type(operator.options).__name__.removesuffix("T")
    if custom:
        result.customOptions = list(operator.options or b"")
    elif hasattr(schema.BuiltinOptions, kind):
        result.builtinOptionsType, result.builtinOptions = getattr(schema.BuiltinOptions, kind), operator.options
    elif operator.options:
        result.builtinOptions2Type, result.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), operator.options
    return result
