"""Frees what a job has stored."""

import time

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from ..tables import Job, JobPiece, JobState
from . import garbage


def end(session: Session, job: Job, state: JobState) -> None:
    """A job that has ended never runs again, so it needs neither its key nor its data."""
    job.state, job.ended_at, job.sha256 = state, time.time(), None
    job.size_bytes -= job.data_bytes
    garbage.delete_rows(session, JobPiece, JobPiece.job_id == job.id)


def delete(session: Session, which: ColumnElement[bool]) -> None:
    for ids in garbage.batches(session.scalars(select(Job.id).where(which).with_for_update()).all()):
        garbage.delete_rows(session, JobPiece, JobPiece.job_id.in_(ids))
        garbage.delete_rows(session, Job, Job.id.in_(ids))
