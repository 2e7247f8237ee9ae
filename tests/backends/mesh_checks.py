"""Compares a mesh's results with one device's: python -m tests.backends.mesh_checks PROCESSES INDEX PORT."""

import sys

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import backends, ops
from jgraph.numerics.arrays import keep_width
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


def check_hosts_must_agree(graph, x, mesh):
    own = x[:8].copy()
    own[-1, 0, 0, 0] += jax.process_index()
    for call in (jg.compile(graph, mesh=mesh), lambda x: jg.calibrate(graph, x, mesh=mesh)):
        with pytest.raises(jg.Error, match="hosts 0 and 1 passed different data"):
            call(own)


def check_indices_and_64_bits(mesh):
    builder, ids = start(dtype="int64", name="ids")
    row = builder.add(ops.Sub(), ids, np.int64(2**40))
    run = jg.compile(builder.build([builder.add(ops.Gather(), normal(8), row)]), mesh=mesh)
    np.testing.assert_array_equal(run(2**40 + np.arange(8)), normal(8))
    # Only the last host holds the stray index, and all must raise the error.
    with pytest.raises(jg.Error, match="input 'ids'"):
        run(backends.place(keep_width(2**40 + np.arange(1, 9)), mesh=mesh))


def main(processes, index, port):
    jax.config.update("jax_platforms", "cpu")
    # Nearly all the time goes into compiling, and these programs run once.
    jax.config.update("jax_disable_most_optimizations", True)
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
    check_indices_and_64_bits(mesh)
    if processes > 1:
        check_evaluating(graph, check_quantizing(graph, x, mesh), x, mesh)
        check_hosts_must_agree(graph, x, mesh)
    print("all equal")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
