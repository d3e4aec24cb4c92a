"""The model against itself: one file per experiment."""

from cacheoracle.experiments.invariance.results import Invariance
from cacheoracle.experiments.invariance.runner import EXPERIMENTS, run_invariance
from cacheoracle.experiments.invariance.setup import Options

__all__ = ["EXPERIMENTS", "Invariance", "Options", "run_invariance"]
