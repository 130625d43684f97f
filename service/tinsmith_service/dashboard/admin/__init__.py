"""Administration: usage, tenants and their quotas, keys, and the audit log."""

from ..routing import new_router
from . import audit, keys, tenants, usage

router = new_router()
router.routes += [route for part in (usage, tenants, keys, audit) for route in part.router.routes]
