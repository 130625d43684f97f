"""Code generated from proto/tinsmith/v1 by `make proto`."""
