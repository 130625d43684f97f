"""Reads a model and its tokenizer from the Hugging Face hub or a folder, without remote code or pickles."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, modeling_utils

from .config import EngineConfig
from .errors import EngineError
from .sharded.shards import Shards


def load_model(name: str, config: EngineConfig, shards: Shards | None = None) -> Any:
    """With `shards`, only this rank's part of each weight is kept."""
    options = {"dtype": config.pick_dtype(), "attn_implementation": "eager", "use_safetensors": True}
    with _found(name), _without_mapping():
        if shards is None:
            model: Any = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options)
        else:
            model = _load_part(name, shards, options)
    return model.to(config.pick_device())


def outline_model(name: str) -> Any:
    """The model without its weights, from its config alone."""
    with _found(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation="eager")


def _load_part(name: str, shards: Shards, options: dict[str, Any]) -> Any:
    """`from_pretrained` builds a model and fills it in one call, so a subclass places the weights in between."""
    stock: Any = type(outline := outline_model(name))

    def post_init(model: Any) -> None:
        stock.post_init(model)
        shards.place(model)

    placing: Any = type(stock.__name__, (stock,), {"post_init": post_init, "__module__": stock.__module__})
    hook: Any = shards.distribute  # torch documents that a hook may return a replacement, but does not type it.
    with _one_weight_at_a_time(), register_module_parameter_registration_hook(hook):
        model = placing.from_pretrained(name, config=outline.config, **options)
    model.__class__ = stock
    shards.take_over(model)
    return model


@contextmanager
def _found(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise EngineError(f"there is no such folder, and loading it from the hub failed: {error}") from error


@contextmanager
def _one_weight_at_a_time() -> Iterator[None]:
    """By default, threads read ahead without bound."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    before, os.environ[name] = os.environ.get(name, "0"), "1"
    try:
        yield
    finally:
        os.environ[name] = before


@contextmanager
def _without_mapping() -> Iterator[None]:
    """A mapped file stays in memory beside the weights until all are read, and transformers has no option for that."""
    names, stock = vars(modeling_utils), vars(modeling_utils)["safe_open"]

    def open_for_reading(*args: Any, **options: Any) -> Any:
        return stock(*args, **options | ({"backend": "pread"} if "backend" in options else {}))

    names["safe_open"] = open_for_reading
    try:
        yield
    finally:
        names["safe_open"] = stock


def load_tokenizer(name: str) -> Any:
    """A model without a tokenizer still trains and samples token ids."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    # Given no files, transformers builds a tokenizer that has only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None
