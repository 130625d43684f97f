"""Finding runs by name, and comparing them."""

from .comparison import Comparison, compare
from .names import find_run, resolve_path

__all__ = ["Comparison", "compare", "find_run", "resolve_path"]
