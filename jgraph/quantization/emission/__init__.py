"""Turns a finished plan into a quantized graph and its report."""
