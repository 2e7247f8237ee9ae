"""Evaluation, sensitivity reports, tuning, fine-tuning and the export check."""

from jgraph.analysis.comparison import Comparison, TensorPair, compare
from jgraph.analysis.evaluation import Evaluation, evaluate
from jgraph.analysis.export_check import ExportCheck, check_export
from jgraph.analysis.scores import Score

__all__ = ["Comparison", "Evaluation", "ExportCheck", "Score", "TensorPair", "check_export", "compare", "evaluate"]
