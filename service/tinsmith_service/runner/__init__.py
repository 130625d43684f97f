"""Runs jobs: `runner` claims them, `attempt` looks after one, and `child` is the process that runs its recipe."""
