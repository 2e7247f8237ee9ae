"""A graph as people read it: its layers, without the bookkeeping between them."""

from dataclasses import dataclass, replace

from jgraph.ir import Graph, Node
from jgraph.ops import Dequantize, DynamicFakeQuant, DynamicQuantize, FakeQuant, Quantize

INPUT = "Input"
_LAYER_ENDINGS = ("Normalization", "Pool", "Suppression")


@dataclass(frozen=True)
class Box:
    """An input or a layer.

    Attributes:
        types: Its outputs' types. A quantized one has the dtype of its codes.
        weights: Its weights' types, likewise.
        sources: The places in the outline of the boxes that feed it.
        reads_codes: Whether all its activations arrive quantized.
        outputs: The name and type of each of the graph's outputs that it gives.
        is_small: Whether it is no layer in its own right: it has no weights or body, and neither pools nor normalizes.
    """

    name: str
    op: str
    types: tuple[str, ...]
    weights: tuple[str, ...] = ()
    sources: tuple[int, ...] = ()
    reads_codes: bool = False
    quantized_weights: bool = False
    outputs: tuple[tuple[str, str], ...] = ()
    is_small: bool = False


def outline(graph: Graph) -> list[Box]:
    """The inputs and layers in order. Quantize and Dequantize become types, and shape arithmetic is left out."""
    types = {name: dict.fromkeys([str(graph.descriptors[name]), _stored_type(graph, name)]) for name in graph.inputs}
    boxes = [Box(name, INPUT, tuple(types[name])) for name in graph.inputs]
    places = {name: place for place, name in enumerate(graph.inputs)}
    quantized: set[str] = set()
    for node in graph.nodes:
        activations = [name for name in node.inputs if name in places]
        if not activations or not node.op.reads_values:
            continue
        if _converts(node) and node.inputs[0] in places:
            places[node.output] = places[node.inputs[0]]
            quantized.add(node.output)
            continue
        weights = [node.inputs[index] for index, _ in graph.weight_inputs(node) if node.inputs[index] not in places]
        codes = [_codes(graph, name) for name in weights]
        places.update(dict.fromkeys(node.outputs, len(boxes)))
        boxes.append(
            Box(
                node.name,
                node.op.name,
                tuple(dict.fromkeys(_stored_type(graph, name) for name in node.outputs if name)),
                tuple(str(graph.descriptors[name]) for name in codes),
                tuple(dict.fromkeys(places[name] for name in activations)),
                reads_codes=quantized.issuperset(activations),
                quantized_weights=codes != weights,
                is_small=not (weights or node.op.subgraphs or node.op.name.endswith(_LAYER_ENDINGS)),
            )
        )
    for name in graph.outputs:
        if name in places:
            box = boxes[places[name]]
            boxes[places[name]] = replace(box, outputs=(*box.outputs, (name, str(graph.descriptors[name]))))
    return boxes


def _converts(node: Node | None) -> bool:
    return node is not None and isinstance(
        node.op, Quantize | Dequantize | FakeQuant | DynamicQuantize | DynamicFakeQuant
    )


def _stored_type(graph: Graph, tensor: str) -> str:
    descriptor, consumer = graph.descriptors[tensor], graph.sole_consumer(tensor)
    if consumer and isinstance(consumer.op, Quantize | DynamicQuantize):
        descriptor = replace(descriptor, dtype=graph.descriptors[consumer.output].dtype)
    return str(descriptor)


def _codes(graph: Graph, weight: str) -> str:
    source = graph.producer(weight)
    return source.inputs[0] if source and isinstance(source.op, Dequantize) else weight
