"""`compile`: a whole graph as one jitted function."""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jgraph.backends.devices import DeviceLike, batch_mesh, find_device, jit, place
from jgraph.backends.xla.batching import (
    Batch,
    Signature,
    Split,
    plan_split,
    run_chunks,
    run_streamed,
    run_traced,
    signature,
)
from jgraph.backends.xla.code import Code, split_parameters
from jgraph.backends.xla.host import StagedExecutable
from jgraph.backends.xla.inputs import Inputs, check_inputs
from jgraph.backends.xla.program import Program, lower, select
from jgraph.backends.xla.streams import free_cores
from jgraph.errors import DataError, GraphError
from jgraph.ir import Descriptor, Graph
from jgraph.machine import float32_options, is_tracing
from jgraph.numerics.arrays import Array, is_64_bit, keep_width, to_jax
from jgraph.passes.host import split_at_host
from jgraph.passes.restore import with_tensors
from jgraph.targets import Target

logger = logging.getLogger(__name__)

# How many programs stay compiled after their executables are gone.
CACHED_PROGRAMS = 32


@dataclass(frozen=True)
class Launch:
    """What to run and where. `source` is the graph without its weights."""

    code: Code
    device: Any
    mesh: Mesh | None
    inputs: tuple[tuple[str, Descriptor], ...]
    source: Graph = field(compare=False)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A compiled graph. It is a pytree of its parameters, so it composes with `jit`, `vmap` and `grad`.

    Attributes:
        params: Weights and quantization parameters by name, as the kernels take them.
    """

    params: dict[str, Array]
    launch: Launch
    program: Program | None = None

    def __call__(self, inputs: Inputs) -> Any:
        """Takes an array, or a dict by input name. Gives an array for one output, and a dict by name for several."""
        return self.apply(self.params, inputs)

    def apply(self, params: Batch, inputs: Inputs) -> Any:
        """The call as a pure function of the parameters."""
        launch = self.launch
        if params.keys() != self.params.keys():
            raise DataError(
                f"params must have the keys of .params; {min(params.keys() ^ self.params.keys())!r} differs."
            )
        batch = launch.code.pin(check_inputs(dict(launch.inputs), inputs), params)
        if is_tracing():
            outputs = _jitted(launch)[0](params, batch)
        elif self.program and all(params[name] is value for name, value in self.program.params.items()):
            frozen = self.program.frozen
            outputs = _run_now(replace(launch, code=frozen.key), frozen.params, batch)
        else:
            outputs = _run_now(launch, params, batch)
        outputs = {name: _for_caller(value) for name, value in outputs.items()}
        names = launch.code.outputs
        return outputs[names[0]] if len(names) == 1 else {name: outputs[name] for name in names}

    def tree_flatten(self) -> tuple[tuple[dict[str, Array]], Launch]:
        return (self.params,), self.launch

    @classmethod
    def tree_unflatten(cls, launch: Launch, children: tuple[dict[str, Array]]) -> "Executable":
        return cls(children[0], launch)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {descriptor}" for name, descriptor in self.launch.inputs)
        return f"Executable({inputs} -> {', '.join(self.launch.code.outputs)})"


def compile(
    graph: Graph,
    *,
    device: DeviceLike = None,
    outputs: str | Iterable[str] | None = None,
    integer: bool = False,
    mesh: Mesh | None = None,
    target: Target | str | None = None,
) -> Executable:
    """The whole graph as one jitted function. XLA compiles it at the first call with each shape of inputs.

    Args:
        graph: A float or quantized graph. Quantized values are simulated in float, with straight-through gradients.
        device: A `jax.Device`, or a name such as "cpu" or "gpu:1".
        outputs: The tensors to return, by name, in place of the graph's outputs.
        integer: Whether to use the target runtime's own integer arithmetic.
        mesh: Devices to split each batch across. Every host passes the whole batch and gets all results.
        target: The runtime whose arithmetic `integer` follows, such as "litert-micro". The graph's own by default.

    Returns:
        A function from an array, or a dict of arrays by name, to the outputs. If the graph ends in ops whose sizes
        depend on the data, those run on the host, and the function cannot be traced.

    Raises:
        GraphError: `outputs` names a tensor that the graph lacks.
        UnsupportedError: There is no such device, or the target has no integer arithmetic for the graph.

    Example:
        >>> import jax, numpy as np, jgraph as jg
        >>> graph = jg.trace(jax.nn.relu, np.zeros((1, 2), np.float32))
        >>> jg.compile(graph)([[-1.0, 2.0]]).tolist()
        [[0.0, 2.0]]
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes a Graph, not a {type(graph).__name__}. Make one with jg.load or jg.trace.")
    if outputs is not None:
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        graph = select(with_tensors(graph, names), names)
    if split := split_at_host(graph):
        head = compile(split.head, device=device, integer=integer, mesh=mesh, target=target) if split.head else None
        return StagedExecutable(split, head)  # type: ignore[return-value]
    found = find_device(device, mesh)
    program = lower(graph, device=device, mesh=mesh, integer=integer, target=target)
    if logger.isEnabledFor(logging.INFO):
        _log_nodes(graph, (program if is_tracing() else program.frozen).key.graph, f"{found.platform}:{found.id}")
    declared = [(name, graph.descriptors[name]) for name in graph.inputs]
    inputs = tuple((name, Descriptor(given.shape, given.dtype, given.dynamic)) for name, given in declared)
    launch = Launch(
        program.key, None if device is None else found, mesh and batch_mesh(mesh), inputs, split_parameters(graph)[0]
    )
    return Executable(dict(program.params), launch, program)


