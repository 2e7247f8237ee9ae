"""Runs a graph that ends in ops which cannot be traced, such as NonMaxSuppression and all that follows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jgraph.backends.xla.inputs import check_inputs
from jgraph.errors import UnsupportedError
from jgraph.ir import evaluate
from jgraph.passes.host import HostSplit


@dataclass(frozen=True, eq=False, repr=False)
class StagedExecutable:
    """A compiled head, and a tail that runs op by op on the host because the data decides its shapes.

    It is called like an `Executable`, and gives NumPy arrays. It does not compose with `jit`, `vmap` or `grad`.
    """

    split: HostSplit
    head: Callable[[Any], Any] | None

    def __call__(self, inputs: Any) -> Any:
        whole, tail = self.split.whole, self.split.tail
        tensors = check_inputs({name: whole.descriptors[name] for name in whole.inputs}, inputs)
        if self.head and self.split.head:
            results = self.head(dict(tensors))
            tensors |= results if isinstance(results, Mapping) else {self.split.head.outputs[0]: results}
        if any(isinstance(value, jax.core.Tracer) for value in tensors.values()):
            node = next(node for node in tail.nodes if node.op.runs_on_host)
            raise UnsupportedError(
                f"{node} runs on the host, so it cannot be traced. Compile what comes before it, with "
                f"outputs={list(tail.inputs)}."
            )
        tensors |= evaluate(
            tail, {name: np.asarray(tensors[name], tail.descriptors[name].dtype) for name in tail.inputs}
        )
        outputs = {name: np.asarray(tensors[name]) for name in whole.outputs}
        return outputs[whole.outputs[0]] if len(outputs) == 1 else outputs

    def __repr__(self) -> str:
        whole = self.split.whole
        inputs = ", ".join(f"{name}: {whole.descriptors[name]}" for name in whole.inputs)
        return f"StagedExecutable({inputs} -> {', '.join(whole.outputs)})"
