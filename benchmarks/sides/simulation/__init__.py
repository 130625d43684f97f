"""A large cluster on one machine. All of it is real but the engine, which only waits."""
