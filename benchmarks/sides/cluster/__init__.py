"""Tinsmith as `tinsmith cluster` runs it: an API, workers, PostgreSQL, Redis and SeaweedFS on one machine."""
