"""Translates a jaxpr into ops. `recover_layers` then finds the layers among them."""
