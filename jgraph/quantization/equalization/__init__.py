"""Evens out the ranges of a tensor's channels, so that one scale suits them all."""
