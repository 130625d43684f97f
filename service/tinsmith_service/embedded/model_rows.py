"""What the database holds about the models that come and go."""

from collections.abc import Collection

from sqlalchemy import delete, select

from tinsmith_store.database import Database
from tinsmith_store.storage import garbage
from tinsmith_store.tables import AddedModel, Model, Worker
from tinsmith_store.workers import roster

from ..core.deployment import Options, Record


def read_added(db: Database) -> dict[str, Options]:
    """In the order in which they were added, and so fitted their devices."""
    with db.read() as session:
        return {row.name: row.options for row in session.scalars(select(AddedModel).order_by(AddedModel.added_at))}


def add(db: Database, name: str, options: Options, record: Record) -> None:
    with db.write() as session:
        session.merge(AddedModel(name=name, options=options))
        record(session)


def remove(db: Database, name: str, record: Record) -> None:
    bury(db, name)
    with db.write() as session:
        session.execute(delete(AddedModel).where(AddedModel.name == name))
        record(session)


def undo_load(db: Database, name: str, since: float, was_known: bool) -> None:
    """Delete what a worker wrote before its model failed to load. It never had a run."""
    with db.write() as session:
        session.execute(delete(Worker).where(Worker.base_model == name, Worker.started_at >= since))
        if not was_known:
            garbage.delete_rows(session, Model, Model.name == name)


def bury(db: Database, name: str) -> None:
    """Declare the model's worker dead, unless it has left in order. Its process must have ended."""
    roster.reap(db, Worker.base_model == name)


def bury_others(db: Database, served: Collection[str]) -> None:
    roster.reap(db, Worker.base_model.not_in(served))
