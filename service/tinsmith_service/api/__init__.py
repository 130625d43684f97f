"""Front ends: thin translations onto the core."""
