"""A cluster on one machine, started from installed programs."""
