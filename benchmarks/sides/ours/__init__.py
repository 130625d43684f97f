"""Tinsmith through the whole stack: SDK, gRPC, journal on disk and worker. The client loads no torch."""
