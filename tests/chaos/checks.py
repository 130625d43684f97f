"""What must hold when the faults are over."""

import re

import numpy as np
from sqlalchemy import func, select

from tinsmith_store.tables import BLOB_COLUMNS, Operation, Status


def same_bits(tenants, expected):
    """Every training and sample must equal its undisturbed twin. Returns the number of trainings."""
    for tenant, own in zip(tenants, expected, strict=True):
        np.testing.assert_array_equal(tenant.outcomes, [own] * len(tenant.outcomes), "an undisturbed run differs")
    return sum(len(tenant.outcomes) for tenant in tenants)


def journalled_once(store, tenants):
    """Returns the number of operations."""
    sent = {run_id: count for tenant in tenants for run_id, count in tenant.sent.items()}
    counts = select(Operation.run_id, func.count()).where(Operation.run_id.in_(sent)).group_by(Operation.run_id)
    with store.db.read() as session:
        assert dict(session.execute(counts).all()) == sent
        assert set(session.scalars(select(Operation.status))) == {Status.DONE}
    return sum(sent.values())


def counted_once(tenants):
    """Returns the number of tokens."""
    for tenant in tenants:
        [usage] = tenant.client.create_admin_client().get_usage().result()
        counted = {name: getattr(usage, name) for name in tenant.used}
        assert counted == tenant.used, f"the service counted {counted}, and the client {dict(tenant.used)}"
    return sum(tenant.used.total() for tenant in tenants)


def blobs_whole(store):
    """Returns the number of blobs that rows name. Housekeeping ran throughout, and must have deleted none."""
    with store.db.read() as session:
        keys = {key for column in BLOB_COLUMNS for key in session.scalars(select(column)) if key}
    for key in keys:
        store.blobs.get(key)
    return len(keys)


def no_tracebacks(home):
    """Every fault is foreseen, so none may surface as an unexpected error. Celery logs its own for a lost broker."""
    for log in home.glob("*.log"):
        found = [line for line in log.read_text().splitlines() if " ERROR " in line or " CRITICAL " in line]
        unforeseen = [
            line for line in found if not re.search("consumer: Cannot connect|Couldn't apply scheduled", line)
        ]
        assert not unforeseen, f"{log.name}: {unforeseen[0]}"
