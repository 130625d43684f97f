"""Finds the texts nearest to a message, with an embedding model that runs on the client."""

from .embedder import Embedder
from .index import Entry, Index, Nearest

__all__ = ["Embedder", "Entry", "Index", "Nearest"]
