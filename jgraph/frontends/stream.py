"""Builds a graph layer by layer: `stream << Conv(16, 3) << Relu()`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from jgraph.errors import Error, GraphError, ShapeError
from jgraph.frontends.layer import Apply, Input, Layer, LayerContext, Unfinished, parse_layout
from jgraph.frontends.naming import rename
from jgraph.frontends.stream_weights import StreamWeights
from jgraph.ir import Descriptor, Graph, GraphBuilder, Op
from jgraph.ir.evaluator import MISFITS


class Stream:
    """A chain of layers. `<<` appends one to it, and `build` gives the graph.

    Args:
        shape: That of a float32 input "x", with None for a size that may vary. Leave it out to begin with an `Input`.
        layout: "channels_last" (or "NHWC"), or "channels_first" (or "NCHW").
        weights: Arrays by "layer/role", or in nested dicts. Every weight must be there, unless `seed` is given too.
        seed: Initialises the weights that are not given.
        name: The graph's name.

    Raises:
        jg.Error: A layer does not fit the tensor before it. The stream then stays as it was.

    Example:
        >>> import jgraph as jg
        >>> stream = jg.Stream((None, 8, 8, 1)) << jg.layers.Conv(4, 3) << jg.layers.Relu()
        >>> print(stream.descriptor)
        float32[batch,8,8,4]
    """

    def __init__(
        self,
        shape: tuple[int | str | None, ...] | None = None,
        *,
        layout: str = "channels_last",
        weights: Mapping[str, Any] | None = None,
        seed: int | None = None,
        name: str = "graph",
    ) -> None:
        self.draft = Unfinished(GraphBuilder(name), StreamWeights(weights, seed))
        self.layout = parse_layout(layout)
        self._tails: tuple[str, ...] = ()
        if shape is not None:
            self._append(Input(shape))

    @property
    def tail(self) -> str:
        """The name of the last layer's first output, which the next layer reads."""
        if not self._tails:
            raise GraphError("the Stream is empty. Give it a shape, or begin with an Input.")
        return self._tails[0]

    @property
    def descriptor(self) -> Descriptor:
        """The shape, dtype and quantization of `tail`."""
        return self.draft.builder.descriptors[self.tail]

    @property
    def channels(self) -> int:
        """How many channels `tail` has."""
        return LayerContext(self.draft, self.tail, self.tail, self.layout).channels

    def __lshift__(self, layer: Layer | Op | Iterable[Layer | Op]) -> Self:
        """Appends a layer, an op or a list of them to this very stream. A layer that does not fit changes nothing."""
        if isinstance(layer, Layer | Op):
            self._append(layer if isinstance(layer, Layer) else Apply(layer))
        elif isinstance(layer, list | tuple | Iterator):
            for each in layer:
                self.__lshift__(each)
        elif isinstance(layer, type):
            raise GraphError(f"<< takes a layer, not its class. Write {layer.__name__}().")
        elif isinstance(layer, Stream):
            raise GraphError("<< takes a layer, not a Stream. Join branches with a layer such as Add or Concat.")
        else:
            raise GraphError(f"<< takes a layer from jgraph.layers, an op or a list of them, not {layer!r}.")
        return self

    def __iter__(self) -> Iterator["SubStream"]:
        """A branch for each output of the last layer: `left, right = stream << Split(2)`."""
        return iter([self[index] for index in range(len(self._tails))])

    def __getitem__(self, index: int) -> "SubStream":
        """A branch from one output of the last layer."""
        if not -len(self._tails) <= index < len(self._tails):
            raise GraphError(f"the last layer has no output {index}; it has {len(self._tails)}.")
        branch = SubStream(self)
        branch._tails = (self._tails[index],)
        return branch

    def build(self, *outputs: "Stream") -> Graph:
        """The graph whose outputs are those marked with `Output`, or else the last layer's.

        Given streams, it is cut to their last tensors instead, and the layers that those do not need are left out.
        """
        draft = self.draft
        if not all(isinstance(stream, Stream) and stream.draft is draft for stream in outputs):
            raise GraphError("build takes this Stream and its SubStreams.")
        tails = [stream.tail for stream in outputs] or self._tails or [self.tail]
        named = draft.outputs if draft.outputs and not outputs else {name: name for name in tails}
        if not outputs:
            draft.weights.check_all_used()
            kept = set(named.values())
            for tensor, siblings in draft.unread.items():
                if kept.isdisjoint(siblings):
                    raise GraphError(
                        f"nothing reads {tensor!r}, and it is not an output. Join its branch to the stream, end it "
                        "with an Output, or choose the outputs with build(stream, ...)."
                    )
        graph = draft.builder.build(list(named.values()))
        return rename(graph, {tensor: name for name, tensor in named.items()})

    def __repr__(self) -> str:
        end = f"ending in {self.tail}: {self.descriptor}" if self._tails else "empty"
        return f"<{type(self).__name__} {self.draft.builder.name}, {end}>"

    def _append(self, layer: Layer) -> None:
        draft, builder = self.draft, self.draft.builder
        if layer.name is not None and not (isinstance(layer.name, str) and layer.name):
            raise GraphError(f"a layer's name must be a string that is not empty, not {layer.name!r}.")
        if layer.name in draft.layers:
            raise GraphError(f"two layers are named {layer.name!r}. Give each its own name.")
        before = len(builder.constants), len(builder.nodes)
        name = layer.name or builder.fresh(layer.default_name)
        builder.reserve([name])
        site = LayerContext(draft, name, self.tail if self._tails else None, self.layout)
        try:
            added = layer.add(site)
        except (Error, *MISFITS) as error:
            draft.builder = _rewind(builder, *before, draft.layers)
            if isinstance(error, Error):
                raise
            given = f"cannot take {self.descriptor} from {self.tail!r}" if site.read else "is not valid"
            raise ShapeError(f"layer {name!r} ({type(layer).__name__}) {given}: {error}.") from error
        self._tails = (added,) if isinstance(added, str) else added
        self.layout = site.layout
        draft.layers.add(name)
        if self.tail not in site.read:
            for tensor in site.read:
                for sibling in draft.unread.get(tensor, ()):
                    del draft.unread[sibling]
            if not isinstance(layer, Input):
                draft.unread.update(dict.fromkeys(self._tails, self._tails))


class SubStream(Stream):
    """A branch of a stream. It starts from the stream's last tensor and layout, and adds to the same graph.

    Args:
        stream: Where it branches off.

    Example:
        >>> import jgraph as jg
        >>> stream = jg.Stream((None, 4))
        >>> branch = jg.SubStream(stream) << jg.layers.Dense(4, name="fc")
        >>> [node.name for node in (stream << jg.layers.Add(branch, name="sum")).build().nodes]
        ['fc', 'sum']
    """

    def __init__(self, stream: Stream) -> None:
        if not isinstance(stream, Stream):
            raise GraphError(f"a SubStream branches from a Stream, not from {stream!r}.")
        self.draft, self.layout, self._tails = stream.draft, stream.layout, stream._tails


def _rewind(builder: GraphBuilder, constants: int, nodes: int, layers: set[str]) -> GraphBuilder:
    """A builder as it was before a layer failed, so that the layer can be tried again under the same name."""
    earlier = GraphBuilder(builder.name, builder.metadata)
    earlier.reserve(layers)
    for name in builder.inputs:
        earlier.input(name, builder.descriptors[name])
    for name, value in list(builder.constants.items())[:constants]:
        earlier.constant(value, name)
    for node in builder.nodes[:nodes]:
        earlier.append(node)
    return earlier
