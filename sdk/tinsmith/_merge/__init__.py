"""Adds an exported adapter to its base model's files. Importing this loads torch."""

from .model import merge_adapter

__all__ = ["merge_adapter"]
