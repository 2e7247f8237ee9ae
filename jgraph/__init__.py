"""jgraph: a neural-network graph frontend on JAX/XLA, with a quantizer."""

import importlib
from typing import Any

# Each public name and its module. They load on first use, so that `jgraph --help` does not wait for JAX.
_PUBLIC = {
    "Error": "jgraph.errors",
    "Format": "jgraph.numerics",
    "Descriptor": "jgraph.ir",
    "Graph": "jgraph.ir",
    "GraphBuilder": "jgraph.ir",
    "Op": "jgraph.ir",
    "compile": "jgraph.backends",
    "Stream": "jgraph.frontends",
    "SubStream": "jgraph.frontends",
    "trace": "jgraph.frontends",
    "to_nnx": "jgraph.frontends",
    "with_weights": "jgraph.frontends",
    "load": "jgraph.formats",
    "save": "jgraph.formats",
    "Ranges": "jgraph.quantization",
    "Recipe": "jgraph.quantization",
    "Rule": "jgraph.quantization",
    "calibrate": "jgraph.quantization",
    "quantize": "jgraph.quantization",
    "static_ranges": "jgraph.quantization",
    "check_export": "jgraph.analysis",
    "compare": "jgraph.analysis",
    "evaluate": "jgraph.analysis",
    "finetune": "jgraph.training",
    "sensitivity": "jgraph.analysis",
    "tune": "jgraph.analysis",
}
_MODULES = {
    "data": "jgraph.data",
    "display": "jgraph.display",
    "layers": "jgraph.layers",
    "numerics": "jgraph.numerics",
    "ops": "jgraph.ops",
    "zoo": "jgraph.zoo",
}

__all__ = [*_PUBLIC, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(_MODULES[name])
    if name in _PUBLIC:
        return getattr(importlib.import_module(_PUBLIC[name]), name)
    raise AttributeError(f"module 'jgraph' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
