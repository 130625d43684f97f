"""The model card of an export. Cards get published, so every text from a run passes through `_public`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .._transport.connection import Connection
from ..errors import NotFoundError
from ..protocol.wire import CheckpointPath, is_checkpoint, unpack_json
from ..v1 import runs_pb2, service_pb2
from ._logs import read_metrics

Library = Literal["peft", "transformers", "gguf"]
LEFT_OUT = "(left out)"
MAX_CHARACTERS = 200

_KINDS = {
    "peft": "a LoRA adapter for {}, in PEFT's format",
    "transformers": "{} with a LoRA adapter merged into its weights",
    "gguf": "{} with a LoRA adapter merged into its weights, as a GGUF file for llama.cpp and Ollama",
}
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_PATH = re.compile(r"(?:[~.]*[/\\]|[A-Za-z]:[/\\]).*|\S*[/\\]\S*")
_PRIVATE_NAME = re.compile(r"(?:^|[\W_])(?:(?:api)?key|secret|token|password|auth|url|host|address)(?:$|[\W_])", re.I)
_PRIVATE_TEXT = re.compile(
    r"[\\@]|/\S|\w:\d|\d+(?:\.\d+){3}"  # Paths and addresses.
    r"|\b(?:sk|hf|tml|ghp)[-_]\S{8}|[A-Za-z0-9]{24}"  # Keys.
    r"|(?i:key|secret|token|password)\s*[=:]|Bearer\s"
)


@dataclass(frozen=True)
class ModelCard:
    checkpoint: runs_pb2.Checkpoint
    """Its record is empty if it was imported, or is another tenant's."""
    base_names: Sequence[str]
    """The base model's names on this machine and in the service."""
    revision: str
    held_out: Mapping[str, tuple[int, float]]
    """Each metric's step and value."""

    def markdown(self, library: Library, dtype: str) -> str:
        record, lora = self.checkpoint.record, self.checkpoint.lora
        front: dict[str, object] = {"library_name": library, "tags": self._tags(library)}
        front["pipeline_tag"] = "text-classification" if lora.scalar_head else "text-generation"
        if self._hub_name:
            front |= {
                "base_model": self._hub_name,
                "base_model_relation": "adapter" if library == "peft" else "finetune",
            }
        parts = {"attention": lora.train_attn, "MLP": lora.train_mlp, "unembedding": lora.train_unembed}
        facts = {
            "Base model": self._base,
            "Base revision": self.revision if self._hub_name else "",
            "Method": _public(record.recipe),
            "Role": _public(record.role),
            "Checkpoint": _public(CheckpointPath.parse(self.checkpoint.path).name),
            "LoRA rank": lora.rank,
            "LoRA rank of experts": lora.expert_rank,
            "LoRA alpha": f"{lora.alpha:g}",
            "Trained parts": ", ".join([name for name, on in parts.items() if on] + ["scalar head"] * lora.scalar_head),
            "Precision": dtype,
            "Data fingerprint": record.data_fingerprint if record.data_fingerprint.isalnum() else "",
        }
        metrics = [
            [_code(_public(name.removeprefix("eval/").replace("/", " "))), f"{value:.6g}", str(step)]
            for name, (step, value) in sorted(self.held_out.items())
        ]
        settings = _settings(unpack_json(record.settings) or {})
        blocks = [
            "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---"]),
            f"# {_code(_public(record.name) or f'{self._base}, fine-tuned')}",
            f"This is {_KINDS[library].format(_code(self._base))}. It was exported from Tinsmith.",
            *_table("Model", ["Property", "Value"], [[key, _code(str(each))] for key, each in facts.items() if each]),
            *_table("Held-out metrics of the run", ["Metric", "Value", "Step"], metrics),
            *_table("Settings", ["Setting", "Value"], [[_code(name), _code(value)] for name, value in settings]),
        ]
        return "\n\n".join(blocks) + "\n"

    def gguf_metadata(self, dtype: str) -> dict[str, str | list[str]]:
        """The whole card is in the file, which may travel alone."""
        owner, _, name = self._base.rpartition("/")
        about: dict[str, str | list[str]] = {
            "name": f"{name} fine-tuned",  # Not the run's: llama.cpp changes its tokenizer for some names.
            "basename": name,
            "finetune": _public(self.checkpoint.record.name),
            "description": self.markdown("gguf", dtype),
            "tags": self._tags("gguf"),
            "base_model.0.name": name,
            "base_model.0.organization": owner,
            "base_model.0.version": self.revision if owner else "",
            "base_model.0.repo_url": f"https://huggingface.co/{self._base}" if owner else "",
        }
        return {f"general.{key}": value for key, value in about.items() if value}

    @property
    def _hub_name(self) -> str:
        return next(filter(_is_hub_name, self.base_names), "")

    @property
    def _base(self) -> str:
        return self._hub_name or _public(self.base_names[0])

    def _tags(self, library: Library) -> list[str]:
        recipe = re.fullmatch(r"[a-z0-9_-]+", _public(self.checkpoint.record.recipe))
        return ["tinsmith", "lora", *([recipe[0]] if recipe else []), *["gguf"] * (library == "gguf")]


