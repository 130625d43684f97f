"""Experiment trackers: TensorBoard, Weights & Biases and MLflow."""

from .feed import Feeds, Steps
from .interface import Ending, TrackedRun

__all__ = ["Ending", "Feeds", "Steps", "TrackedRun"]
