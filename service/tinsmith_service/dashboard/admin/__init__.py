"""Administration: usage, tenants and their quotas, keys, and the audit log."""

from . import audit, keys, tenants, usage

PARTS = (usage, tenants, keys, audit)
