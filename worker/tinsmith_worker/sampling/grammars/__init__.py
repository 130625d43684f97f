"""Constrained decoding with llguidance, which runs only in child processes.

A tenant's grammar can overflow its stack, and its limits bound neither time nor memory. So each grammar has a process
of its own, which computes masks while the engine computes logits.
"""
