"""Data parallelism. Each replica, which is one rank or one tensor group, has an engine of its own.

Rank 0's engine deals whole jobs out to them, and they answer when they are done. Only a sharded base needs lock-step.
"""
