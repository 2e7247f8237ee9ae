"""Reads calibration data, and turns what it finds into ranges."""
