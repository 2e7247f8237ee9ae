"""A quantized graph as a function of float parameters that any optimizer can move.

Each weight has a latent float copy, which is rounded to its format on every call, with the gradient passed straight
through (Courbariaux et al., 2015). Scales are learned as in LSQ (Esser et al., 2020). Biases are rounded as the
target's kernels take them. So the function that is trained is the graph that `to_graph` gives.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jgraph import backends, numerics
from jgraph.backends.devices import DeviceLike
from jgraph.backends.xla.inputs import check_inputs
from jgraph.errors import DataError, GraphError
from jgraph.frontends.embedding import Embedded
from jgraph.ir import Graph, GraphBuilder
from jgraph.ir.report import Report
from jgraph.numerics.arrays import Array
from jgraph.numerics.grids import pass_gradient
from jgraph.targets import target_of
from jgraph.training.parts import Unrounded, find_parts, stored_value, with_own_scales

Params = dict[str, dict[str, Array]]


class QuantizedFunction:
    """All of a `Trainable` but its parameters."""

    def __init__(self, graph: Graph, device: DeviceLike, mesh: Mesh | None) -> None:
        self.graph = graph = with_own_scales(graph)
        self.parts = parts = find_parts(graph, target_of(graph))
        # All that is learned becomes an input of the program.
        learned = [*(x.node.output for x in parts.weights.values()), *(x.tensor for x in parts.floats.values())]
        learned += parts.scales
        opened = replace(
            graph,
            inputs=(*graph.inputs, *learned),
            nodes=tuple(node for node in graph.nodes if node.output not in learned),
            constants={name: graph.constants[name] for name in graph.constants.keys() - learned},
        )
        program = backends.for_training(backends.lower(opened, device=device, mesh=mesh))
        # On the host, the few arrays that are left suit a caller's jit on any devices.
        self._code, self._fixed = program.key, jax.device_get(program.params)
        self._jitted = backends.jit(self.run, device)
        self.call = Embedded(self._apply, self.to_graph)

    def first_params(self) -> Params:
        def floats(tensor: str) -> np.ndarray:
            return np.asarray(stored_value(self.graph, tensor), np.float32)

        constants, parts = self.graph.constants, self.parts
        return {
            "weights": {name: floats(weight.node.output) for name, weight in parts.weights.items()},
            "floats": {name: floats(array.tensor) for name, array in parts.floats.items()},
            "weight_scales": {
                name: np.zeros(constants[x.node.inputs[1]].shape, np.float32) for name, x in parts.weights.items()
            },
            "activation_scales": {name: np.zeros(constants[name].shape, np.float32) for name in parts.scales},
        }

    def pin(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """Checked inputs that are ready for `jit`: those that decide shapes stay static."""
        return self._code.pin(check_inputs({name: self.graph.descriptors[name] for name in self.graph.inputs}, inputs))

    def run(self, params: Params, pinned: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, for inputs from `pin`."""
        scales = self._scales(params)
        learned = self._tensors(params, scales) | {name: scales[name] for name in self.parts.scales}
        typed = {name: value.astype(self.graph.descriptors[name].dtype) for name, value in learned.items()}
        return self._code.apply(self._fixed, {**pinned, **typed})

    def _apply(self, params: Params, inputs: Mapping[str, Array]) -> dict[str, Array]:
        pinned = self.pin(inputs)
        meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((params, pinned)) if isinstance(x, jax.Array)]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return self._jitted(params, pinned)
        # Kernels do not state how their results are sharded, so the compiler is left to decide.
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(self._jitted, out_sharding=PartitionSpec())(params, pinned)

    def to_graph(self, params: Params) -> Graph:
        if not all(np.isfinite(value).all() for value in jax.tree.leaves(params)):
            raise DataError("the parameters hold NaN or infinity. Training has diverged: try a lower learning rate.")
        graph = self.graph
        scales, tensors = jax.device_get(self._rounded(params))
        new = dict(scales)
        for weight in self.parts.weights.values():
            codes, scale, _ = weight.node.inputs
            spread = weight.spread(scales[scale]), weight.spread(weight.zero_point)
            new[codes] = numerics.quantize(tensors[weight.node.output], *spread, weight.format)
        for name, array in self.parts.floats.items():
            if (source := graph.producer(array.tensor)) is None:
                new[array.tensor] = tensors[array.tensor]
                continue
            codes, scale, _ = source.inputs
            new[scale] = np.broadcast_to(
                np.asarray(self._sum_scale(array, scales)).ravel(), graph.constants[scale].size
            )
            new[codes] = np.rint(tensors[array.tensor] / new[scale].astype(np.float64))
            if np.abs(new[codes]).max() > np.iinfo(graph.constants[codes].dtype).max:
                raise DataError(f"the bias {name!r} has grown too large for its layer's integer sums.")
        constants = {
            name: np.asarray(new[name]).astype(value.dtype).reshape(value.shape) if name in new else value
            for name, value in graph.constants.items()
        }
        builder = GraphBuilder.like(replace(graph, constants=constants))
        for node in graph.nodes:
            builder.append(node)
        trained = builder.build(graph.outputs)
        return replace(trained, report=graph.report and _updated(graph.report, graph, trained))

    @functools.cached_property
    def _rounded(self) -> Any:
        return jax.jit(lambda params: (scales := self._scales(params), self._tensors(params, scales)))

    def _scales(self, params: Params) -> dict[str, Array]:
        """The learned scales, by the constants that hold them."""
        learned = [
            (x.node.inputs[1], x.format, params["weight_scales"][name]) for name, x in self.parts.weights.items()
        ]
        learned += [(name, format, params["activation_scales"][name]) for name, format in self.parts.scales.items()]
        return {
            name: numerics.round_scale(self.graph.constants[name] * jnp.exp(logarithm), format)
            for name, format, logarithm in learned
        }

    def _tensors(self, params: Params, scales: Mapping[str, Array]) -> dict[str, Array]:
        """The learned weights and biases as their layers get them."""
        tensors = {
            weight.node.output: weight.rounded(params["weights"][name], scales[weight.node.inputs[1]])
            for name, weight in self.parts.weights.items()
        }
        for name, array in self.parts.floats.items():
            value = params["floats"][name]
            if array.sum_scales:
                step = jax.lax.stop_gradient(self._sum_scale(array, scales))
                value = pass_gradient(value, jnp.rint(value / step) * step)
            tensors[array.tensor] = value
        return tensors

    def _sum_scale(self, bias: Unrounded, scales: Mapping[str, Array]) -> Array:
        of_input, of_weight = (scales.get(name, self.graph.constants[name]) for name in bias.sum_scales)
        return of_input * of_weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trainable:
    """A quantized graph to train, from `jg.trainable`. It is a pytree whose leaves are its `params`.

    Attributes:
        params: Four dicts of float32 arrays. "weights" has the latent weights by layer, and "floats" the biases and
            all else that is learned in float. "weight_scales" and "activation_scales" have the logarithm of each scale
            over the graph's own, so they start at zero.
    """

    params: Params
    function: QuantizedFunction = field(metadata={"static": True})

    def __call__(self, inputs: Any) -> Any:
        """`apply` with the model's own parameters."""
        return self.apply(self.params, inputs)

    def apply(self, params: Params, inputs: Any) -> Any:
        """The outputs in fake-quant, as a pure function for `jax.jit` and `jax.grad`.

        Args:
            params: Arrays in the structure of `self.params`.
            inputs: An array, or a dict by input name.

        Returns:
            An array for one output, and a dict by name for several.
        """
        graph = self.function.graph
        if not isinstance(inputs, Mapping):
            inputs = {graph.inputs[0]: inputs}
        outputs = self.function.call(self._checked(params), dict(inputs))
        return outputs[graph.outputs[0]] if len(graph.outputs) == 1 else {name: outputs[name] for name in graph.outputs}

    def to_graph(self, params: Params | None = None) -> Graph:
        """The quantized graph that `apply` computes with these parameters, by default the model's own."""
        return self.function.to_graph(self._checked(self.params if params is None else params))

    def __repr__(self) -> str:
        return f"Trainable({', '.join(f'{len(arrays)} {kind}' for kind, arrays in self.params.items())})"

    def _checked(self, params: Params) -> Params:
        expected, given = (
            {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
            for tree in (self.params, params)
        )
        if wrong := expected.items() ^ given.items():
            raise DataError(f"the parameters are not this model's: they differ from its .params at {min(wrong)[0]}.")
        return params


def trainable(graph: Graph, *, device: DeviceLike = None, mesh: Mesh | None = None) -> Trainable:
    """A quantized graph as float parameters and a pure function, for quantization-aware training in your own loop.

    Args:
        graph: A quantized graph. Its formats, its zero points and its target's limits hold throughout training.
        device: Where the parameters go.
        mesh: Devices that each get a copy of the parameters.

    Returns:
        A pytree with `.params`, `.apply(params, x)` and `.to_graph(params)`.

    Raises:
        jg.Error: The graph has no quantized weights.

    Example:
        >>> import jax, jgraph as jg, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
        >>> graph = (jg.Stream((None, 8)) << jg.layers.Dense(2, name="fc")).build()
        >>> model = jg.trainable(jg.quantize(graph, x, "w8a8-fast"))
        >>> gradients = jax.grad(lambda params: model.apply(params, x).var())(model.params)
        >>> params = jax.tree.map(lambda value, slope: value - 0.01 * slope, model.params, gradients)
        >>> model.to_graph(params).weights["fc"].codes.dtype
        dtype('int8')
    """
    with jax.ensure_compile_time_eval():  # NNX builds modules under `jit` and `eval_shape`.
        function = QuantizedFunction(graph, device, mesh) if isinstance(graph, Graph) else None
    if function is None or not function.parts.weights:
        raise GraphError("only a graph with quantized weights can be trained here. Call jg.quantize first.")
    return Trainable(backends.replicate(function.first_params(), device, mesh), function)


def _updated(report: Report, before: Graph, after: Graph) -> Report:
    """The report with the trained scales, and without the measurements from before training."""
    growth = {
        old.item(): after.constants[name].item() / old.item()
        for name, old in before.constants.items()
        if name in after.constants and old.size == 1 and old.dtype == np.float32 and old.item() > 0
    }
    tensors = []
    for record in report.tensors:
        factor = growth.get(record.scale, 1.0)
        tensors.append(replace(record, low=record.low * factor, high=record.high * factor, scale=record.scale * factor))
    return replace(report, tensors=tuple(tensors), sqnr={}, check=None)
