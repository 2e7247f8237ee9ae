import jax

from jgraph import machine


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
