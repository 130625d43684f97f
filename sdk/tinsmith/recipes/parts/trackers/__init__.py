"""Experiment trackers: TensorBoard, Weights & Biases and MLflow."""

from .feed import Feeds, Steps
from .interface import TrackedRun

__all__ = ["Feeds", "Steps", "TrackedRun"]
