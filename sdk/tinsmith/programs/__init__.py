"""Runs a user's own agent, a function or a command, and leads its calls to the models that play its roles."""
