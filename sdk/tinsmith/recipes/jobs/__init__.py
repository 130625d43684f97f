"""Recipes as jobs, which the service runs with no client."""

from .submitting import submit, submit_sweep

__all__ = ["submit", "submit_sweep"]
