import numpy as np
import pytest

from jgraph import ops
from jgraph.passes.fold_affine import fold_affine
from tests.quantization.models import chain, normal, run, start
from tests.support import run_ort

NORM = (ops.BatchNormalization(), normal(4), normal(4, seed=1), normal(4, seed=2), np.abs(normal(4, seed=3)))
PER_CHANNEL = normal(4, 1, 1, seed=4)


@pytest.mark.parametrize(
    ("dims", "layer", "after"),
    [
        ((2, 4, 4), (ops.Conv(group=2), normal(4, 1, 1, 1)), NORM),
        ((2, 4, 4), (ops.ConvTranspose(), normal(2, 4, 1, 1), normal(4)), NORM),
        ((4, 4, 4), (ops.ConvTranspose(group=2), normal(4, 2, 1, 3)), NORM),
        ((6, 4, 4), (ops.ConvTranspose(group=2), normal(6, 2, 1, 3)), NORM),
        ((3,), (ops.MatMul(), normal(3, 4)), NORM),
        ((3,), (ops.Gemm(transB=True), normal(4, 3), normal(4)), (ops.Mul(), np.float32(3))),
        *(
            ((2, 4, 4), (ops.Conv(), normal(4, 2, 1, 1), normal(4)), (op, PER_CHANNEL))
            for op in (ops.Add(), ops.Sub(), ops.Mul(), ops.Div())
        ),
    ],
)
def test_folding_keeps_the_function_and_the_names(dims, layer, after):
    graph, x = chain((None, *dims), layer, after), normal(2, *dims)
    folded = fold_affine(graph)
    assert [(node.name, node.output) for node in folded.nodes] == [("n0", "y")]
    np.testing.assert_allclose(run(folded, x), run_ort(graph, x, optimize=False), rtol=1e-4, atol=1e-5)


def test_a_constant_along_another_axis_stays():
    graph = chain((None, 2, 4, 4), (ops.Conv(), normal(4, 2, 1, 1)), (ops.Mul(), normal(4)))
    assert len(fold_affine(graph).nodes) == 2


def test_a_layer_with_another_reader_stays():
    builder = start(None, 2, 4, 4)
    conv = builder.add(ops.Conv(), "x", normal(4, 2, 1, 1))
    graph = builder.build([conv, builder.add(ops.Mul(), conv, PER_CHANNEL)])
    assert [node.op.name for node in fold_affine(graph).nodes] == ["Conv", "Mul"]
