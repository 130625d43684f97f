"""The clients: `ServiceClient` makes the others."""
