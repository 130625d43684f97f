"""`tinsmith doctor`: checks what a service would need, leaves nothing changed, and says how to fix each failure."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tinsmith_store.process.settings import DoctorSettings

from . import kernels, machine, service, stores
from .finding import Finding, Problem, Skipped

__all__ = ["Finding", "examine"]

_CLUSTER = ("sqlalchemy", "psycopg", "redis", "boto3")
_INSTALL = "to run a service here, install Tinsmith with its server extra, as in pip install '.[server]'"


def examine(models: Sequence[str], home: Path, settings: DoctorSettings, load: bool = False) -> Iterator[Finding]:
    yield (device := _try("device", partial(machine.device, settings.device), "torch"))
    if settings.database_url or settings.redis_url or settings.s3_url:
        yield (database := _try("database", partial(stores.postgres, settings), *_CLUSTER))
        yield _try("queue", partial(stores.redis, settings), *_CLUSTER)
        yield _try("storage", partial(stores.s3, settings, database.state == "ok"), *_CLUSTER)
    else:
        yield _try("database", partial(stores.sqlite, home), "sqlalchemy")
        yield _try("queue", stores.pipe, "sqlalchemy")
        yield _try("storage", partial(stores.folder, home), "sqlalchemy")
    for name in models:
        yield (model := _try("model", partial(machine.model, name), "torch"))
        if load and model.state == device.state == "ok":
            yield from kernels.of_loaded(name, settings)
    if not models:
        yield Finding("model", "skipped", "none was named", "give --model NAME_OR_FOLDER to check one")
    yield (running := _try("service", service.running))
    if running.state == "ok":
        yield from kernels.of_workers()
    elif not load:
        yield Finding("kernels", "skipped", "no model is loaded", "start the service, or give --model and --load")


def _try(check: str, attempt: Callable[[], str], *modules: str) -> Finding:
    if missing := [name for name in modules if find_spec(name) is None]:
        return Finding(check, "skipped", f"{missing[0]} is not installed", _INSTALL)
    try:
        return Finding(check, "ok", attempt())
    except Problem as problem:
        return Finding(check, "skipped" if isinstance(problem, Skipped) else "failed", problem.found, problem.fix)