def _for_caller(output: Array) -> Array:
    """An output that the caller can compute with. Unless its 64-bit mode is on, JAX refuses to on 64-bit arrays."""
    if jax.enable_x64.value or not is_64_bit(output.dtype):
        return output
    if isinstance(output, jax.core.Tracer):
        return to_jax(output, jax.dtypes.canonicalize_dtype(output.dtype))
    return np.asarray(output)


def _run_now(launch: Launch, params: Batch, batch: Batch) -> Batch:
    whole, chunks = _jitted(launch)
    if launch.code.platform == "cpu" and not launch.mesh and (split := _split(launch, signature(batch), free_cores())):
        outputs = run_streamed(functools.partial(chunks, params), batch, split)
        return place(jax.tree.map(keep_width, outputs), launch.device)
    return whole(params, place(batch, launch.device, launch.mesh) if launch.device or launch.mesh else batch)


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _jitted(launch: Launch) -> tuple[Any, Any]:
    """Functions for a whole batch, and for one stream's chunks."""

    def whole(params: Batch, batch: Batch) -> Batch:
        if split := _split(launch, signature(batch), 1):
            return run_traced(launch.code.apply, params, batch, split, launch.mesh)
        return launch.code.apply(params, batch)

    def stream(params: Batch, others: Batch, chunks: Batch) -> Batch:
        return run_chunks(launch.code.apply, params, others, chunks)

    options = float32_options(launch.code.platform) if launch.code.multiplies_only_float32 else {}
    return jit(whole, launch.device, mesh=launch.mesh, compiler_options=options), jit(stream, launch.device)


@functools.lru_cache(maxsize=4 * CACHED_PROGRAMS)
def _split(launch: Launch, inputs: Signature, streams: int) -> Split | None:
    return plan_split(launch.source, inputs, launch.code.platform, launch.mesh.size if launch.mesh else 1, streams)


def _log_nodes(graph: Graph, lowered: Graph, device: str) -> None:
    kernels = {node.name: node.op.name for node in lowered.nodes}
    for node in graph.nodes:
        inputs, outputs = (
            ", ".join(str(graph.descriptors[name]) for name in names if name) for names in (node.inputs, node.outputs)
        )
        logger.info(
            "Instantiated %r type=%s operation=%s target=%s dtype=%s inputs=(%s) outputs=(%s)",
            *(node.name, node.op.name, kernels.get(node.name, "folded"), device),
            *(graph.descriptors[node.output].dtype.name, inputs, outputs),
        )
