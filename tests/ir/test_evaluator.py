import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgraph import ops
from jgraph.errors import ShapeError
from jgraph.ir import Descriptor, GraphBuilder, evaluate
from jgraph.ir.evaluator import static_tensors
from jgraph.ir.inference import Spec, infer
from tests.ops.cases import ints

LARGEST = np.iinfo(np.int64).max


@pytest.fixture
def graph():
    """Drops the first value of each row, and doubles the rest."""
    builder = GraphBuilder()
    x = builder.input("x", Descriptor((2, 3), np.float32, ("rows", "columns")))
    far = builder.constant(ints(2**40, 2**40), "far")
    ends = builder.add(ops.Sub(), builder.add(ops.Add(), builder.add(ops.Shape(), x), far), far, name="ends")
    rest = builder.add(ops.Slice(), x, builder.constant(ints(0, 1), "starts"), ends, name="rest")
    return builder.build([builder.add(ops.Mul(), rest, np.float32(2), name="y")])


def test_shape_arithmetic_keeps_64_bits_under_jit(graph):
    y = jax.jit(lambda x: evaluate(graph, {"x": x})["y"])(np.float32([[1, 2, 3, 4]]))
    assert y.tolist() == [[4, 6, 8]]


def test_static_tensors_stop_at_shapes(graph):
    assert static_tensors(graph) == {"starts", "ends", "add", "far", "shape"}


def test_inference_at_another_size(graph):
    examples = infer(graph, {"x": Spec((5, 7), np.dtype(np.float32))})
    assert (examples["ends"].tolist(), examples["y"].shape) == ([5, 7], (5, 6))


def test_a_tap_sees_every_tensor_and_replaces_it(graph):
    seen = []

    def tap(name, value):
        seen.append(name)
        return value + 10 if name == "rest" else value

    assert evaluate(graph, {"x": jnp.ones((1, 2))}, tap)["y"].tolist() == [[22]]
    assert seen == ["x", "shape", "add", "ends", "rest", "y"]


def test_a_misfit_while_running_names_its_node(graph):
    with pytest.raises(ShapeError, match=r"node 'y' \(Mul\)"):
        evaluate(graph, {"x": jnp.ones((1, 2), np.int32)})
