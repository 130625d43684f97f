"""Detects runs that lost commits, because the database was restored or failed over to a lagging replica."""

import time

from sqlalchemy import BigInteger, ColumnElement, bindparam, exists, literal_column, select, update
from sqlalchemy.orm import Session

from ..database import Database
from ..database.statement import Direct, Statement
from ..tables import Episode, Installation, Operation, Run, Status

_RUN, _POSITION = bindparam("run", type_=Run.id.type), bindparam("position", type_=Operation.position.type)
_STILL_THERE = exists().where(Operation.id == bindparam("operation"), Operation.position == _POSITION)
_UNDONE = exists().where(
    Operation.run_id == _RUN, Operation.status == Status.PENDING, Operation.position <= bindparam("done")
)
_STANDING = Statement(
    select(Run.epoch, (_STILL_THERE | (Run.state_position >= _POSITION)).label("whole"), _UNDONE.label("undone")).where(
        Run.id == _RUN
    )
)


class History:
    """How far a worker has read a run's journal.

    A database loses only its newest commits, so checking the last row read is enough to detect a loss.
    """

    def __init__(self, run: Run) -> None:
        self._run_id, self._epoch, self._whole = run.id, run.epoch, True
        self.last = "", run.state_position
        """The id and position of the last operation read."""

    def holds(self, via: Direct | Session, done_position: int) -> bool:
        """Whether the journal still has all that was read, and the outcomes up to that position."""
        operation, position = self.last
        row = _STANDING.first(via, run=self._run_id, operation=operation, position=position, done=done_position)
        self._whole = bool(row and row.whole)
        if row and row.whole:
            self._epoch = row.epoch
        return bool(row and row.whole and not row.undone)

    def mark_loss(self, session: Session) -> None:
        """Mark the run as rewound if it lost operations and no writer has attached since.

        Lost outcomes need no mark, since they are computed again.
        """
        if not self._whole:
            mark(session, Run.id == self._run_id, Run.epoch <= self._epoch)


def mark(session: Session, *which: ColumnElement[bool]) -> None:
    """Mark runs as rewound. Their writers get an error until they attach again."""
    written = Run.deleted_at.is_(None), Run.writer_id != ""
    session.execute(update(Run).where(*written, *which).values(rewound_at=time.time()))


def mark_restore(session: Session) -> None:
    """Mark all that may have lost commits. An episode's record may lack its last calls."""
    mark(session)
    session.execute(update(Episode).where(~Episode.finished).values(loss="the service was restored from a backup"))


def notice_restore(db: Database) -> None:
    """Call `mark_restore` if PostgreSQL was restored from a dump.

    A restored table has a new OID, whereas a replica's table keeps the same one.
    """
    with db.write() as session:
        known, found = session.execute(
            select(Installation.table_oid, literal_column("tableoid", BigInteger)).with_for_update()
        ).one()
        if known != found:
            if known is not None:
                mark_restore(session)
            session.execute(update(Installation).values(table_oid=found))
