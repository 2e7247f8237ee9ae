"""Each function is traced at one batch size, exported, and compared with JAX at another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jgraph as jg
from tests.frontends.support import assert_close, assert_runs_like, normal, op_counts
from tests.support import run_ort

KERNEL, MATRIX, CUBE = normal(3, 3, 4, 6, seed=1), normal(4, 7, seed=2), normal(5, 4, 3, seed=3)


def indices(x, size):
    """Positions that depend on the data, with negative ones among them."""
    return jnp.floor(jnp.tanh(x) * size).astype(jnp.int32)


def conv(x, kernel=KERNEL, strides=(1, 1), padding="SAME", numbers=("NHWC", "HWIO", "NHWC"), **options):
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=numbers, **options)


def pool(x, window, strides, padding="VALID", how=(-np.inf, lax.max), **options):
    return lax.reduce_window(x, *how, window, strides, padding, **options)


UNARY = [
    "abs",
    "arcsinh",
    "arctan",
    "ceil",
    "cos",
    "cosh",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "negative",
    "round",
    "sign",
    "sin",
    "sinh",
    "square",
    "tanh",
]

# Functions of x, whose shape is [batch, 6, 5, 4].
FUNCTIONS = {
    "unary": lambda x: [getattr(jnp, name)(x) for name in UNARY],
    "partial unary": lambda x: [
        f(jnp.tanh(x) * 0.4 + 0.5)
        for f in (jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, lax.rsqrt, jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.tan)
    ],
    "powers": lambda x: (x**3, (x * x + 1) ** -2, 2.0**x, (x * x) ** 0.3, lax.erf(x), lax.erfc(x)),
    "rounding of ties": lambda x: (lax.round(jnp.round(x * 4) / 2), jnp.round(jnp.round(x * 4) / 2)),
    "integers": lambda x: (
        indices(x, 9) // 4,
        indices(x, 9) % 4,
        lax.div(indices(x, 9), 4),
        x % 0.7,
        indices(x, 9) & 5,
    ),
    "logic": lambda x: ((x > 0) & (x < 1) | ~(x >= -1) ^ (x <= 2), x != x[:, :1], jnp.where(x > 0, x < 1, x > -1)),
    "finite": lambda x: (jnp.isfinite(jnp.log(x)), jnp.nan_to_num(jnp.log(x)), jnp.isnan(jnp.sqrt(x))),
    "select": lambda x: (
        lax.select_n(jnp.abs(indices(x, 2)), x, 2 * x, 3 * x),
        lax.clamp(x[:, :1, :1, :1].max() * 0, x, 1.0),
    ),
    "reductions": lambda x: (
        x.sum(1),
        x.prod(-1),
        x.min((1, 3), keepdims=True),
        x.max(),
        x.std(2),
        (x > 1).any(1),
        (x > -1).all(3),
    ),
    "over the batch": lambda x: (x.mean(0), x.mean((0, 1), keepdims=True), x / x.shape[0], x.var(0)),
    "arg extremes": lambda x: (x.argmax(-1), x.argmin(1), (x > 0).argmax(2), lax.top_k(x, 2)),
    "cumulative": lambda x: (x.cumsum(1), lax.cumsum(x, 2, reverse=True), jax.nn.logsumexp(x, -1)),
    "reshapes": lambda x: (
        x.reshape(-1),
        x.reshape(x.shape[0], -1),
        x.reshape(2, -1, 4),
        x.reshape(2 * x.shape[0], 3, 20)[None],
        x[..., None, :],
    ),
    "square of the batch": lambda x: (x[:, 0, 0, :] @ x[:, 1, 1, :].T).reshape(x.shape[0] ** 2),
    "transposes": lambda x: (
        x.T,
        x.transpose(1, 0, 3, 2).transpose(1, 0, 3, 2),
        x[:, :1].swapaxes(1, 2),
        x.mT.swapaxes(0, 1),
    ),
    "broadcasts": lambda x: (
        jnp.broadcast_to(x[:, :1], x.shape),
        jnp.zeros_like(x),
        jnp.ones((x.shape[0], 2, 3)).T,
        jnp.tile(x, (2, 1, 2, 1)),
        x.repeat(2, 1),
    ),
    "joins": lambda x: (
        jnp.concatenate([x, jnp.ones_like(x)], 0),
        jnp.stack([x, -x], 2),
        jnp.split(x, [1, 3], -1),
        jnp.unstack(x, axis=3),
    ),
    "slices": lambda x: (
        x[:, 0],
        x[:, -1, 1:],
        x[:, 1:, ::2],
        x[:, ::2, 1::2],
        x[..., ::-1],
        x[-1],
        x[1:],
        x[::2],
        jnp.roll(x, 2, 1),
    ),
    "pads": lambda x: (
        jnp.pad(x, 1),
        jnp.pad(x, ((0, 0), (2, 1), (0, 0), (0, 0)), "reflect"),
        lax.pad(x, 2.0, [(0, 0, 0), (-1, 2, 1), (1, -2, 0), (0, 0, 2)]),
    ),
    "ranges": lambda x: (jnp.arange(x.shape[0]), jnp.eye(x.shape[0]), jnp.tril(x), jax.nn.one_hot(indices(x, 3), 3)),
    "embedding": lambda x: jnp.take(MATRIX, indices(x, 4), axis=0),
    "clamped indices": lambda x: (jnp.asarray(MATRIX)[indices(x, 9)], jnp.take(MATRIX, indices(x, 9), 1, mode="clip")),
    "filled indices": lambda x: (jnp.take(MATRIX, indices(x, 9), 0, fill_value=3.0), jnp.take(x, np.array([0, 9]), 1)),
    "index arrays": lambda x: (
        x[:, np.array([3, 0]), np.array([1, 2])],
        x[jnp.arange(x.shape[0]), indices(x[:, 0, 0, 0], 6)],
        x[:, np.array([[1], [2]]), :, np.array([0, 3, 1])],
    ),
    "along an axis": lambda x: (
        jnp.take_along_axis(x, indices(x[:, :2], 6), 1),
        jnp.take_along_axis(x, indices(x[..., :1], 4), -1),
    ),
    "dynamic slices": lambda x: (
        lax.dynamic_slice_in_dim(x, indices(x[0, 0, 0, 0], 9), 2, 1),
        jax.vmap(lambda y: lax.dynamic_slice(y, indices(y[0, 0, :3], 9), (2, 1, 3)))(x),
    ),
    "updates": lambda x: (
        x.at[:, 0].set(1.0),
        x.at[:, 1:3, 2].add(x[:, :2, 0]),
        x.at[..., np.array([0, 0, 2])].add(2.0),
        x.at[-1].mul(3.0),
        x.at[0].min(0.0),
        x.at[:, ::2].max(0.0),
    ),
    "dynamic updates": lambda x: (
        lax.dynamic_update_slice_in_dim(x, -x[:, :2], indices(x[0, 0, 0, 0], 9), 1),
        x.at[jnp.arange(x.shape[0]), indices(x[:, 0, 0, 0], 6)].set(0.0),
    ),
    "products": lambda x: (
        x @ MATRIX,
        MATRIX.T @ x.mT,
        x @ MATRIX[:, 0],
        x @ x.mT,
        jnp.tensordot(x, CUBE, 2),
        jnp.vdot(x, x),
    ),
    "einsums": lambda x: (
        jnp.einsum("bhwc,wcd->dbh", x, CUBE),
        jnp.einsum("bqhd,bkhd->bhqk", x, x),
        jnp.einsum("bhwc,wcd->bhwd", x, CUBE),
        jnp.einsum("bi,bj->bij", x[:, 0, 0], x[:, 1, 0]),
    ),
    "convolutions": lambda x: (
        conv(x, strides=(2, 2)),
        conv(x, padding="VALID", rhs_dilation=(2, 1)),
        conv(x, KERNEL[:, :, :2], feature_group_count=2),
        conv(x, padding=((-1, 2), (0, 1))),
    ),
    "convolution layouts": lambda x: (
        conv(x.transpose(0, 3, 1, 2), KERNEL.T, numbers=("NCHW", "OIHW", "NCHW")),
        conv(x.transpose(0, 3, 1, 2), numbers=("NCHW", "HWIO", "NHWC")),
        conv(x, numbers=("NWHC", "HWIO", "CNHW")),
    ),
    "convolution ranks": lambda x: (
        conv(x[:, 0], KERNEL[0], (2,), numbers=("NWC", "WIO", "NWC")),
        conv(x[:, None], KERNEL[None], (1, 1, 2), numbers=("NDHWC", "DHWIO", "NDHWC")),
        jax.vmap(lambda y: conv(y[None])[0])(x),
    ),
    "transposed convolutions": lambda x: [
        lax.conv_transpose(x, KERNEL, strides, padding) for strides in ((2, 2), (4, 1)) for padding in ("SAME", "VALID")
    ],
    "spread convolutions": lambda x: (
        conv(x, KERNEL[:, :, :2], padding=((1, 1),) * 2, lhs_dilation=(2, 2), feature_group_count=2),
        conv(x, strides=(3, 3), padding=((4, 0),) * 2, lhs_dilation=(2, 2)),
    ),
    "pools": lambda x: (
        pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
        pool(x, (1, 1, 2, 2), (1, 1, 2, 1), how=(0.0, lax.add)),
        pool(x, (1, 2, 2, 1), (1,) * 4, how=(np.inf, lax.min)),
    ),
    "odd pools": lambda x: (
        pool(x[:, 0, 0], (1, 2), (1, 2)),
        pool(x, (1, 2, 1, 1), (1,) * 4, ((0, 0), (1, 3), (0, 0), (0, 0)), (0.0, lax.add)),
        pool(x, (1, 2, 2, 1), (1,) * 4, window_dilation=(1, 2, 1, 1)),
    ),
    "resizes": lambda x: [jax.image.resize(x, (x.shape[0], 9, 10, 4), method) for method in ("nearest", "bilinear")],
    "calls": lambda x: jax.checkpoint(jax.jit(jax.nn.relu))(lax.stop_gradient(x)) + lax.optimization_barrier(x),
    "gradient": jax.grad(lambda x: jnp.tanh(conv(x) @ normal(6, 2)).sum()),
    "conditions": lambda x: (
        lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
        lax.switch(indices(x[0, 0, 0, 1], 3), [jnp.sin, jnp.cos, jnp.abs], x),
    ),
    "same tensor twice": lambda x: (x, x, jnp.float32(2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_jax(name):
    graph = jg.trace(FUNCTIONS[name], normal(2, 6, 5, 4), dynamic=True)
    x = normal(3, 6, 5, 4, seed=4)
    assert_close(run_ort(graph, x), jax.jit(FUNCTIONS[name])(x))


@pytest.mark.parametrize("name", ["slices", "index arrays", "updates", "dynamic slices", "broadcasts", "reshapes"])
def test_function_matches_jax_with_a_fixed_batch_of_one(name):
    x = normal(1, 6, 5, 4)
    assert_runs_like(jg.trace(FUNCTIONS[name], x, dynamic=False), x, jax.jit(FUNCTIONS[name])(x))


def cumulative(x, reverse=False):
    step = lambda total, row: (jnp.tanh(total * 0.5 + row @ MATRIX[:, :4]), total.sum(-1))  # noqa: E731
    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("steps", "dynamic", "scans"), [(5, None, 0), (900, None, 1), (5, {0: "batch", 1: "time"}, 1)])
def test_a_scan_is_unrolled_only_if_it_is_short(steps, dynamic, scans, reverse):
    function = functools.partial(cumulative, reverse=reverse)
    graph = jg.trace(function, normal(2, steps, 4), dynamic=dynamic)
    assert op_counts(graph)["Scan"] == scans
    x = normal(3, 7 if dynamic else steps, 4)
    assert_runs_like(graph, x, function(x))


def test_loops():
    def function(x):
        grown = lax.while_loop(lambda y: jnp.abs(y).sum() < 500, lambda y: (2 * y).reshape(-1).reshape(y.shape), x)
        return grown, lax.fori_loop(0, 3, lambda index, y: y * index + 1, x)

    assert_runs_like(jg.trace(function, normal(2, 4)), normal(3, 4), function(normal(3, 4)))


OPAQUE = {
    "sort": lambda x: jnp.argsort(x, -1) + jnp.sort(x, 0),
    "fft": lambda x: jnp.abs(jnp.fft.rfft(x) * 1j),
    "lgamma": lambda x: lax.lgamma(x.astype(jnp.bfloat16)).astype(jnp.float32),
    "cummax": lambda x: lax.cummax(x, 1),
    "scatter": lambda x: x.at[:, 1].apply(jnp.sin),
    "lu": lambda x: jnp.linalg.solve(x[:, :, None] * x[:, None] + jnp.eye(4), x[..., None]),
    "scan": lambda x: lax.scan(lambda y, _: (y / x.shape[0] + jnp.ones_like(y), None), x, length=5000)[0],
}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_primitive_with_no_op_runs_and_only_export_refuses_it(name, tmp_path):
    graph = jg.trace(OPAQUE[name], normal(2, 4), dynamic=True)
    assert_close(
        jg.compile(graph)(normal(3, 4)), jax.jit(OPAQUE[name])(normal(3, 4)), 1e-2 if name == "lgamma" else 2e-5
    )
    for suffix in ("onnx", "safetensors"):
        with pytest.raises(jg.Error, match=name):
            jg.save(graph, tmp_path / f"model.{suffix}")
    assert not list(tmp_path.iterdir())
