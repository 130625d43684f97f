"""Draws samples on a vLLM server, with the engine's own jobs and results. `sampler.py` is the way in."""
