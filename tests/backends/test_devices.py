import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import backends
from tests.backends.networks import normal, one_node, small_cnn
from tests.support import run_ort, sqnr


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_a_mesh_gives_the_results_of_one_device(processes, tmp_path):
    """JAX fixes its devices when it starts, so each host is a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs, hosts = [tmp_path / f"{index}.log" for index in range(processes)], []
    try:
        for index, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.backends.mesh_checks", str(processes), str(index), str(port)]
            with log.open("w") as file:
                hosts.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=file, stderr=file))
        for host, log in zip(hosts, logs):
            assert host.wait(timeout=600) == 0, log.read_text()
            assert "all equal" in log.read_text()
    finally:
        for host in hosts:
            host.kill()


def test_the_speed_options_take_barriers_in_loops_branches_and_checkpoints():
    barrier = jax.lax.optimization_barrier

    def step(state, x):
        a, b = barrier((state * 2, x + 1))
        return barrier(jax.lax.cond(x > 0, lambda: barrier(a), lambda: barrier(a - b))), barrier(state)

    def function(x):
        last, states = jax.lax.scan(step, np.float32(1), x)
        return barrier((x, last, jax.grad(lambda v: jax.checkpoint(jax.numpy.sin)(v).sum())(states)))

    x = normal(6)
    for found, wanted in zip(backends.jit(function)(x), jax.jit(function)(x), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_mesh_must_be_one_and_excludes_a_device():
    with pytest.raises(jg.Error, match=r"takes a jax.sharding.Mesh, not a list"):
        jg.compile(small_cnn(), mesh=jax.devices())
    with pytest.raises(jg.Error, match="not both"):
        jg.compile(small_cnn(), device="cpu", mesh=jax.make_mesh((1,), ("batch",)))


@pytest.mark.gpu
def test_a_gpu_computes_in_float32_and_not_tf32():
    # TF32 keeps 10 bits of each operand, which would give about 70 dB.
    for graph, x in (
        (small_cnn(width=64), normal(8, 3, 12, 12)),
        (one_node(jg.ops.MatMul(), (512,), normal(512, 512)), normal(512, 512)),
    ):
        y = jg.compile(graph, device="gpu")(x)
        assert {device.platform for device in y.devices()} == {"gpu"}
        assert sqnr(run_ort(graph, x), y) > 100


@pytest.mark.gpu
def test_a_gpu_quantizes_simulates_and_runs_integers_as_a_cpu_does():
    graph, x = small_cnn(width=64), normal(32, 3, 12, 12)
    ranges = [[*jg.calibrate(graph, x, device=device).values()] for device in ("cpu", "gpu")]
    np.testing.assert_allclose(*ranges, rtol=1e-4, atol=1e-5)
    quantized = jg.quantize(graph, x, device="gpu")
    cpu, gpu = (jg.compile(quantized, device=device) for device in ("cpu", "gpu"))
    assert sqnr(cpu(x), gpu(x)) > 40
    assert sqnr(*(jax.grad(lambda x, run: run(x).sum())(x, run) for run in (cpu, gpu))) > 20
    np.testing.assert_array_equal(*(jg.compile(quantized, device=device, integer=True)(x) for device in ("cpu", "gpu")))


@pytest.mark.gpu
def test_a_gpu_finds_nan_in_a_large_array():
    x = normal(2, 64, 256, 256)
    x[1, 40, 7, 9] = np.nan
    found = jg.numerics.min_max(jax.device_put(x, jax.devices("gpu")[0]))
    np.testing.assert_array_equal(found, [[x[0].min(), x[0].max()], [np.nan, np.nan]])
