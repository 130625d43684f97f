"""Reading a run's record. The run's row outlives its deletion, so its checkpoints keep the record too."""

from tinsmith.v1.runs_pb2 import RunRecord
from tinsmith_store.tables import Run


def record_of(run: Run) -> RunRecord | None:
    """The run's record, or None if it has none. Show it only to the run's own tenant."""
    record = RunRecord.FromString(run.record or b"")
    record.name, record.sweep = run.name or "", run.sweep or ""
    record.recipe = record.recipe or run.user_metadata.get("recipe", "")
    record.role = record.role or run.user_metadata.get("role", "")
    if run.record is None and not record.ByteSize():
        return None
    record.series = series_of(run)
    return record


def series_of(run: Run) -> str:
    return run.series or run.id
