import numpy as np
import pytest

import jgraph as jg
from jgraph.errors import ShapeError, UnsupportedError
from jgraph.formats.onnx import from_model
from tests.formats.models import op_names, parse
from tests.ops.cases import ints, real
from tests.ops.running import assert_close, assert_runs_as
from tests.support import run_ort


def restored(model, tmp_path, **options):
    jg.save(from_model(model, **options), tmp_path / "model.safetensors")
    return jg.load(tmp_path / "model.safetensors")


def by_width(condition):
    """A model with one branch for inputs of width 16 and one for width 6."""
    text = f"""(float[n, width] x, int64 rate) => (float[n, 3] y) {{
        {condition}  wide = Equal(size, sixteen)
        [choose] y = If(wide) <
            then_branch = a () => (float[] out) {{ w = Transpose(big)  out = MatMul(x, w) }},
            else_branch = b () => (float[] out) {{ h = MatMul(x, small)  out = Softmax(h) }}>
    }}"""
    return parse(text, 11, big=real(3, 16), small=real(6, 3), one=np.int64(1), sixteen=np.int64(16))


@pytest.mark.parametrize("condition", ["s = Shape(x)  size = Gather(s, one)", "size = Identity(rate)"])
def test_a_branch_that_does_not_fit_the_example_survives(condition, tmp_path):
    model = by_width(condition)
    graph = restored(model, tmp_path)
    for width in (16, 6):
        inputs = {"x": real(2, width), "rate": np.array(width)}
        assert_runs_as(graph, model, inputs)
        assert_close([np.asarray(jg.compile(graph)(inputs))], [run_ort(model, inputs)])


def test_choosing_the_branch_that_does_not_fit_never_gives_the_others_result():
    run = jg.compile(from_model(by_width("size = Identity(rate)")))
    assert np.isnan(run({"x": real(2, 16), "rate": np.array(6)})).all()
    with pytest.raises(ShapeError, match="MatMul"):
        run({"x": real(2, 7), "rate": np.array(6)})


def test_weights_are_folded_and_hoisted_out_of_branches():
    graph = from_model(by_width("size = Identity(rate)"))
    node = graph.node("choose")
    weights = [(graph.constants[node.inputs[i]].shape, axis) for i, axis in graph.weight_inputs(node) if i > 1]
    assert weights == [((16, 3), 1), ((6, 3), 1)]
    assert not any(branch.constants for branch in node.op.subgraphs)


def test_nested_branches_share_equal_weights():
    inner = """If(q) <then_branch = c () => (float[] o) { t = Transpose(w)  o = MatMul(x, t) },
                      else_branch = d () => (float[] o) { t = Transpose(w)  m = MatMul(x, t)  o = Neg(m) }>"""
    text = f"""(float[2, 4] x, bool p, bool q) => (float[2, 4] y) {{ y = If(p) <
        then_branch = a () => (float[] r) {{ r = {inner} }},
        else_branch = b () => (float[] r) {{ r = Identity(x) }}> }}"""
    model = parse(text, w=real(4, 4))
    graph = from_model(model)
    assert [value.shape for value in graph.constants.values()] == [(4, 4)]
    for p, q in ((True, True), (True, False), (False, True)):
        assert_runs_as(graph, model, {"x": real(2, 4), "p": np.array(p), "q": np.array(q)})


def test_a_constant_condition_leaves_only_its_branch():
    text = """(float[2] x) => (float[2] y) { y = If(no) <
        then_branch = a () => (float[] r) { r = Exp(x) }, else_branch = b () => (float[] r) { r = Neg(x) }> }"""
    assert op_names(from_model(parse(text, no=np.False_))) == ["Neg"]


def test_a_branch_may_give_a_shape():
    text = """(float[n, 4] x) => (float[] y) { size = Size(x)  small = Less(size, eight)
        target = If(small) <then_branch = a () => (int64[] r) { s = Shape(x)  r = Gather(s, swap) },
                            else_branch = b () => (int64[] r) { r = Identity(pairs) }>
        y = Reshape(x, target) }"""
    model = parse(text, eight=np.int64(8), swap=ints(1, 0), pairs=ints(-1, 2))
    graph = from_model(model)
    for x in (real(1, 4), real(3, 4)):
        assert_close([np.asarray(jg.compile(graph)(x))], [run_ort(model, x)])


def test_a_loop_over_a_dynamic_length_stacks_its_steps(tmp_path):
    text = """(float[t, 4] x) => (float[4] last, float[t, 4] all) { s = Shape(x)  count = Gather(s, zero)
        last, all = Loop(count, yes, start) <
        body = b (int64 i, bool go, float[4] h) => (bool on, float[] a, float[] b) {
            on = Identity(go)  row = Gather(x, i)  m = MatMul(h, w)  a = Add(m, row)  b = Neg(a) }> }"""
    model = parse(text, zero=np.int64(0), yes=np.True_, start=real(4), w=real(4, 4) / 4)
    graph = restored(model, tmp_path)
    for length in (1, 5):
        assert_runs_as(graph, model, {"x": real(length, 4)})
    x = real(3, 4)
    assert_close([np.asarray(jg.compile(graph)(x)["all"])], [run_ort(model, x)["all"]])


def doubling(outputs, stacked):
    text = f"""(float[2] x) => ({outputs}) {{
        y{", all" * stacked} = Loop("", yes, x) <body = b (int64 i, bool go, float[2] h)
            => (bool on, float[] a{", float[] b" * stacked}) {{
            a = Add(h, h)  b = Neg(a)  top = ReduceMax<keepdims = 0>(a)  on = Less(top, limit) }}> }}"""
    return parse(text, yes=np.True_, limit=np.float32(100))


def test_a_loop_that_the_data_ends():
    model = doubling("float[2] y", stacked=False)
    assert_runs_as(from_model(model), model, {"x": np.float32([1, 3])})
    stacking = doubling("float[2] y, float[n, 2] all", stacked=True)
    graph, x = from_model(stacking), np.float32([1, 3])
    assert graph.nodes[0].op.name == "ai.onnx.Loop"
    np.testing.assert_array_equal(run_ort(graph, x)["all"], run_ort(stacking, x)["all"])


def test_an_endless_loop_of_constants_is_refused():
    text = """(float[2] x) => (float[2] y) { y = Add(x, c)  c = Loop("", yes, start) <
        body = b (int64 i, bool go, float[2] h) => (bool on, float[] a) { on = Identity(go)  a = Neg(h) }> }"""
    with pytest.raises(UnsupportedError, match="within 2,048 steps"):
        from_model(parse(text, yes=np.True_, start=real(2)))
