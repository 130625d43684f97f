"""The code that is timed. Each side runs in its own process, and imports only what its user would."""
