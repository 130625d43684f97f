"""Refuses bad input by name, and fills in defaults so that a journalled request means one thing for good."""
