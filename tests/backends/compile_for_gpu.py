"""Compiles every op, preset and target for an NVIDIA GPU, on a machine that need not have one. Nothing runs.

    python -m tests.backends.compile_for_gpu [PART OF A NAME ...]

XLA's CUDA compiler takes a description of a device in place of the device. It needs the `cuda-compiler` extra.
"""

import functools
import sys
import time
import warnings

import jax
import numpy as np
from jax.experimental import topologies

import jgraph as jg
from jgraph import ops
from jgraph.backends.xla.program import translate
from jgraph.numerics.arrays import is_float
from jgraph.quantization.recipe import PRESETS
from jgraph.targets import TARGETS, target_of
from tests.backends.networks import normal, small_cnn
from tests.ops.cases import CASES, IMAGE, case

# An A100 with 40 GB, from NVIDIA's published specifications.
DEVICE = """
platform_name: "CUDA"
device_description_str: "NVIDIA A100"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 8 }
  core_count: 108
  fpus_per_core: 64
  clock_rate_ghz: 1.41
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 41943040
  memory_bandwidth: 1555000000000
  device_memory_size: 42949672960
}
"""
# Choosing among kernels by timing them would need the device.
OPTIONS = {"xla_gpu_autotune_level": 0}
# A loop whose length depends on the data has no gradient on any device.
LOOPS_ON_DATA = (ops.Loop, ops.RoiAlign)


@functools.cache
def placement():
    jax.devices()  # Loads the plugin.
    topology = topologies.get_topology_desc("a100", "cuda", target_config=DEVICE, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compile_graph(graph, integer=False):
    """Compiles the program that a GPU would run, with its gradient if it has one."""
    if integer:
        target = target_of(graph)
        graph = target.arithmetic.lower(graph, target)
    code, params = translate(graph, graph.outputs, (), "gpu", integer)
    inputs = {name: np.zeros(graph.descriptors[name].shape, graph.descriptors[name].dtype) for name in graph.inputs}

    def total(params, inputs):
        outputs = code.apply(params, inputs)
        return sum((y.sum() for y in outputs.values() if is_float(y.dtype)), np.float32(0)), outputs

    def with_gradients(params, inputs):
        gradients, outputs = jax.grad(total, (0, 1), has_aux=True, allow_int=True)(params, inputs)
        return outputs, [each for each in jax.tree.leaves(gradients) if is_float(each.dtype)]

    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement()), (params, inputs))
    has_gradient = not integer and not any(isinstance(node.op, LOOPS_ON_DATA) for node in graph.nodes)
    return jax.jit(with_gradients if has_gradient else code.apply).lower(*arguments).compile(OPTIONS)


def small_transformer():
    """An embedding, attention, a norm and a feed-forward layer, with token ids for it."""

    def apply(params, ids):
        x = params["table"][ids]
        x = jax.nn.standardize(x + jax.nn.softmax(x @ params["query"] @ x.mT) @ x)
        return jax.nn.gelu(x @ params["up"]) @ params["down"]

    params = {"table": normal(50, 32), "query": normal(32, 32) / 32, "up": normal(32, 64), "down": normal(64, 8)}
    ids = np.random.default_rng(0).integers(0, 50, (16, 8), np.int32)
    return jg.trace(apply, ids, params=params), ids


def check_quantized(model, recipe, target):
    graph, data = model()
    with warnings.catch_warnings(action="ignore", category=jg.AccuracyWarning):
        quantized = jg.quantize(graph, data, recipe, target=target)
    compile_graph(quantized)
    arithmetic = TARGETS[target].arithmetic
    if arithmetic and arithmetic.applies(quantized, TARGETS[target]):
        compile_graph(quantized, integer=True)


def checks():
    """Each check's name and function."""
    dilated = [case(pool((2, 2), dilations=(2, 1)), IMAGE) for pool in (ops.MaxPool, ops.AveragePool)]
    # Print calls back into Python, which JAX sets up only with a real device.
    for each in [*(each for each in CASES if each.op.name != "Print"), *dilated]:
        yield f"op {each.op.name}", lambda each=each: compile_graph(each.graph())
    models = {"cnn": lambda: (small_cnn(width=32), normal(16, 3, 12, 12)), "transformer": small_transformer}
    settings = [*((preset, "onnxruntime") for preset in PRESETS), *(("w8a8-fast", target) for target in TARGETS)]
    settings += [("w8a16", "litert"), ("w8a8-dynamic", "litert")]
    for name, model in models.items():
        for recipe, target in dict.fromkeys(settings):
            yield f"{name} {recipe} {target}", functools.partial(check_quantized, model, recipe, target)


def main(parts):
    jax.config.update("jax_platforms", "cpu")
    chosen = [(name, check) for name, check in checks() if not parts or any(part in name for part in parts)]
    failures = 0
    for name, check in chosen:
        if not name.startswith("op "):
            print(f"{name} (at {time.process_time():.0f} s)", flush=True)
        try:
            check()
        except Exception as error:
            failures += 1
            print(f"FAILED {name}: {type(error).__name__}: {str(error)[:300]}", flush=True)
    print(f"{len(chosen) - failures} of {len(chosen)} compile for a GPU, in {time.process_time():.0f} CPU seconds.")
    return 1 if failures or not chosen else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
