"""A base model's recorded identity: whether a worker may serve under the model's name, and how the identity changes."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from sqlalchemy import exists, or_, select, update
from sqlalchemy.orm import Session

from ..database import Database
from ..database.dialects import upsert
from ..tables import Checkpoint, Model, Run, Worker, WorkerState
from . import roster

logger = logging.getLogger(__name__)

Compare = Callable[[dict[str, Any], dict[str, Any]], list[str]]
"""Says in which parts a recorded identity differs from one that was found."""

REMEMBERED = 32
"""How many file stamps and hub revisions are remembered for one model."""


def read_model(db: Database, name: str) -> Model | None:
    with db.read() as session:
        return session.get(Model, name)


def pinned_revision(identity: dict[str, Any] | None) -> str | None:
    """The hub revision that the model stays at, if it is from the hub."""
    revisions: list[str] = (identity or {}).get("revisions", [])
    return revisions[-1] if revisions else None


def claim(
    db: Database,
    name: str,
    found: dict[str, Any],
    differences: Compare,
    accepted: Collection[str],
    facts: dict[str, Any],
) -> dict[str, Any]:
    """Returns the identity under which this worker may serve, or raises. `facts` are for a model that has no row."""
    with db.write() as session:
        session.execute(upsert(db.engine.dialect, Model).values(name=name, **facts).on_conflict_do_nothing())
        model = _locked(session, name)
        if (recorded := model.identity) is None:
            identity: dict[str, Any] = found | {"leaving": []}
        elif differing := differences(recorded, found):
            identity = found | {"leaving": _make_way(session, name, recorded, found, differing, accepted)}
        else:
            lists = {key: _joined(recorded[key], found[key]) for key in ("stamps", "revisions")}
            identity = recorded | found | lists | {"id": recorded["id"]}
        model.identity = identity
    return identity


def see_off(db: Database, workers: Collection[str]) -> list[str]:
    """Ask the workers that serve the previous identity to drain. Returns those that are still present."""
    roster.reap(db, Worker.id.in_(workers) & roster.silent_for(0))
    with db.write() as session:
        asking = update(Worker).where(Worker.id.in_(workers), roster.PRESENT).values(drain_asked=True)
        return sorted(session.scalars(asking.returning(Worker.id)))


def publish(db: Database, name: str, identity: dict[str, Any], facts: dict[str, Any]) -> None:
    """Store the model's `facts`, which the APIs use from now on. Call it once the previous workers have left."""
    with db.write() as session:
        roster.require_base(session, name, identity["id"])
        model = _locked(session, name)
        model.identity = (model.identity or {}) | {"leaving": [], "published_files": identity["tokenizer_files"]}
        for column, value in facts.items():
            setattr(model, column, value)


def _locked(session: Session, name: str) -> Model:
    return session.scalars(select(Model).where(Model.name == name).with_for_update()).one()


def _joined(old: list[str], new: list[str]) -> list[str]:
    return [*(each for each in old if each not in new), *new][-REMEMBERED:]


def _make_way(
    session: Session,
    name: str,
    recorded: dict[str, Any],
    found: dict[str, Any],
    differing: list[str],
    accepted: Collection[str],
) -> list[str]:
    """Returns the workers that must leave. A worker that is still loading is refused later, when it becomes ready."""
    serving = Worker.base_model == name, roster.PRESENT, Worker.state != WorkerState.LOADING
    kept = or_(Run.deleted_at.is_(None), exists().where(Checkpoint.run_id == Run.id))
    has_runs = session.scalar(select(exists().where(Run.base_model == name, kept)))
    has_workers = session.scalar(select(exists().where(*serving, ~roster.silent_for(0))))
    # The flag names the old and the new identity, so leaving it set neither accepts the next change nor undoes this
    # one.
    change, parts = f"{recorded['id']}:{found['id']}", " and ".join(differing)
    if change not in accepted and (has_runs or has_workers):
        users = "this service's runs and checkpoints were trained on" if has_runs else "other workers serve"
        raise roster.OtherBaseError(
            f"it differs in {parts} from the model of that name that {users}. Put that model back, or serve this one "
            f"under another name. To go on with this one in its place, start with --accept-base {change}"
        )
    logger.warning("%s now differs in %s, and its identity changes from %s to %s", name, parts, *change.split(":"))
    return list(session.scalars(select(Worker.id).where(*serving)))
