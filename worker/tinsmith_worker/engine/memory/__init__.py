"""How sampling, training and adapters share a GPU's memory."""
