"""Runs a graph with XLA: compilation and its cache, kernels for each device, and batches split across devices."""
