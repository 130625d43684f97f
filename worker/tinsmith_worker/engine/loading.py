"""Reads a model and its tokenizer from the Hugging Face hub or a folder, without remote code or pickles."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from .config import EngineConfig
from .errors import EngineError


def load_model(name: str, config: EngineConfig) -> Any:
    try:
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


def load_tokenizer(name: str) -> Any:
    """A model without a tokenizer still trains and samples token ids."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    # Given no files, transformers builds a tokenizer that has only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None
