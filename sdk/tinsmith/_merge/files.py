"""A base model's files: finding them, and copying all but the weights with as few changes as possible.

transformers would write them anew in a form that its earlier versions, and the servers built on those, misread.
"""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
TOKENIZER_FILES = ["tokenizer*.json", "vocab*", "merges.txt", "*.model", "*.model.v?", "*.tiktoken", "tekken.json"]
KEPT_FILES = [CONFIG_NAME, GENERATION_CONFIG_NAME, *TOKENIZER_FILES, "*token*.json", "*processor*.json"]
KEPT_FILES += ["chat_template.*", MORE_TEMPLATES, "LICENSE*", "NOTICE*"]
KEPT_FILES += ["*.py"]  # A config's `auto_map` may refer to them. They are copied, and never run.


class BaseFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        """Downloads those of a hub model. Raises `OSError` or `ValueError` if there is no such model."""
        self.name, self._revision = name, revision
        self.folder = self._fetch([*KEPT_FILES, "*.safetensors.index.json"])
        self.config = _read(self.folder / CONFIG_NAME)
        single = not (self.folder / SAFE_WEIGHTS_INDEX_NAME).exists() or (self.folder / SAFE_WEIGHTS_NAME).exists()
        first = self.config.get("transformers_weights") or (SAFE_WEIGHTS_NAME if single else SAFE_WEIGHTS_INDEX_NAME)
        self.index: str | None = first if first.endswith(".index.json") else None
        self.weights: list[str] = [first]
        if self.index:
            self.weights = sorted(set(_read(self.folder / self.index).get("weight_map", {}).values()))
        # The merged model's files get the same names.
        if outside := [file for file in (first, *self.weights) if Path(file).name != file]:
            raise ValueError(f"its weights file {outside[0]} is not in its folder")
        self._fetch(self.weights)

    def copy_to(self, folder: Path) -> None:
        for file in {file for pattern in KEPT_FILES for file in self.folder.glob(pattern) if file.is_file()}:
            (copy := folder / file.relative_to(self.folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        if not any(file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)):
            logging.getLogger("tinsmith").warning("%s has no tokenizer, so the merged model has none", self.name)

    def _fetch(self, patterns: list[str]) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        return Path(snapshot_download(self.name, revision=self._revision, allow_patterns=patterns))


def set_config(folder: Path, dtype: str, untie: bool, changes: dict[str, Any]) -> None:
    config = _read(folder / CONFIG_NAME)
    _set_precision(config, dtype)
    if untie:
        for part in (config, config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
    write_json(folder / CONFIG_NAME, config | changes)


def set_template(folder: Path, template: str) -> None:
    """Replace the chat template in every place where some program looks for it."""
    (folder / TEMPLATE).write_text(template, encoding="utf-8")
    for named in list(folder.glob(MORE_TEMPLATES)):
        shutil.rmtree(named.parent, ignore_errors=True)
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        if (file := folder / name).exists() and (settings := _read(file)).get("chat_template", template) != template:
            write_json(file, settings | {"chat_template": template})


def add_end_tokens(folder: Path, end_tokens: Sequence[int]) -> None:
    if (file := folder / GENERATION_CONFIG_NAME).exists():
        settings = _read(file)
    else:  # Once there is such a file, the config's tokens are no longer read.
        config = _read(folder / CONFIG_NAME)
        stated = [*(config.get("text_config") or {}).items(), *config.items()]
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {name: value for name, value in stated if name in names and value is not None}
    own = settings.get("eos_token_id")
    own = [own] if isinstance(own, int) else list(own or ())
    if more := [token for token in end_tokens if token not in own]:
        write_json(file, settings | {"eos_token_id": own + more})


def write_json(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _set_precision(config: dict[str, Any], dtype: str) -> None:
    config.pop("quantization_config", None)
    for name, value in config.items():
        if name in ("dtype", "torch_dtype") and value:
            config[name] = dtype
        elif isinstance(value, dict):
            _set_precision(value, dtype)


def _read(file: Path) -> dict[str, Any]:
    if not isinstance(settings := json.loads(file.read_bytes()), dict):
        raise ValueError(f"{file} does not hold a JSON object")
    return settings
