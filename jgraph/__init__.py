"""jgraph: a neural-network graph frontend on JAX/XLA, with a quantizer."""

import lazy_loader

__version__ = "0.2.0"

# The public names are listed in __init__.pyi. They load on first use, so that `jgraph --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
