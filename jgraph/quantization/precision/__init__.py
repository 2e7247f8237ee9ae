"""Measures a plan's error, and gives more precision to the layers that cause it."""
