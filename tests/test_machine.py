import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgraph import backends, machine


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    known = {"xla_cpu_enable_fast_math": False}
    monkeypatch.setattr(machine, "_cpu_options", lambda: {"xla_cpu_dropped_in_a_later_release": 1, **known})
    options = type(machine.COMPILER_OPTIONS)()["cpu"]
    assert options == known
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2


def test_this_jax_takes_every_speed_option():
    """A failure here costs users speed and nothing else. Find what replaced the option."""
    assert machine.COMPILER_OPTIONS["cpu"] == machine._cpu_options()


def test_tracing_is_noticed():
    seen = []
    jax.jit(lambda: seen.append(machine.is_tracing()))()
    assert (seen, machine.is_tracing()) == ([True], False)


@pytest.mark.parametrize(
    "arctangent", [jnp.arctan, lambda x: jnp.arctan2(x, 1.0), lambda x: jax.lax.map(jnp.arctan, x)]
)
def test_the_speed_options_leave_an_arctangent_right(arctangent):
    x = np.linspace(-3, 3, 1024, dtype=np.float32).reshape(4, 256)
    run = backends.jit(lambda x, factor: factor * arctangent(x), static_argnames="factor")
    for _ in range(2):
        np.testing.assert_allclose(run(x, factor=2), 2 * np.arctan(x), rtol=1e-6)


def test_a_function_is_traced_once():
    traces = []
    run = backends.jit(lambda x: traces.append(x.shape) or x + 1)
    assert [run(np.ones(3)).sum() for _ in range(2)] == [6, 6] and traces == [(3,)]
