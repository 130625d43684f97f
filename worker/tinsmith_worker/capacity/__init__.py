"""How much memory a model needs on each rank, from its config alone."""
