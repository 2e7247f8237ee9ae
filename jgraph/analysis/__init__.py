"""Evaluation, sensitivity reports, tuning, fine-tuning and the export check."""

from jgraph.analysis.comparison import Comparison, TensorPair, compare
from jgraph.analysis.evaluation import Evaluation, evaluate
from jgraph.analysis.scores import Score

__all__ = ["Comparison", "Evaluation", "Score", "TensorPair", "compare", "evaluate"]
