"""Blind comparisons of two models on one prompt. A rater learns which model wrote which reply only after voting."""

from .asking import Playground
from .comparisons import Pair, Settings
from .ranking import Standing
from .votes import UNVOTED_SECONDS

__all__ = ["UNVOTED_SECONDS", "Pair", "Playground", "Settings", "Standing"]
