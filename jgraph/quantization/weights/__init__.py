"""Chooses the weights' scales and rounds them."""
