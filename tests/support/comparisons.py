"""Comparisons put straight into a service's database, for tests that need to know their sides and replies."""

import secrets

from sqlalchemy import select

from tinsmith_service.core.sampling.playground import Settings
from tinsmith_service.core.sampling.playground.comparisons import columns_of
from tinsmith_service.core.sampling.playground.ranking import Entrant
from tinsmith_service.core.sampling.playground.replies import Reply
from tinsmith_store.tables import Comparison, Tenant

REPLIES = Reply("Tin."), Reply("Lead.")


def store_comparison(service, tenant, a="alpha", b="beta", prompt=None, replies=REPLIES):
    """Returns its page's path."""
    id_, sides = secrets.token_hex(8), list(zip([Entrant(a, 0), Entrant(b, 0)], replies, strict=True))
    columns = columns_of(prompt or id_, Settings(*sorted([a, b]), 16, 1, False), sides, same_weights=a == b)
    with service.store.db.write() as session:
        tenant_id = session.scalar(select(Tenant.id).where(Tenant.name == tenant))
        session.add(Comparison(id=id_, tenant_id=tenant_id, **columns))
    return f"/playground/{id_}"
