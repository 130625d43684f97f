"""Numbers, times and names as people read them. These are the templates' filters."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import quote

from google.protobuf.timestamp_pb2 import Timestamp

from tinsmith.protocol.metrics import fitting
from tinsmith.protocol.settings import in_full
from tinsmith.protocol.wire import RUN_ENDINGS, RUN_STATES, unpack_json
from tinsmith.runs.names import LEADS
from tinsmith.v1 import admin_pb2, logs_pb2, runs_pb2

from ..core.training.records import MAX_LABEL

__all__ = [
    "age",
    "compact",
    "count",
    "counted",
    "duration",
    "ending_name",
    "group_name",
    "headline",
    "in_full",
    "is_silent",
    "number",
    "role_name",
    "run_name",
    "run_status",
    "run_url",
    "settings",
    "short_fingerprint",
    "short_model",
    "shorten",
    "size",
    "state_name",
    "utc",
]


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(value: int, noun: str) -> str:
    return f"{count(value)} {noun}{'' if value == 1 else 's'}"


def compact(value: float) -> str:
    return "".join(_scaled(value, "kMBT")) if value >= 1 else f"{value:.1g}"


def number(value: float) -> str:
    return f"{value:.4g}"


def size(value: float) -> str:
    return " ".join(_scaled(value, "kMGTP")) + "B"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.{1 if seconds < 9.95 else 0}f} s"


def age(moment: Timestamp | float) -> str:
    seconds = time.time() - _seconds(moment)
    if abs(seconds) < 10:
        return "just now"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"


def utc(moment: Timestamp | float) -> str:
    return f"{datetime.fromtimestamp(_seconds(moment), UTC):%Y-%m-%dT%H:%M:%SZ}"


def shorten(text: str, most: int) -> str:
    """The middle goes, since names and paths that begin alike tend to differ at the end."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def run_name(run: runs_pb2.Run) -> str:
    """A recipe's other runs, such as its critic, share the policy's name."""
    name, role = (run.record.name or run.user_metadata.get("name", "")).strip(), run.record.role
    name = shorten(name, MAX_LABEL)  # Metadata can be much longer than a record's name.
    return (name if role in LEADS else f"{name} ({role})") if name else run.id


def group_name(run: runs_pb2.Run) -> str:
    """A sweep's runs and a pipeline's stages are named WHOLE/PART."""
    return run.record.sweep or run.record.name.partition("/")[0]


def run_status(run: runs_pb2.Run) -> str:
    """The run's ending, unless it has none or its state says more."""
    state = state_name(run.state)
    return ending_name(run.ending) if run.ending and state not in ("stuck", "cancelled") else state


def is_silent(run: runs_pb2.Run) -> bool:
    """Whether a run has stopped short of its plan without a word, as when its client was killed."""
    return run_status(run) == "idle" and run.record.HasField("planned_steps")


def headline(run: runs_pb2.Run) -> logs_pb2.Metric | None:
    """The held-out metric that best says how good the run is."""
    points = {point.name: point for point in run.held_out}
    return next((points[name] for name in fitting([points])), None)


def settings(record: runs_pb2.RunRecord) -> list[tuple[str, str]]:
    given = (unpack_json(record.settings) or {}).items()
    return [(name, in_full(each) or "\N{EN DASH}") for name, each in given]


def run_url(run_id: str) -> str:
    return f"/runs/{quote(run_id, safe=':')}"


def short_fingerprint(text: str) -> str:
    return text[:7] if re.fullmatch("[0-9a-f]{16,}", text) else text


def short_model(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def state_name(state: int) -> str:
    return RUN_STATES[state]


def ending_name(ending: runs_pb2.RunEnding.ValueType) -> str:
    return RUN_ENDINGS.get(ending, "")


def role_name(role: int) -> str:
    return admin_pb2.Role.Name(admin_pb2.Role.ValueType(role)).removeprefix("ROLE_").lower().replace("_", "-")


def _scaled(value: float, prefixes: str) -> tuple[str, str]:
    """Three digits and their prefix. `prefixes` stand for the powers of 1,000."""
    power = sum(value >= 999.5 * 1000**below for below in range(len(prefixes)))
    return f"{value / 1000**power:.3g}", prefixes[power - 1] if power else ""


def _seconds(moment: Timestamp | float) -> float:
    return moment.seconds + moment.nanos / 1e9 if isinstance(moment, Timestamp) else moment