def read_held_out(connection: Connection, checkpoint: runs_pb2.Checkpoint) -> dict[str, tuple[int, float]]:
    """The run's latest values. For a recipe's checkpoint, which is named for its step, the latest up to that step."""
    where = CheckpointPath.parse(checkpoint.path)
    saved_at = re.fullmatch(r"(?:step|eval)-(\d+)", where.name)
    try:
        run = _run(connection, where)
        # PPO's results are copies without the critic's head, each in a run that has no metrics.
        if not run.held_out and run.record.role in ("result", "best") and is_checkpoint(run.user_metadata["from"]):
            run = _run(connection, CheckpointPath.parse(run.user_metadata["from"]))
        found = {}
        for metric in run.held_out:
            points = [(metric.step, metric.value)]
            if saved_at and metric.step > (last := int(saved_at[1])):
                history = read_metrics(connection, run.id, metric.name).get(metric.name, {})
                points = [point for point in history.items() if point[0] <= last]
            if points:
                found[metric.name] = max(points)
    except NotFoundError:  # The run was deleted, or is another tenant's.
        return {}
    return found


def _run(connection: Connection, of: CheckpointPath) -> runs_pb2.Run:
    return connection.call(connection.stub.GetRun, service_pb2.GetRunRequest(run_id=of.run_id)).run


def _settings(settings: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, str]]:
    for name, value in sorted(settings.items()):
        if isinstance(value, dict):
            yield from _settings(value, f"{within}{name}.")
        elif value not in (None, "", []):
            is_private = _PRIVATE_NAME.search(within + name) and not isinstance(value, bool | float)
            yield _public(within + name), LEFT_OUT if is_private else _shown(value)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    if isinstance(value, str):
        return _public(value)
    return LEFT_OUT if isinstance(value, dict) else json.dumps(value)


def _public(text: str) -> str:
    """A path keeps only its last part. A long text, or one that may hold a path, an address or a key, is left out."""
    if text.startswith(("tinsmith://", "tinker://")):
        return "(a checkpoint)"
    if "://" in text or len(text) > MAX_CHARACTERS:
        return LEFT_OUT
    if _PATH.fullmatch(text) and not _is_hub_name(text):
        text = re.split(r"[/\\]", text.rstrip("/\\"))[-1]
    return LEFT_OUT if _PRIVATE_TEXT.search(text.replace("/", " ") if _is_hub_name(text) else text) else text


def _is_hub_name(text: str) -> bool:
    """A relative path can look the same. Its first part is then a folder here, or its last has a file's suffix."""
    if not _HUB_NAME.fullmatch(text) or re.search(r"\.(?:[a-z]{2,}\d?)$", text):
        return False
    return not Path(text.partition("/")[0]).exists()


def _code(text: str) -> str:
    """A code span for a table's cell, in which no character is markup."""
    text = "".join(each if each.isprintable() else " " for each in text).replace("|", "\\|")
    if "`" not in text:
        return f"`{text or ' '}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", text))))
    return f"{fence} {text} {fence}"


def _table(title: str, header: list[str], rows: list[list[str]]) -> list[str]:
    lines = (f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    return [f"## {title}", "\n".join(lines)] if rows else []
