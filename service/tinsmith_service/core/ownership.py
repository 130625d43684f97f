"""Which runs a caller may see."""

from sqlalchemy import Select, bindparam, select
from sqlalchemy.orm import Session

from tinsmith._wire import show
from tinsmith.errors import NotFoundError
from tinsmith_store.statement import Direct, Statement
from tinsmith_store.tables import Run

from .tenants import Caller

_BASE_MODEL = Statement(
    select(Run.base_model).where(
        Run.id == bindparam("run"), Run.tenant_id == bindparam("tenant"), Run.deleted_at.is_(None)
    )
)


def find_run(
    session: Session, caller: Caller, run_id: str, for_update: bool = False, even_deleted: bool = False
) -> Run:
    """Another tenant's run gives the same error as none at all."""
    query = owned_runs(caller, even_deleted).where(Run.id == run_id)
    if (run := session.scalar(query.with_for_update() if for_update else query)) is None:
        raise no_such_run(run_id)
    return run


def find_base_model(direct: Direct, caller: Caller, run_id: str) -> str:
    """The check of `find_run`, for the hot path."""
    if (row := _BASE_MODEL.first(direct, run=run_id, tenant=caller.tenant_id)) is None:
        raise no_such_run(run_id)
    return str(row.base_model)


def no_such_run(run_id: str) -> NotFoundError:
    return NotFoundError(f"there is no run {show(run_id)}; it never existed or was deleted")


def owned_runs(caller: Caller, even_deleted: bool = False) -> Select[Run]:
    query = select(Run).where(Run.tenant_id == caller.tenant_id)
    return query if even_deleted else query.where(Run.deleted_at.is_(None))
