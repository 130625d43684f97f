"""What a job may ask for. The service checks this itself, and refuses whatever is not listed here.

So before you list a recipe or a setting, make sure that it cannot name code, a path or a URL.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ...errors import BadRequestError
from ...flags import flag_name
from ...models import is_endpoint
from ...protocol.jobs import MAX_DATA_BYTES, MAX_FILES
from ...protocol.wire import show, unpack_json
from ...v1 import jobs_pb2 as pb
from ..parts import Config
from ..registry import RECIPES
from ..rl.rewards import weighted
from ..rl.sources import models_of

METHODS = ("sft", "reward", "dpo", "ipo", "kto", "orpo", "ppo", "grpo", "rlhf", "distill")

PLAIN = frozenset(
    """
    batch_size beta center_coeff chat_template clip clip_high clip_low column desirable_weight disagreement_coeff
    encoding ensemble entropy_coeff epochs eval_every eval_rows eval_share expert_rank gae_lambda gamma grad_clip_norm
    group_size hint hint_column ignore_column importance_cap inflight judge_question kl_coeff kl_horizon kl_target
    learning_rate length_normalization length_penalty logged_rollouts margin max_kl max_length max_staleness max_tokens
    minibatches on_hacking overlong overlong_tokens rank replies reward_learning_rate reward_models reward_steps
    save_every schedule seed sft_learning_rate sft_steps steps steps_ahead temperature template_option top_k
    train_on_prompt undesirable_weight unfinished_penalty value_clip value_coeff variant warmup_steps weight_decay
    """.split()  # noqa: SIM905
)
MODELS = ("model", "reference", "critic", "teacher", "probe_judge")
SOURCES = ("reward", "evaluator")
SETTINGS = frozenset({*PLAIN, *MODELS, *SOURCES})

# These travel as files, and are never settings. Votes stand for the evaluator `raters:FILE`.
ROWS = ("data", "eval_data", "sft_data")
TEXTS = ("template", "skill", "document")
VOTES = "votes"

MAX_NAME = 200


def config_class(method: str) -> type[Config]:
    if method not in METHODS:
        raise BadRequestError(f"the recipe {show(method)} cannot run as a job; these can: {', '.join(METHODS)}")
    return RECIPES[method][0]


def check(request: pb.CreateJobRequest) -> set[str]:
    """Refuse a request that is not allowed or not valid. Returns the base models and checkpoints that it names."""
    for name in request.name, request.sweep:
        if not name.isprintable() or len(name) > MAX_NAME:
            raise BadRequestError(f"the name {show(name)} must be at most {MAX_NAME} printable characters")
    kind, settings = config_class(request.recipe), unpack_json(request.settings, "settings")
    if not isinstance(settings, dict):
        raise BadRequestError(f"settings is {show(settings)}; it must be an object")
    models = check_settings(request.recipe, settings)
    _check_files(request, settings)
    kind(**settings, data=(), out=Path())  # It checks the ranges.
    return models


def check_settings(method: str, settings: Mapping[str, Any]) -> set[str]:
    """Returns the base models and checkpoints that they name."""
    kind = config_class(method)
    hints = get_type_hints(kind)
    for name in settings:
        if name not in hints:
            raise BadRequestError(f"{method} has no setting {show(name)}")
        if name not in SETTINGS:
            raise BadRequestError(
                f"a job cannot take {flag_name(name)}: it uses no path of yours, and no service but this one"
            )
    models = set(_models(settings))
    for name, value in settings.items():
        if not _fits(value, hints[name]):
            raise BadRequestError(f"{name} cannot be {show(value)}")
    for each in fields(kind):
        if each.name in SETTINGS and each.default is MISSING and not settings.get(each.name):
            raise BadRequestError(f"{method} needs the setting {each.name}")
    if endpoints := sorted(filter(is_endpoint, models)):
        raise BadRequestError(f"a job calls no URL, so it cannot use {show(endpoints[0])}; name a model of the service")
    if odd := [model for model in models if not model.isprintable()]:
        raise BadRequestError(f"{show(odd[0])} is no model's name")
    return models


def _models(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (settings[name] for name in MODELS if settings.get(name) and isinstance(settings[name], str))
    if isinstance(rewards := settings.get("reward", ()), list | tuple):
        for given in rewards:
            yield from _scorers("reward", weighted(given)[1])
    if evaluator := settings.get("evaluator"):
        yield from _scorers("evaluator", evaluator)


def _scorers(setting: str, source: object) -> list[str]:
    """The models behind a source of scores."""
    if (models := models_of(source)) or source in ("answer", "length"):
        return models
    raise BadRequestError(
        f"a job runs none of your code and reads none of your paths, so its {setting} cannot be {show(source)}; "
        "give answer, length, judge:MODEL or reward checkpoints"
    )


def _fits(value: object, hint: Any) -> bool:
    """Whether a JSON value is of a setting's type. A command line would have seen to that."""
    if get_origin(hint) is tuple:
        return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    kinds = {str} if get_origin(hint) is Literal else {hint, *get_args(hint)}
    if type(value) is int:
        return abs(value) < 2**63 and bool(kinds & {int, float})
    return type(value) in kinds


def _check_files(request: pb.CreateJobRequest, settings: Mapping[str, Any]) -> None:
    names, given = get_type_hints(config_class(request.recipe)), [file.setting for file in request.files]
    if len(given) > MAX_FILES:
        raise BadRequestError(f"the job has {len(given)} files; the limit is {MAX_FILES}")
    if (size := sum(file.size_bytes for file in request.files)) > MAX_DATA_BYTES:
        raise BadRequestError(f"the job's data takes {size} bytes; the limit is {MAX_DATA_BYTES}")
    if not any(file.size_bytes for file in request.files if file.setting == "data"):
        raise BadRequestError("the job has no file with the setting data")
    takes = {*ROWS, *TEXTS}.intersection(names)
    if "evaluator" in names and not settings.get("evaluator"):
        takes.add(VOTES)
    for file in request.files:
        if file.setting not in takes:
            raise BadRequestError(
                f"this job takes no file for {show(file.setting)}, only for {', '.join(sorted(takes))}"
            )
        if file.setting in ("template", "skill", VOTES) and given.count(file.setting) > 1:
            raise BadRequestError(f"the job has several files for {file.setting}; it takes one")
        if not re.fullmatch(r"([0-9a-f]{64})?", file.sha256):
            raise BadRequestError(f"sha256 is {show(file.sha256)}; it must be 64 hexadecimal digits")
