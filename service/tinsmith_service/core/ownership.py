"""Which runs a caller may see."""

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from tinsmith._wire import show
from tinsmith.errors import NotFoundError
from tinsmith_store.tables import Run

from .tenants import Caller


def find_run(
    session: Session, caller: Caller, run_id: str, for_update: bool = False, even_deleted: bool = False
) -> Run:
    """Another tenant's run gives the same error as none at all."""
    query = owned_runs(caller, even_deleted).where(Run.id == run_id)
    if (run := session.scalar(query.with_for_update() if for_update else query)) is None:
        raise NotFoundError(f"there is no run {show(run_id)}; it never existed or was deleted")
    return run


def owned_runs(caller: Caller, even_deleted: bool = False) -> Select[Run]:
    query = select(Run).where(Run.tenant_id == caller.tenant_id)
    return query if even_deleted else query.where(Run.deleted_at.is_(None))
