"""Quantization-aware training, and the ways from a quantized graph back to the code that it came from."""

from jgraph.training.checkpoints import to_params
from jgraph.training.finetuning import finetune
from jgraph.training.model import Trainable, trainable
from jgraph.training.modules import to_nnx

__all__ = ["Trainable", "finetune", "to_nnx", "to_params", "trainable"]
