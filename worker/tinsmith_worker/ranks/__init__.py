"""A worker of several processes. Rank 0 is the worker that the service knows, and all end when one does."""
