"""Quantization-aware training."""

from jgraph.training.finetuning import finetune

__all__ = ["finetune"]
