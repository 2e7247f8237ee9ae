from xml.etree import ElementTree

import jax
import numpy as np
import pygraphviz
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.display import save_diagram, to_dot, to_svg
from jgraph.display.diagram import FILLS
from jgraph.display.folding import Repeat, find_repeats
from jgraph.display.outline import outline
from jgraph.layers import Add, Dense, Output, Relu


def residual(blocks, skip=lambda block: True):
    stream = jg.Stream((None, 4)) << Dense(8, name="stem")
    for block in range(blocks):
        before = jg.SubStream(stream)
        stream << Dense(16) << Relu() << Dense(8)
        stream << Relu() << Add(before if skip(block) else jg.SubStream(stream), name=f"add{block}")
    return (stream << Dense(2, name="head") << Output("y")).build()


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_a_thousand_nodes_in_equal_blocks_are_drawn_as_one_block():
    graph = residual(200)
    assert len(graph.nodes) > 1000
    assert find_repeats(outline(graph)) == [Repeat(start=2, length=5, count=200)]
    drawn = pygraphviz.AGraph(string=to_dot(graph))
    assert (len(drawn), len(drawn.edges())) == (9, 9)
    assert {"× 200", "ends at add199", "float32[batch,16]", "stem", "head"} <= set(texts(to_svg(graph)))


def test_unfolded_and_limited_diagrams():
    graph = residual(3)
    assert len(pygraphviz.AGraph(string=to_dot(graph, fold=False))) == len(graph.nodes) + 2
    assert "and 14 more" in texts(to_svg(graph, fold=False, limit=4))


def test_blocks_that_are_wired_differently_are_not_folded():
    assert find_repeats(outline(residual(2, skip=lambda block: block == 0))) == []


def test_quantized_layers_are_marked_with_their_types():
    builder = jg.GraphBuilder()
    x = builder.input("x", jg.Descriptor((1, 4), "float32"))
    unsigned, signed = (np.float32(1), np.uint8(0)), (np.float32(1), np.int8(0))
    x = builder.add(ops.Dequantize(), builder.add(ops.Quantize(), x, *unsigned), *unsigned)
    for name in ("full", "weights only"):
        x = builder.add(ops.MatMul(), x, builder.add(ops.Dequantize(), np.eye(4, dtype=np.int8), *signed), name=name)
    graph = builder.build([builder.add(ops.Relu(), x)])
    drawn = pygraphviz.AGraph(string=to_dot(graph))
    fills = [node.attr["fillcolor"] for node in drawn.nodes()]
    assert fills[1:4] == [FILLS["quantized"], FILLS["quantized weights"], FILLS["float"]]
    assert {"uint8[1,4]", "weight int8[4,4]"} <= set(texts(to_svg(graph)))


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", '"]; a -> b [x="', r"\N \G \l", "&amp; é 层 '", "a\\"])
def test_names_stay_text(name):
    svg = to_svg((jg.Stream((1, 4)) << Relu(name=name)).build())
    assert texts(svg).count(name) == 2
    assert "<script" not in svg


def test_saving(tmp_path):
    graph = residual(1)
    save_diagram(tmp_path / "graph.svg", graph)
    assert "stem" in texts((tmp_path / "graph.svg").read_text(encoding="utf-8"))
    with pytest.raises(jg.Error, match=r"\.svg or \.dot"):
        save_diagram(tmp_path / "graph.png", graph)


def test_attention_is_one_box_and_a_caches_layers_are_one_input_and_one_output():
    weight = np.eye(8, dtype=np.float32)

    def decoder(inputs):
        x, outputs = inputs["x"], {}
        for layer in range(4):
            query, key, value = (x @ (weight * (layer + part + 2)) for part in range(3))
            key = outputs[f"present.{layer}"] = key * inputs[f"past.{layer}"]
            x = jax.nn.softmax(query @ key.transpose(0, 2, 1) / 3) @ value @ (weight * (layer + 9))
        return outputs | {"y": x}

    example = np.ones((1, 5, 8), np.float32)
    graph = jg.trace(decoder, {"x": example, **{f"past.{layer}": example for layer in range(4)}})
    shown = texts(to_svg(graph))
    assert "Softmax" not in shown
    assert 1 <= sum(text.startswith("Attention") for text in shown) <= 2
    assert "past.* (4)" in shown
    assert "Softmax" in texts(to_svg(graph, fold=False))


def test_a_long_graph_has_the_proportions_of_a_screen():
    stream = jg.Stream((None, 4))
    for width in range(1, 61):
        stream << Dense(width, name=f"layer{width}")
    svg = ElementTree.fromstring(to_svg(stream.build()))
    _, _, width, height = map(float, svg.get("viewBox").split())
    assert 0.7 < width / height < 2.5
    places = {text.text: float(text.get("x")) for text in svg.iter("{http://www.w3.org/2000/svg}text")}
    assert places["layer1"] < places["layer20"] < places["layer40"] < places["layer60"]
