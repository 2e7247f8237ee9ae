"""The float steps round once on every device."""

import re

import jax
import numpy as np
import pytest

from jgraph.backends.integer import rounding

STEPS = {
    "fused": (rounding.fused, lambda a, b, c: a * b + c, 3),
    "quotient": (rounding.quotient, np.divide, 2),
    "divide": (rounding.divide, np.divide, 2),
    "square root": (rounding.square_root, np.sqrt, 1),
}


def operands(count):
    return list(np.random.default_rng(0).uniform(0.1, 9, (count, 4096)).astype(np.float32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_correctly_rounded(name, device):
    step, meaning, count = STEPS[name]
    values = operands(count)
    expected = meaning(*(value.astype(np.float64) for value in values)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(step)(*jax.device_put(values, jax.devices(device)[0])), expected, strict=True)


@pytest.mark.parametrize("name", STEPS)
def test_a_gpu_computes_each_step_in_float64(name):
    step, _, count = STEPS[name]
    text = jax.jit(step).trace(*operands(count)).lower(lowering_platforms=("cuda",)).as_text()
    types = re.findall(r"stablehlo\.(?:add|multiply|divide|sqrt) .*x(f\d+)>", text)
    assert types and set(types) == {"f64"}


@pytest.mark.parametrize("zero_point", [np.uint8(3), np.int8(-5), np.int16(700), np.uint16(40000)])
def test_codes_round_ties_to_even_and_saturate(zero_point):
    steps = np.float32([*np.arange(-300, 300, 0.25), 1e30, -1e30, np.inf, -np.inf, 30000.5, -30001.5])
    limits = np.iinfo(zero_point.dtype)
    expected = np.clip(np.rint(steps) + float(zero_point), limits.min, limits.max).astype(zero_point.dtype)
    for to_codes in (rounding.to_codes, jax.jit(rounding.to_codes)):
        np.testing.assert_array_equal(to_codes(steps, zero_point), expected, strict=True)
