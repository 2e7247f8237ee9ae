"""Each deployment runtime's rules, as data."""

from jgraph.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_VNNI
from jgraph.targets.target import Kernel, Target

TARGETS = {target.name: target for target in (ONNXRUNTIME, ONNXRUNTIME_VNNI)}

__all__ = ["TARGETS", "Kernel", "Target"]
