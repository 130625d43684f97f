"""Training loops over the public SDK, to read and to copy."""
