"""The parts of a model's identity, and how two identities are compared.

Different versions of transformers parse the same file differently, and write different files for the same model. So a
part counts as unchanged if either its files or their parsed contents match.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from ..engine.model.loading import weight_files
from .weights import digest_weights, stamp_weights

ID_DIGITS = 8
NAMED_SETTINGS = 5

_TOKENIZER_FILES = ["*token*.json", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "chat_template.*"]
_TOKENIZER_FILES += ["additional_chat_templates/*"]
_WITHOUT_EFFECT = {*PreTrainedConfig().to_dict(), "torch_dtype", "use_cache", "initializer_range", "auto_map"}
_WITHOUT_EFFECT |= {"transformers_weights", "transformers.js_config", "task_specific_params", "pretraining_tp"}
_WITHOUT_EFFECT -= {"model_type", "tie_word_embeddings"}
_ENDINGS_WITHOUT_EFFECT = ("_token_id", "dropout", "pdrop")


@dataclass(frozen=True)
class Files:
    """A model's files at one moment."""

    weights: Sequence[Path]
    stamp: str
    config: str
    """The text of config.json."""
    tokenizer: str

    @classmethod
    def read(cls, name: str, revision: str | None) -> "Files":
        config, weights = weight_files(name, revision)
        # For a hub model, use the commit: which of its files are in the cache depends on earlier downloads.
        tokenizer = revision or _digest_files(config.parent, _TOKENIZER_FILES)
        return cls(weights, stamp_weights(weights, revision), config.read_text(encoding="utf-8"), tokenizer)

    def digest(self, recorded: dict[str, Any] | None) -> str:
        """The digest of the weights. It is taken from `recorded` if a worker has already hashed these same files."""
        if recorded and self.stamp in recorded["stamps"]:
            return str(recorded["weights"])
        return digest_weights(self.weights)


def identify(
    files: Files, weights: str, tokenizer: Any, revision: str | None, quantize: str | None = None
) -> dict[str, Any]:
    """Build the identity in the form that `Model.identity` stores."""
    return {
        "id": _digest([weights, files.config, files.tokenizer, *filter(None, [quantize])])[:ID_DIGITS],
        "weights": weights,
        "quantize": quantize,
        "stamps": [files.stamp],
        "config": files.config,
        "tokenizer_files": files.tokenizer,
        "tokenizer": None if tokenizer is None else _digest(_rules(tokenizer)),
        "chat_template": None if tokenizer is None else _digest(tokenizer.chat_template),
        "revisions": [revision] if revision else [],
    }


def differences(recorded: dict[str, Any], found: dict[str, Any]) -> list[str]:
    """Describe how `found` differs from `recorded`.

    Gaining a tokenizer is no difference, since the model took only token ids before.
    """
    differing = ["its weights"] if recorded["weights"] != found["weights"] else []
    if (before := recorded.get("quantize")) != (now := found.get("quantize")):
        differing.append(f"its quantization (--quantize is {now or 'unset'}, not {before or 'unset'})")
    if settings := differing_settings(recorded["config"], found["config"]):
        differing.append(f"its config ({settings})")
    if recorded["tokenizer"] and not found["tokenizer"]:
        differing.append("its tokenizer (none can be loaded)")
    elif recorded["tokenizer"] and recorded["tokenizer_files"] != found["tokenizer_files"]:
        parts = ("tokenizer", "chat_template")
        differing += [f"its {part.replace('_', ' ')}" for part in parts if recorded[part] != found[part]]
    return differing


def differing_settings(first: str, second: str) -> str:
    """Describe the settings in which two config.json texts differ. Both are parsed by the installed transformers."""
    if first == second:
        return ""
    before, now = _settings(first), _settings(second)
    names = [name for name in sorted(before | now) if before.get(name) != now.get(name)]
    told = [f"{name} is {now.get(name, 'unset')}, not {before.get(name, 'unset')}" for name in names[:NAMED_SETTINGS]]
    return "; ".join(told + ["and more"] * (len(names) > NAMED_SETTINGS))


def _settings(text: str) -> dict[str, str]:
    config = json.loads(text)
    try:
        config = AutoConfig.for_model(**config).to_dict()
    except Exception:  # transformers can reject a config with any error. Compare the raw JSON then.
        config = json.loads(text)
    return _flat(config, "")


def _flat(config: dict[str, Any], prefix: str) -> dict[str, str]:
    flat: dict[str, str] = {}
    for name, value in config.items():
        if value is None or name in _WITHOUT_EFFECT or str(name).endswith(_ENDINGS_WITHOUT_EFFECT):
            continue
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            whole = isinstance(value, float) and value.is_integer()
            flat[f"{prefix}{name}"] = json.dumps(int(value) if whole else value, default=str)
    return flat


def _rules(tokenizer: Any) -> list[Any]:
    """The parts of a tokenizer that determine how text is encoded, and its BOS and EOS tokens."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
    added = {token["id"]: token["content"] for token in rules.get("added_tokens", ())}
    steps = [rules.get(step) for step in ("normalizer", "pre_tokenizer", "model")]
    return [*steps, added, tokenizer.encode(""), tokenizer.bos_token_id, tokenizer.eos_token_id]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _digest_files(folder: Path, patterns: Sequence[str]) -> str:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return _digest({path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths})
