"""Diagrams, plots and HTML."""

from jgraph.display.diagram import save_diagram, to_dot, to_svg
from jgraph.display.html import save_html
from jgraph.display.plots import plot_channels, plot_error, plot_histogram, plot_sensitivity, plot_tradeoff

__all__ = [
    "plot_channels",
    "plot_error",
    "plot_histogram",
    "plot_sensitivity",
    "plot_tradeoff",
    "save_diagram",
    "save_html",
    "to_dot",
    "to_svg",
]
