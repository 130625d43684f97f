"""One model on several ranks, by tensor parallelism.

Rank 0 runs the engine, and so makes every decision. The others compute their part of each pass that it announces.
"""
