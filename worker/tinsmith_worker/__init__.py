"""The worker process: takes operations from the journal and runs them on the engine."""
