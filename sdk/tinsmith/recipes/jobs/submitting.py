"""Hands a recipe to the service."""

import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import IO, Any

import tinsmith

from ...data.progress import Progress
from ...protocol.wire import pack_json, printable
from ...v1 import jobs_pb2 as pb
from .. import sweep
from ..parts import Config, scope
from ..parts.folder import saved_in
from ..registry import RECIPES
from ..rl import RlConfig
from . import allowed
from .packing import Packer, unpack


def submit(method: str, config: Config, service: tinsmith.ServiceClient, request_id: str | None = None) -> tinsmith.Job:
    """Check a recipe here, and have the service run it. Once this returns, the job and its data are stored.

    Args:
        method: A command of `tinsmith train`, such as `sft`.
        config: Its settings. The last part of `out` names the job, and nothing is written there.
        request_id: Submitting again with the same id gives the same job, and goes on with an upload that broke off.
    """
    with _packed(method, config, service, name=_name(config), request_id=request_id) as (request, data):
        return _upload(service, request, data)


def submit_sweep(
    method: str,
    config: Config,
    service: tinsmith.ServiceClient,
    grid: sweep.Grid,
    on_job: Callable[[tinsmith.Job], object] = lambda job: None,
) -> list[tinsmith.Job]:
    """Check every run of a sweep, and then submit a job for each, with its own copy of the data.

    `on_job` is told of each at once, since those stay if a later one is refused.
    """
    members, name, jobs = sweep.members(config, grid), _name(config), []
    for member in members.values():
        with _packed(method, member, service):
            pass
    for label, member in members.items():
        with _packed(method, member, None, name=f"{name}/{label}", sweep=name) as (request, data):
            jobs.append(_upload(service, request, data))
        on_job(jobs[-1])
    return jobs


@contextmanager
def _packed(
    method: str, config: Config, checker: tinsmith.ServiceClient | None, request_id: str | None = None, **names: Any
) -> Iterator[tuple[pb.CreateJobRequest, Path]]:
    """The request and the file of its data. With a `checker`, they are tried as far as the recipe's first run."""
    if not isinstance(config, kind := allowed.config_class(method)):
        raise tinsmith.BadRequestError(f"{method} takes a {kind.__name__}, and not a {type(config).__name__}")
    allowed.check_settings(method, settings := _settings(config))
    request = pb.CreateJobRequest(request_id=request_id or uuid.uuid4().hex, recipe=method, **names)
    request.settings.MergeFrom(pack_json(settings, "settings") or request.settings)
    with tempfile.TemporaryDirectory() as folder:
        with (data := Path(folder, "data")).open("wb") as stream:
            request.files.extend(_pack(config, stream))
        if checker:
            scope.check(RECIPES[method][1], unpack(request, data, Path(folder)), checker)
            _warn_of_earlier_run(config.out)
        yield request, data


def _warn_of_earlier_run(out: Path) -> None:
    """Whoever adds --detach to a command that was interrupted may expect it to resume, as it would here."""
    if saved := saved_in(out):
        logging.getLogger("tinsmith").warning(
            "%s holds a run at step %d, but a job does not resume it and starts from step 0", out, saved["step"]
        )


def _name(config: Config) -> str:
    return printable(config.out.resolve().name)


def _settings(config: Config) -> dict[str, Any]:
    """Those that are not files. One that jobs do not take is left out while it has its default."""
    elsewhere = {"out", *allowed.ROWS, *allowed.TEXTS}
    if isinstance(config, RlConfig) and config.votes:
        elsewhere.add("evaluator")
    return {
        each.name: getattr(config, each.name)
        for each in fields(config)
        if each.name not in elsewhere and (each.name in allowed.SETTINGS or getattr(config, each.name) != each.default)
    }


def _pack(config: Config, stream: IO[bytes]) -> list[pb.JobFile]:
    packer = Packer(stream)
    for setting in allowed.TEXTS:
        paths = getattr(config, setting, None) or ()
        for path in paths if isinstance(paths, tuple) else [paths]:
            packer.add_text(setting, path)
    if isinstance(config, RlConfig) and config.votes:
        packer.add_votes(config.votes)
    for setting in allowed.ROWS:
        if (data := getattr(config, setting, ())) or setting == "data":
            packer.add_rows(setting, data, config)
    return packer.files


def _upload(service: tinsmith.ServiceClient, request: pb.CreateJobRequest, data: Path) -> tinsmith.Job:
    with data.open("rb") as stream, Progress("uploading", "bytes") as progress:

        def on_sent(sent: int) -> None:
            if progress.is_due():
                progress.show(sent, sent / data.stat().st_size)

        return service.create_job_client().upload(request, stream, on_sent)
