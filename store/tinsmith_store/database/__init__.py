"""Connections and transactions: SQLite for embedded mode, PostgreSQL for a cluster."""

from .base import Database

__all__ = ["Database"]
