"""What a run's client says about its work, and the progress and ending that follow from it."""

import time
from collections.abc import Mapping

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import HELD_OUT, MAX_REASON, RUN_ENDINGS, show, unpack_json
from tinsmith.v1 import runs_pb2 as pb
from tinsmith.v1.logs_pb2 import Metric
from tinsmith_store.tables import Run

from ..catalog.records import record_of
from ..validation.checks import in_range

MAX_LABEL = 256
MAX_SETTINGS_BYTES = 16 << 10
MAX_SETTINGS_DEPTH = 16
MAX_HELD_OUT = 64
_LABELS = "name", "recipe", "role", "sweep", "series", "data_fingerprint", "held_out_fingerprint"
_ENDINGS = {word: code for code, word in RUN_ENDINGS.items()}


def is_label(text: str) -> bool:
    return len(text) <= MAX_LABEL and text.isprintable()


def check_record(record: pb.RunRecord) -> None:
    for field in _LABELS:
        if not is_label(text := getattr(record, field)):
            raise BadRequestError(f"{field} is {show(text)}; it must be at most {MAX_LABEL} printable characters")
    in_range("start_step", record.start_step, 0)
    if record.HasField("planned_steps"):
        in_range("planned_steps", record.planned_steps, 0)
    in_range("the size of settings in bytes", len(record.settings.text.encode()), 0, MAX_SETTINGS_BYTES)
    if record.settings.text:
        if not isinstance(settings := unpack_json(record.settings, "settings"), dict):
            raise BadRequestError(f"settings is {show(settings)}; it must be an object")
        _check_setting(settings, MAX_SETTINGS_DEPTH)


def _check_setting(value: object, depth: int) -> None:
    """Refuse JSON that parses but cannot be written again, since it would break every list that has the run."""
    if isinstance(value, dict | list):
        if not depth:
            raise BadRequestError(f"settings is nested more than {MAX_SETTINGS_DEPTH} levels deep")
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_setting(each, depth - 1)
    elif isinstance(value, float):
        in_range("a number in settings", value, -float("inf"))
    elif isinstance(value, str) and value.encode(errors="replace").decode() != value:
        raise BadRequestError(f"settings has {show(value)}, which is not valid Unicode")


def check_ending(request: pb.RecordEndingRequest) -> None:
    if request.ending not in RUN_ENDINGS:
        raise BadRequestError(f"ending is {request.ending}; it must be {' or '.join(_ENDINGS)}")
    in_range("the length of reason", len(request.reason), 0, MAX_REASON)


def begin(run: Run, record: pb.RunRecord, steps: int) -> None:
    """Replace the run's record, and clear its ending. `steps` is how far the run has already come."""
    run.name, run.sweep, run.series = record.name or run.name, record.sweep or run.sweep, record.series or run.series
    rest = pb.RunRecord(start_step=steps)
    rest.MergeFrom(record)
    rest.name = rest.sweep = rest.series = ""
    run.record, run.recorded_at = rest.SerializeToString(), time.time()
    run.ending = run.ending_reason = run.ended_at = None


def end(run: Run, request: pb.RecordEndingRequest) -> None:
    # A cancelled run's client sees only that its calls fail.
    if run.cancelled_at is None or request.ending == pb.RUN_ENDING_FINISHED:
        run.ending, run.ending_reason, run.ended_at = RUN_ENDINGS[request.ending], request.reason, time.time()


def note_held_out(run: Run, points: Mapping[tuple[str, int], float]) -> None:
    """Keep the latest point of each held-out metric on the run's row, so that a list of runs reads no curves."""
    latest = dict(run.held_out or {})
    for (name, step), value in points.items():
        if name.startswith(HELD_OUT) and step >= latest.get(name, [0])[0]:
            latest[name] = [step, value]
    # If there are too many, short names such as eval/loss stay, and those of single tasks go.
    kept = sorted(latest, key=lambda name: (-latest[name][0], len(name), name))[:MAX_HELD_OUT]
    run.held_out = {name: latest[name] for name in kept}


def explain(described: pb.Run, run: Run, own: bool) -> None:
    """Add the record, ending and progress to a run's state and steps. `own` is false for another tenant's operator."""
    points = sorted((run.held_out or {}).items())
    described.held_out.extend(Metric(name=name, step=step, value=value) for name, (step, value) in points)
    if record := record_of(run):
        described.record.CopyFrom(record)
    ended_at = _add_ending(described, run)
    if run.recorded_at is not None:
        # The silence of a client that may be dead is no part of its rate.
        now = run.last_request_at if described.state == pb.RUN_STATE_IDLE else time.time()
        _add_pace(described, (ended_at or now) - run.recorded_at)
    if not own:  # Settings and errors can quote the tenant's paths and data.
        described.ClearField("ending_reason")
        if record:
            described.record.ClearField("settings")


def _add_ending(described: pb.Run, run: Run) -> float | None:
    """Returns when the run ended, if it has. An ending that the client did not give lasts only until it comes back."""
    if run.ending is not None:
        ending, reason, at = _ENDINGS[run.ending], run.ending_reason or "", run.ended_at
    elif run.recorded_at is not None and described.state == pb.RUN_STATE_CANCELLED:
        ending, reason, at = pb.RUN_ENDING_INTERRUPTED, "it was cancelled", run.cancelled_at
    elif run.recorded_at is not None and described.state == pb.RUN_STATE_RELEASED:
        ending, reason, at = pb.RUN_ENDING_INTERRUPTED, "its client left or fell silent", run.last_request_at
    else:
        return None
    described.ending, described.ending_reason = ending, reason
    described.end_time.FromNanoseconds(int((at or 0) * 1e9))
    return at


def _add_pace(described: pb.Run, seconds: float) -> None:
    record = described.record
    if (done := described.steps - record.start_step) <= 0 or seconds <= 0:
        return
    described.seconds_per_step = seconds / done
    if record.HasField("planned_steps") and described.state == pb.RUN_STATE_RUNNING and not described.ending:
        described.seconds_left = max(record.planned_steps - described.steps, 0) * described.seconds_per_step
