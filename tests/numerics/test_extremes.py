import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph.numerics import extremes, min_max

# The second is read once, in blocks that do not fill its items.
SHAPES = [(2, 3, 4, 5, 6), (2, 3, 101, 83, 85)]


def expected(x, axes):
    return np.stack([x.min(axes), x.max(axes)], -1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("traced", [False, True])
def test_each_item_gets_its_extremes_or_nan(shape, traced):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert (x.size > extremes.MOST_CACHED_VALUES) == (shape == SHAPES[1])
    items = x.reshape(6, -1)
    items[0, 0], items[1, -1], items[2, items.shape[1] // 2] = np.nan, np.nan, np.nan
    items[3, [1, -2]] = np.inf, -np.inf
    items[4, [0, -1]] = -99, 99
    items[5] = -np.abs(items[5]) - 1
    np.testing.assert_array_equal((jax.jit(min_max) if traced else min_max)(x), expected(x, (2, 3, 4)))


def test_a_large_constant_inside_jit():
    x = jax.numpy.arange(2.0**23).reshape(2, -1)
    assert jax.jit(lambda: min_max(x, 1))().tolist() == [[0, 2**22 - 1], [2**22, 2**23 - 1]]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16"])
@pytest.mark.parametrize(("axes", "reduced"), [(1, (2,)), (3, (0, 1, 2)), ((0, -1), (0, 2)), (0, ())])
def test_any_axes_and_dtype(dtype, axes, reduced):
    x = np.random.default_rng(0).integers(0, 200, (3, 4, 5)).astype(dtype)
    found = min_max(x, axes)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, expected(x, reduced))


@pytest.mark.parametrize(("shape", "axes"), [((4, 5), 3), ((4, 5), (2,)), ((4, 0), 1)])
def test_missing_and_empty_axes_are_refused(shape, axes):
    with pytest.raises(jg.Error, match="min_max cannot reduce"):
        min_max(np.zeros(shape, np.float32), axes)


def test_64_bit_values_keep_their_digits():
    for x in (2**40 + np.arange(3), 1.7e9 + np.arange(3)):
        assert min_max(x, 1).tolist() == [x[0], x[2]]
