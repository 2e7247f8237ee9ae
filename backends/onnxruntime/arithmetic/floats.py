"""Float functions in ONNX Runtime's steps. A result that is off in its last bit can round to another code.

They take NumPy arrays, for tables, or JAX arrays.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.backends.integer.rounding import ROUNDING, divide, fused, quotient, rounded, square_root
from jgraph.machine import cpu_has
from jgraph.numerics.arrays import Array, namespace

# The coefficients of the runtime's approximations, with the highest power first.
_LOGISTIC_ABOVE = (4.37031012579801e-11, 1.15627324459942e-7, 6.08574864600143e-5, 8.51377133304701e-3, 0.24828794706)
_LOGISTIC_BELOW = (
    6.10247389755681e-13,
    5.76102136993e-9,
    6.29106785017e-6,
    1.70198817374e-3,
    0.1168176569,
    0.993151921,
)
_ERF_NEAR = (-5.99104969e-4, 4.99339588e-3, -2.67667342e-2, 1.12818025e-1, -3.76124859e-1, 1.28379151e-1)
_ERF_FAR = (1.7294893e-5, -3.8320868e-4, 3.88393435e-3, -2.42545605e-2, 0.106777847, 0.634846687, 0.128717512)
_ERF_EXP = (1.38319808e-3, 8.37550033e-3, 4.16689515e-2, 1.66664466e-1, 4.99999851e-1, 1, 1)
_SOFTMAX_EXP = (*map(float.fromhex, ("1.694p-10", "1.125edcp-7", "1.555b5ap-5", "1.55545p-3", "1.fffff6p-2")), 1, 1)
_LOG_2_PARTS = (0.693145752, 1.42860677e-6)

NORM_LANES = 8


def vector_lanes() -> int:
    """How many floats the runtime sums side by side on this machine: 16 with AVX-512, and otherwise 8."""
    return 16 if cpu_has("AVX512F") else 8


def fused_sum(pairs: Iterable[tuple[Array, Array]]) -> Array:
    """The sum of the pairs' products, from the first to the last."""
    (a, b), *rest = pairs
    return functools.reduce(lambda total, pair: fused(pair[0], pair[1], total), rest, rounded(a * b))


def sigmoid(x: Array) -> Array:
    xp = namespace(x)
    x = xp.clip(x, -18, 18)
    above, below = (_polynomial(coefficients, x * x) for coefficients in (_LOGISTIC_ABOVE, _LOGISTIC_BELOW))
    return xp.clip(quotient(above * x, below) + np.float32(0.5), 0, 1)


def hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return namespace(x).clip(rounded(x * np.float32(alpha)) + np.float32(beta), 0, 1)


def gelu(x: Array) -> Array:
    xp = namespace(x)
    size = xp.minimum(xp.abs(x * np.float32(math.sqrt(0.5))), np.float32(3.925))
    near = fused(_polynomial(_ERF_NEAR, size * size), size, size)
    far = 1 - _exp(-fused(_polynomial(_ERF_FAR, size), size, size), _ERF_EXP)
    return rounded(x * np.float32(0.5) * (xp.copysign(xp.where(size > 0.921875, far, near), x) + 1))


def softmax(x: Array) -> Array:
    """Along the last axis."""
    shifted = x - jax.lax.optimization_barrier(x.max(-1, keepdims=True))
    powers = jax.lax.optimization_barrier(_exp(jnp.maximum(shifted, np.float32(-88.3762626647949)), _SOFTMAX_EXP))
    lanes = _lane_sums(powers, vector_lanes(), lambda total, part: total + part)
    lanes = lanes[..., :8] + lanes[..., 8:] if lanes.shape[-1] > 8 else lanes
    while lanes.shape[-1] > 1:
        lanes = lanes[..., ::2] + lanes[..., 1::2]
    return rounded(powers * jax.lax.optimization_barrier(divide(np.float32(1), lanes)))


def layer_normalization(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Along the last axis."""
    x, length = jax.lax.optimization_barrier(x), x.shape[-1]
    with jax.enable_x64(True):
        mean = jnp.mean(x.astype(np.float64), -1, keepdims=True).astype(np.float32)
    centred = x - jax.lax.optimization_barrier(mean)
    lanes = _lane_sums(centred, NORM_LANES, lambda total, part: fused(part, part, total))
    while (half := lanes.shape[-1] // 2) >= 1:
        lanes = lanes[..., :half] + lanes[..., half:]
    deviation = jax.lax.optimization_barrier(square_root(divide(lanes, np.float32(length)) + np.float32(epsilon)))
    normal = rounded(centred * jax.lax.optimization_barrier(divide(np.float32(1), deviation)))
    return rounded(normal * scale) if bias is None else fused(normal, scale, bias)


def _lane_sums(x: Array, lanes: int, add: Callable[[Array, Array], Array]) -> Array:
    """Each lane's total over a row that is cut into vectors."""
    x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % lanes)])
    vectors = jnp.moveaxis(x.reshape(*x.shape[:-1], -1, lanes), -2, 0)
    # Unrolled further, jax 0.12 no longer fuses the products into the sums.
    return jax.lax.scan(lambda total, part: (add(total, part), None), jnp.zeros_like(vectors[0]), vectors, unroll=4)[0]


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    first, *rest = map(np.float32, coefficients)
    return functools.reduce(lambda total, coefficient: fused(total, x, coefficient), rest, first)


def _exp(x: Array, coefficients: Sequence[float]) -> Array:
    """For x from -88.4 to 0."""
    xp = namespace(x)
    power = rounded(fused(x, np.float32(1 / math.log(2)), ROUNDING)) - ROUNDING
    for part in _LOG_2_PARTS:
        x = fused(power, np.float32(-part), x)
    scale = (xp.maximum(power.astype(np.int32) + 127, 0) << 23).view(np.float32)
    return rounded(_polynomial(coefficients, x) * scale)
