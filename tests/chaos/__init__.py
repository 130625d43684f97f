"""The fault run: `make chaos`. Tenants train on a cluster while its parts are broken one after another."""
