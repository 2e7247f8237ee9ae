"""Decides which tensors are quantized, and which layers stay in float."""
