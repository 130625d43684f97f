"""Workers of several ranks, and a pool of samplers."""
