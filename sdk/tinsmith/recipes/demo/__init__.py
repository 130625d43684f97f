"""`tinsmith demo`. Start with loop.py, which is all of the RL."""
