"""Parses adapter_config.json. Refuses, by name, any option that would make PEFT compute more than a plain LoRA."""

import math
import re
from dataclasses import dataclass
from typing import Any

import pydantic_core

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show

from ..validation.checks import check_text, in_range
from ..validation.training import MAX_RANK
from .to_peft import CONFIG

MAX_CONFIG_BYTES = 1 << 20
MAX_PATTERNS = 1000

_READ = {"peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora"}
_READ |= {"rank_pattern", "alpha_pattern", "target_parameters", "bias", "init_lora_weights"}
_WITHOUT_EFFECT = {
    # The tensors' names and shapes already give this information.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These only describe how the adapter was made or is run.
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config", "eva_config"),
    # PEFT always writes these, and reads them only for options that are refused.
    *("megatron_core", "qalora_group_size"),
}
_FEATURES = {
    "use_dora": "DoRA",
    "lora_bias": "trained biases",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
    "ensure_weight_tying": "LoRA on the input embedding",
}
_HEADS = ("score", "classifier", "pre_classifier")
"""PEFT lists all of these in `modules_to_save` for any classifier."""
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
# The keys of rank_pattern and alpha_pattern are regular expressions. Only simple ones are allowed, since others could
# take very long to match.
_SIMPLE_PATTERN = re.compile(r"\^?(\.\*)?([\w.]|\\\.){1,200}\$?", re.ASCII)

Patterns = list[tuple[re.Pattern[str], Any]]


@dataclass(frozen=True)
class PeftConfig:
    base_model: str
    revision: str
    rank: int
    alpha: float
    rslora: bool
    ranks: Patterns
    alphas: Patterns
    target_parameters: list[str]
    scalar_head: bool

    @property
    def largest_rank(self) -> int:
        return max([self.rank, *(rank for _, rank in self.ranks)])

    @property
    def scale(self) -> float:
        """Of the layers that no pattern names."""
        return self._scale(self.rank, self.alpha)

    def rank_and_scale(self, site: str) -> tuple[int, float]:
        rank, alpha = (
            next((value for pattern, value in patterns if pattern.match(site)), default)
            for patterns, default in ((self.ranks, self.rank), (self.alphas, self.alpha))
        )
        return int(rank), self._scale(rank, alpha)

    def _scale(self, rank: float, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if self.rslora else rank)


def parse_config(text: str) -> PeftConfig:
    in_range(f"the size of {CONFIG} in bytes", len(text.encode()), 1, MAX_CONFIG_BYTES)
    try:
        config = pydantic_core.from_json(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise BadRequestError(f"{CONFIG} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise BadRequestError(f"{CONFIG} holds {show(config)}; it must hold a JSON object")
    _refuse_features(config)
    parameters = _optional(config, "target_parameters", list)
    if not all(isinstance(each, str) for each in parameters):
        raise _refusal("target_parameters", parameters, "it must be a list of names")
    check_text("base_model_name_or_path", base_model := _optional(config, "base_model_name_or_path", str))
    return PeftConfig(
        base_model,
        _optional(config, "revision", str),
        _number("r", config.get("r"), whole=True),
        _number("lora_alpha", config.get("lora_alpha"), whole=False),
        _optional(config, "use_rslora", bool),
        _patterns(config, "rank_pattern", whole=True),
        _patterns(config, "alpha_pattern", whole=False),
        parameters,
        config.get("task_type") == "SEQ_CLS",
    )


def _refuse_features(config: dict[str, Any]) -> None:
    # PEFT always writes peft_type, but Tinker's own files may leave it out.
    if config.get("peft_type", "LORA") != "LORA":
        raise _refusal("peft_type", config["peft_type"], "only LORA adapters can be imported")
    if config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS"):
        raise _refusal("task_type", config["task_type"], "only CAUSAL_LM and SEQ_CLS adapters can be imported")
    if config.get("bias") not in (None, "none"):
        raise _refusal("bias", config["bias"], "this service does not offer trained biases")
    if (init := config.get("init_lora_weights")) not in _PLAIN_INITS:
        advice = "save it with PEFT's path_initial_model_for_weight_conversion, which makes it a plain LoRA"
        raise _refusal("init_lora_weights", init, f"such an adapter may need changed base weights; {advice}")
    for key, value in config.items():
        unset = value is None or value is False or value in ([], {})
        if key == "modules_to_save" and config.get("task_type") == "SEQ_CLS" and isinstance(value, list):
            unset = all(name in _HEADS for name in value)
        if not (unset or key in _READ or key in _WITHOUT_EFFECT):
            reason = f"does not offer {_FEATURES[key]}" if key in _FEATURES else "does not know that option"
            raise _refusal(show(key).strip("'"), value, f"this service {reason}")


def _optional(config: dict[str, Any], key: str, kind: type) -> Any:
    if (value := config.get(key)) is not None and not isinstance(value, kind):
        raise _refusal(key, value, f"it must be a {kind.__name__} or null")
    return kind() if value is None else value


def _number(key: str, value: Any, whole: bool) -> Any:
    limit = MAX_RANK if whole else 1_000_000
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value <= limit:
        raise _refusal(key, value, f"it must be a {'whole ' * whole}number above 0 and at most {limit}")
    return value


def _patterns(config: dict[str, Any], key: str, whole: bool) -> Patterns:
    patterns = _optional(config, key, dict)
    in_range(f"the number of entries in {key}", len(patterns), 0, MAX_PATTERNS)
    for pattern in patterns:
        if not _SIMPLE_PATTERN.fullmatch(pattern):
            raise _refusal(f"a key of {key}", pattern, "it must be a layer's name or the end of one")
        if "unembed_tokens" in pattern:
            raise _refusal(f"a key of {key}", pattern, "name that layer as the base model does, such as lm_head")
    return [(re.compile(rf"(.*\.)?({name})$"), _number(f"{key}[{name}]", n, whole)) for name, n in patterns.items()]


def _refusal(key: str, value: object, reason: str) -> BadRequestError:
    return BadRequestError(f"in {CONFIG}, {key} is {show(value)}: {reason}")
