"""An index beyond the end is an error that names the input."""

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.ir import Descriptor
from jgraph.ir.subgraphs import SubgraphBuilder, close
from tests.backends.networks import normal, start

TABLE = normal(40, 8)


def embedding(offset=0):
    builder, ids = start(3, dtype="int64", name="ids")
    rows = builder.add(ops.Gather(), TABLE, builder.add(ops.Add(), ids, np.int64(offset)))
    return builder.build([builder.add(ops.MatMul(), rows, normal(8, 5))])


@pytest.mark.parametrize(("offset", "fine", "stray"), [(0, 39, 40), (0, -40, -41), (2, 37, 38), (0, 0, 2**32)])
def test_a_plain_call_refuses_the_first_index_past_the_end(offset, fine, stray):
    run = jg.compile(embedding(offset))
    np.testing.assert_allclose(run([[0, 1, fine]])[0, 2], TABLE[fine + offset] @ normal(8, 5), atol=1e-5)
    with pytest.raises(jg.Error, match=rf"input 'ids'.*index {stray + offset} .* 39"):
        run([[0, 1, stray]])


def test_quantize_and_evaluate_refuse_it_too():
    graph, ids = embedding(), np.arange(39).reshape(13, 3)
    quantized = jg.quantize(graph, ids, "w8a8-fast")
    for call in (jg.quantize, jg.calibrate):
        with pytest.raises(jg.Error, match="input 'ids'"):
            call(graph, ids + 2)
    with pytest.raises(jg.Error, match="input 'ids'"):
        jg.evaluate(quantized, ids + 2)


@pytest.mark.parametrize(
    ("op", "shape", "updates"),
    [
        (ops.Gather(1), (2,), None),
        (ops.GatherElements(1), (1, 2, 8), None),
        (ops.GatherND(1), (1, 1), None),
        (ops.ScatterElements(axis=1), (1, 2, 8), (1, 2, 8)),
        (ops.ReverseSequence(0, 1), (1,), None),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_end_of_a_computed_tensor_moves_with_its_length(op, shape, updates):
    builder = jg.GraphBuilder()
    x = builder.input("x", Descriptor((1, 4, 8), "float32", (None, "length", None)))
    at = builder.input("at", Descriptor(shape, "int64"))
    hidden = builder.add(ops.MatMul(), x, normal(8, 8))
    run = jg.compile(builder.build([builder.add(op, hidden, at, updates and normal(*updates))]))
    assert np.isfinite(run({"x": normal(1, 9, 8), "at": np.full(shape, 7)})).all()
    with pytest.raises(jg.Error, match=r"input 'at'.*index 7"):
        run({"x": normal(1, 6, 8), "at": np.full(shape, 7)})


def test_only_the_branch_that_is_taken_is_checked():
    builder, ids = start(dtype="int64", name="ids")
    flag, bodies = builder.input("flag", Descriptor((), "bool")), []
    for table in (TABLE, TABLE[:10]):
        body = SubgraphBuilder(builder)
        bodies.append((body, [body.add(ops.Gather(), table, body.capture(ids))]))
    branches, captured = close(bodies)
    run = jg.compile(builder.build([builder.add(ops.If(*branches), flag, *captured)]))
    np.testing.assert_array_equal(run({"ids": [20], "flag": True}), TABLE[[20]])
    with pytest.raises(jg.Error, match=r"input 'ids'.*index 20"):
        run({"ids": [20], "flag": False})


def test_every_step_of_a_scan_is_checked():
    builder, ids = start(dtype="int64", name="ids")
    body = SubgraphBuilder(builder)
    (graph,), captured = close([(body, [body.add(ops.Gather(), TABLE, body.parameter("id", Descriptor((), "int64")))])])
    run = jg.compile(builder.build([builder.add(ops.Scan(graph, 1, len(captured)), ids, *captured)]))
    np.testing.assert_array_equal(run([3, 39]), TABLE[[3, 39]])
    with pytest.raises(jg.Error, match=r"input 'ids'.*index 40"):
        run([3, 39, 40])


@pytest.mark.parametrize("recipe", ["w8", "w4", "w8a8-dynamic"])
@pytest.mark.parametrize("integer", [False, True])
def test_a_table_of_codes_is_checked(recipe, integer):
    builder, ids = start(3, dtype="int64", name="ids")
    quantized = jg.quantize(builder.build([builder.add(ops.Gather(), normal(40, 64), ids)]), recipe=recipe)
    assert quantized.quantized_weights
    with pytest.raises(jg.Error, match=r"input 'ids'.*index 40"):
        jg.compile(quantized, integer=integer)([[0, 1, 40]])


def test_inputs_that_do_not_fit_each_other_give_a_shape_error():
    builder, ids = start(dtype="int64", name="ids")
    offsets = builder.input("offsets", Descriptor((1,), "int64", ("batch",)))
    run = jg.compile(builder.build([builder.add(ops.Gather(), TABLE, builder.add(ops.Add(), ids, offsets))]))
    with pytest.raises(jg.Error, match=r"\(Add\) cannot take int64\[2\] from 'ids' and int64\[3\]"):
        run({"ids": [0, 1], "offsets": [0, 1, 2]})
