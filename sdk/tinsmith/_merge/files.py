"""A base model's files: finding them, and copying all but the weights with as few changes as possible.

transformers would write them anew in a form that its earlier versions, and the servers built on those, misread.
"""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..errors import BadRequestError

TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
TOKENIZER_FILES = ["tokenizer*.json", "vocab*", "merges.txt", "*.model", "*.model.v?", "*.tiktoken", "tekken.json"]
KEPT_FILES = [CONFIG_NAME, GENERATION_CONFIG_NAME, *TOKENIZER_FILES, "*token*.json", "*processor*.json"]
KEPT_FILES += ["chat_template.*", MORE_TEMPLATES, "LICENSE*", "NOTICE*"]
KEPT_FILES += ["*.py"]  # A config's `auto_map` may refer to them. They are copied, and never run.


class BaseFiles:
    def __init__(self, name: str, revision: str | None) -> None:
        """Downloads all of a hub model's but its weights."""
        self.name, self._revision = name, revision
        with self.loading():
            self.folder = self._fetch([*KEPT_FILES, "*.safetensors.index.json"])
            self.config = _read(self.folder / CONFIG_NAME)
            single = not (self.folder / SAFE_WEIGHTS_INDEX_NAME).exists() or (self.folder / SAFE_WEIGHTS_NAME).exists()
            usual = SAFE_WEIGHTS_NAME if single else SAFE_WEIGHTS_INDEX_NAME
            first = self.config.get("transformers_weights") or usual
            self.index: str | None = first if first.endswith(".index.json") else None
            self.weights: list[str] = [first]
            if self.index:
                self.weights = sorted(set(_read(self.folder / self.index).get("weight_map", {}).values()))
            # The merged model's files get the same names.
            if outside := [file for file in (first, *self.weights) if Path(file).name != file]:
                raise ValueError(f"its weights file {outside[0]} is not in its folder")

    @contextmanager
    def loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            at = f" at revision {self._revision}" if self._revision else ""
            raise BadRequestError(
                f"cannot load the base model {self.name}{at}; give its folder or hub name on this machine as "
                f"base_model (--base-model): {error}"
            ) from None

    def settings(self) -> Any:
        with self.loading():
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def open_weights(self, stack: ExitStack) -> dict[str, Any]:
        """Downloads those of a hub model."""
        with self.loading():
            self._fetch(self.weights)
            return {file: stack.enter_context(safe_open(self.folder / file, "pt")) for file in self.weights}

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
    (folder / TEMPLATE).write_text(template, encoding="utf-8", newline="")
    for named in list(folder.glob(MORE_TEMPLATES)):
        shutil.rmtree(named.parent, ignore_errors=True)
    for name in ("tokenizer_config.json", "processor_config.json", "chat_template.json"):
        if (file := folder / name).exists() and (settings := _read(file)).get("chat_template", template) != template:
            write_json(file, settings | {"chat_template": template})


def own_end_tokens(folder: Path) -> list[int]:
    own = _generation_settings(folder).get("eos_token_id")
    return [own] if isinstance(own, int) else list(own or ())


def add_end_tokens(folder: Path, end_tokens: Sequence[int]) -> None:
    own = own_end_tokens(folder)
    if more := [token for token in end_tokens if token not in own]:
        write_json(folder / GENERATION_CONFIG_NAME, _generation_settings(folder) | {"eos_token_id": own + more})


def write_json(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8", newline="")


def _generation_settings(folder: Path) -> dict[str, Any]:
    """Once there is a generation config, the config's tokens are no longer read."""
    if (file := folder / GENERATION_CONFIG_NAME).exists():
        return _read(file)
    config = _read(folder / CONFIG_NAME)
    stated = [*(config.get("text_config") or {}).items(), *config.items()]
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: value for name, value in stated if name in names and value is not None}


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
