"""Numbers, times and names as people read them. These are the templates' filters."""

import json
import time
from datetime import UTC, datetime
from urllib.parse import quote

from google.protobuf.timestamp_pb2 import Timestamp

from tinsmith.protocol.metrics import fitting
from tinsmith.protocol.wire import RUN_ENDINGS, RUN_STATES, unpack_json
from tinsmith.v1 import admin_pb2, logs_pb2, runs_pb2

__all__ = [
    "age",
    "compact",
    "count",
    "duration",
    "ending_name",
    "headline",
    "number",
    "role_name",
    "run_name",
    "run_url",
    "settings",
    "short_model",
    "size",
    "state_name",
    "utc",
]


def count(value: float) -> str:
    return f"{value:,.0f}"


def compact(value: float) -> str:
    for unit, factor in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= 0.9995 * factor:
            return f"{value / factor:.3g}{unit}" if value < 1e12 else f"{value:.3g}"
    return f"{value:.3g}" if value >= 1 else f"{value:.1g}"


def number(value: float) -> str:
    return f"{value:.4g}"


def size(value: float) -> str:
    return compact(value).replace("B", " G").replace("M", " M").replace("k", " k") + ("B" if value >= 999.5 else " B")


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


def run_name(run: runs_pb2.Run) -> str:
    """A recipe's other runs, such as its critic, share the policy's name."""
    name, role = (run.record.name or run.user_metadata.get("name", "")).strip(), run.record.role or "policy"
    return (name if role == "policy" else f"{name} ({role})") if name else run.id


def headline(run: runs_pb2.Run) -> logs_pb2.Metric | None:
    """The held-out metric that best says how good the run is."""
    points = {point.name: point for point in run.held_out}
    return next((points[name] for name in fitting([points])), None)


def settings(record: runs_pb2.RunRecord) -> list[tuple[str, str]]:
    given = (unpack_json(record.settings) or {}).items()
    return [(name, each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) for name, each in given]


def run_url(run_id: str) -> str:
    return f"/runs/{quote(run_id, safe=':')}"


def short_model(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def state_name(state: int) -> str:
    return RUN_STATES[state]


def ending_name(ending: runs_pb2.RunEnding.ValueType) -> str:
    return RUN_ENDINGS.get(ending, "")


def role_name(role: int) -> str:
    return admin_pb2.Role.Name(admin_pb2.Role.ValueType(role)).removeprefix("ROLE_").lower().replace("_", "-")


def _seconds(moment: Timestamp | float) -> float:
    return moment.seconds + moment.nanos / 1e9 if isinstance(moment, Timestamp) else moment
