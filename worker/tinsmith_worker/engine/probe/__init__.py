"""The test that the check at load puts to a model: its input, its expected logits, and the passes that it runs."""
