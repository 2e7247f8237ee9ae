"""Compares a mesh's results with one device's: python -m tests.backends.mesh_checks PROCESSES INDEX PORT."""

import sys

import jax
import numpy as np

import jgraph as jg
from jgraph import backends, ops
from tests.backends.networks import normal, small_cnn, start

DEVICES = 4


def check_running(graph, x, mesh):
    run, alone = jg.compile(graph, mesh=mesh), jg.compile(graph)
    for size in (8, 3):
        np.testing.assert_allclose(run(x[:size]), alone(x[:size]), atol=1e-5)
    assert backends.place(x[:8], mesh=mesh).addressable_shards[0].data.shape[0] == 8 // DEVICES
    gradient = jax.jit(jax.grad(lambda run, x: run(x).sum()))
    slopes, wanted = gradient(run, x[:7]).params, gradient(alone, x[:7]).params
    for name, value in wanted.items():
        np.testing.assert_allclose(slopes[name], value, rtol=1e-4, atol=1e-4)


def check_mixed_samples(mesh):
    builder, x = start(3)
    graph, x = builder.build([builder.add(ops.Sub(), x, builder.add(ops.ReduceMean((0,)), x))]), normal(8, 3)
    np.testing.assert_allclose(jg.compile(graph, mesh=mesh)(x), x - x.mean(0), atol=1e-6)


def check_quantizing(graph, x, mesh):
    ranges, wanted = jg.calibrate(graph, x, mesh=mesh), jg.calibrate(graph, x)
    assert list(ranges) == list(wanted)
    np.testing.assert_allclose([*ranges.values()], [*wanted.values()], rtol=1e-5, atol=1e-6)
    quantized, alone = (jg.quantize(graph, x, recipe="w8a8-fast", mesh=each) for each in (mesh, None))
    assert quantized.nodes == alone.nodes
    for name, value in alone.constants.items():
        # A code on a tie may fall to either side.
        tolerance = {"rtol": 1e-4} if value.dtype.kind == "f" else {"atol": 1}
        np.testing.assert_allclose(quantized.constants[name].astype(float), value.astype(float), **tolerance)
    return alone


def check_evaluating(graph, quantized, x, mesh):
    options = {"labels": np.arange(len(x)) % 5, "reference": graph, "batch_size": 8}
    found, wanted = jg.evaluate(quantized, x, mesh=mesh, **options), jg.evaluate(quantized, x, **options)
    assert (found.samples, found.mode) == (len(x), "integer")
    assert str(found) == str(wanted)


def main(processes, index, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES // processes)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, processes, index, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    mesh = jax.make_mesh((2, DEVICES // 2), ("hosts", "devices"))
    graph, x = small_cnn(), normal(37, 3, 12, 12)
    # The last sample, alone in an uneven batch, decides the ranges.
    x[-1] *= 3
    check_running(graph, x, mesh)
    check_mixed_samples(mesh)
    check_evaluating(graph, check_quantizing(graph, x, mesh), x, mesh)
    print("all equal")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
