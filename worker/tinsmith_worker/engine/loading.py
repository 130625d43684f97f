"""Reads a model and its tokenizer from the Hugging Face hub or a folder, without remote code or pickles."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, modeling_utils

from .config import EngineConfig
from .errors import EngineError


def load_model(name: str, config: EngineConfig) -> Any:
    try:
        with _without_mapping():
            model: Any = AutoModelForCausalLM.from_pretrained(
                name,
                dtype=config.pick_dtype(),
                attn_implementation="eager",
                trust_remote_code=False,
                use_safetensors=True,
            )
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise EngineError(f"there is no such folder, and loading it from the hub failed: {error}") from error
    return model.to(config.pick_device())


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
