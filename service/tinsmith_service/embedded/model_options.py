"""An added model's options, which override the service's own settings for that model's worker."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith_store.process.settings import EngineSettings, VllmSettings, WorkerSettings

from ..core.deployment import Options

_FOR_ONE_LOAD = ("revision", "accept_base")
"""The model's identity records their outcome. Were a branch kept, a restart would follow it to other weights."""
_KINDS = {each.name: each.metadata["click"]["type"] for each in (*fields(EngineSettings), *fields(WorkerSettings))}
_OPERATORS_OWN = {each.name for each in fields(VllmSettings)}


def check(options: Options) -> None:
    """Hold each option to the rule of its flag."""
    for name, value in _values(options).items():
        if name in _OPERATORS_OWN:
            raise BadRequestError(f"{name} can be set only where the service is started")
        try:
            if value is not None:
                _KINDS[name].convert(value, None, None)
            if name == "accept_base":
                EngineSettings(accept_base=(value,))
        except click.UsageError as error:
            raise BadRequestError(f"{name}: {error.message}") from None


def require_fixed_place(name: str) -> None:
    """A relative folder would depend on the service's working folder, which the next start need not share."""
    with suppress(OSError):  # The worker says what is wrong with such a name.
        if not Path(name).is_absolute() and (name.startswith((".", "~")) or Path(name).is_dir()):
            raise BadRequestError(f"name is {show(name)}; give a folder by its absolute path on the service's machine")


def lasting(options: Options) -> Options:
    return {name: value for name, value in options.items() if name not in _FOR_ONE_LOAD}


def agree(asked: Options, held: Options, worker: WorkerSettings, engine: EngineSettings) -> bool:
    """Whether a worker with the options `held` already has all that are `asked`."""
    return _values(asked).items() <= (vars(worker) | vars(engine) | _values(held)).items()


def settings_for(
    model: str, options: Options | None, worker: WorkerSettings, engine: EngineSettings, named: bool = False
) -> dict[str, Any]:
    """The worker's arguments.

    `options` is None for a model that was never added. `named` says whether --model names an added one too.
    """
    given = _values(options or {})
    if options is not None:  # The service's --revision is meant for the models of its command line.
        given["revision"] = [f"{model}@{given['revision']}"] if "revision" in given else []
        given["accept_base"] = [given["accept_base"]] if "accept_base" in given else engine.accept_base
        if worker.vllm_url and not named:  # That server has another model.
            given |= {"vllm_url": None, "vllm_fallback": "engine"}
    groups = {"worker": vars(worker), "engine": vars(engine)}
    return {group: {name: given.get(name, value) for name, value in own.items()} for group, own in groups.items()}


def _values(options: Options) -> Options:
    values = {name: None if (name, value) == ("quantize", "none") else value for name, value in options.items()}
    # The service's own layout may not suit the model's kind of parallelism, and no value would unset these.
    return dict.fromkeys(("tensor_ranks", "base_weights") if "parallel" in options else ()) | values
