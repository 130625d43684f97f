"""Loads a worker's base model, and publishes its identity, limits, layer shapes and tokenizer to the service."""

import asyncio
import copy
import json
import logging
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from tinsmith.chat import Renderer
from tinsmith.errors import BadRequestError, TinsmithError
from tinsmith.v1.service_pb2 import GetTokenizerResponse
from tinsmith_store.blobs import DamagedBlobError
from tinsmith_store.database import Database
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.process.settings import EngineSettings
from tinsmith_store.store import Store
from tinsmith_store.tables import Model
from tinsmith_store.workers import identities

from .capacity.neighbours import Neighbour
from .engine import Engine, EngineConfig, EngineError
from .engine.lora.stacks import is_expert_stack, stack_layout
from .engine_thread import EngineThread
from .identity.parts import Files, differences, identify
from .ranks.team import Team

logger = logging.getLogger(__name__)

OUTLAST_SECONDS = 0.25

SITE_FIELDS = ("name", "part", "inputs", "outputs", "experts", "in_new_runs")
VERSION = 2

Choices = dict[str, dict[str, str]]
"""`EngineConfig.kernel_choices`. They stay with the model, so that any worker's replay has the same kernels."""


class LoadError(TinsmithError):
    pass


async def load_and_publish(
    team: Team, thread: EngineThread, store: Store, name: str, beside: Mapping[str, EngineSettings] | None = None
) -> str:
    """Returns the id of the model's identity. The workers `beside` it keep the memory that they need."""
    db, read_row = store.db, partial(store.db.call, identities.read_model, store.db, name)
    before = await retry_on_outage(read_row)
    choices = (before.anatomy or {}).get("kernel_choices", {}) if before else {}
    neighbours = [await _neighbour(db, *each) for each in (beside or {}).items()]
    try:
        found = await _load(team, thread, name, before.identity if before else None, choices, neighbours)
        facts = await thread.call(_facts, thread.engine, found["config"], choices)
    except Exception as error:
        raise LoadError(f"{type(error).__name__}: {error}") from None
    if before is None:  # The APIs use a new model's row as soon as it exists, so store the tokenizer first.
        facts["tokenizer_blob"] = await _store_tokenizer(store, thread.engine, found, None)
    identity = await retry_on_outage(
        lambda: db.call(identities.claim, db, name, found, differences, team.settings.accept_base, facts)
    )
    await _outlast(db, identity["leaving"])
    if before is not None:
        facts["tokenizer_blob"] = await _store_tokenizer(store, thread.engine, found, await retry_on_outage(read_row))
    replaces = before and before.identity and before.identity["id"] != identity["id"]
    # A train-only worker has no KV cache, so keep the context length that a sampling worker published.
    if not team.samples and not replaces:
        del facts["context_length"]
    await retry_on_outage(lambda: db.call(identities.publish, db, name, identity, facts))
    model, at = thread.engine.model, "".join(f" at revision {each}" for each in found["revisions"])
    logger.info("%s is loaded on %s in %s, with the identity %s%s", name, model.device, model.dtype, identity["id"], at)
    return str(identity["id"])


async def _neighbour(db: Database, name: str, settings: EngineSettings) -> Neighbour:
    model = await retry_on_outage(lambda: db.call(identities.read_model, db, name))
    return Neighbour(name, settings, identities.pinned_revision(model.identity if model else None))


async def _load(
    team: Team,
    thread: EngineThread,
    name: str,
    recorded: dict[str, Any] | None,
    choices: Choices,
    neighbours: Sequence[Neighbour],
) -> dict[str, Any]:
    """Load the model into the engine thread, and return its identity."""
    revision = team.settings.revision_of(name) or identities.pinned_revision(recorded)
    config, grid = await thread.call(team.prepare, name, revision, neighbours, choices)
    if grid:
        logger.info("%s is loading on %s", name, grid.layout)
    files, weights = await thread.call(team.survey, name, config.revision, recorded)
    await thread.load(lambda: grid.load(name, config) if grid else Engine.load(name, config))
    if await thread.call(Files.read, name, config.revision) != files:
        raise EngineError("its files changed while they were read; start again once they are whole")
    return await thread.call(identify, files, weights, thread.engine.tokenizer, config.revision, config.quantize)


async def _outlast(db: Database, workers: list[str]) -> None:
    told = None
    while workers and (present := await retry_on_outage(lambda: db.call(identities.see_off, db, workers))):
        if present != told:
            logger.info("waiting for the workers of the model before to drain: %s", ", ".join(told := present))
        await asyncio.sleep(OUTLAST_SECONDS)


def _facts(engine: Engine, config_text: str, choices: Choices) -> dict[str, Any]:
    if engine.kernels.choices.made and not engine.model.shards:
        device = EngineConfig(str(engine.model.device)).device_name()
        choices = choices | {device: engine.kernels.choices.made | choices.get(device, {})}
    recorded = engine.model.routing.recorded
    about = {"kernel_choices": choices, "expert_bytes": recorded.token_bytes if recorded else 0}
    return {
        "vocab_size": engine.model.vocab_size,
        "context_length": engine.context_length,
        "training_length": engine.training_length,
        "anatomy": describe_anatomy(engine, config_text) | about,
        "end_tokens": json.dumps(_end_tokens(engine.tokenizer)),
    }


async def _store_tokenizer(store: Store, engine: Engine, found: dict[str, Any], before: Model | None) -> str | None:
    """Return the tokenizer's blob key. An unchanged tokenizer is not written again, since the disk may be full."""

    def attempt() -> str:
        if before and before.tokenizer_blob:
            with suppress(DamagedBlobError):
                stored = GetTokenizerResponse.FromString(store.blobs.get(before.tokenizer_blob))
                same_files = (before.identity or {}).get("published_files") == found["tokenizer_files"]
                if same_files or stored == _tokenizer_files(engine):
                    return before.tokenizer_blob
        return store.blobs.put("tokenizer", _tokenizer_files(engine).SerializeToString())

    return None if engine.tokenizer is None else await retry_on_outage(lambda: asyncio.to_thread(attempt))


def _tokenizer_files(engine: Engine) -> GetTokenizerResponse:
    with tempfile.TemporaryDirectory() as folder:
        engine.tokenizer.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return GetTokenizerResponse(files={path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})


def _end_tokens(tokenizer: Any) -> list[int]:
    """The tokens that end a turn in the chat template. A base model's generation config often lacks them."""
    try:
        return Renderer(tokenizer).end_tokens if tokenizer and tokenizer.chat_template else []
    except BadRequestError as error:
        logger.warning("chats will be refused: %s", error)
        return []


def describe_anatomy(engine: Engine, config_text: str = "{}") -> dict[str, Any]:
    """`config_text` is the checkpoint's config.json, of which the engine may have loaded only the text model."""
    stock, tables = engine.model.stock, engine.describe_tables()
    embedding, unembedding = tables.values()
    try:
        naming = _naming(engine, _own_outline(stock, json.loads(config_text)))
    except Exception as error:  # A tower can need a package that the text model does not, and that can still be served.
        naming = {"unknown": f"its worker cannot build the checkpoint's own class ({type(error).__name__}: {error})"}
        logger.warning("adapters cannot be exported or imported, since %s", naming["unknown"])
    return {
        "version": VERSION,
        "model_type": stock.config.model_type,
        "sites": [{field: getattr(site, field) for field in SITE_FIELDS} for site in engine.sites],
        "tables": tables,
        "tied": bool(getattr(stock.config, "tie_word_embeddings", False)) and embedding == unembedding,
        # Our layers have replaced any Conv1D by now, so check whether the model's module imports that class.
        "conv1d": hasattr(sys.modules[type(stock).__module__], "Conv1D"),
        "naming": naming,
    }


def _own_outline(stock: Any, settings: dict[str, Any]) -> Any:
    """The checkpoint's own class without weights. That is a wrapper if the engine loaded a part of the checkpoint."""
    is_part = "text_config" in settings and not _is_multimodal(stock)
    with torch.device("meta"):
        if not is_part or type(stock).__name__ in (settings.get("architectures") or ()):
            return type(stock)._from_config(copy.deepcopy(stock.config), attn_implementation="eager")
        config = transformers.AutoConfig.for_model(**settings)
        return transformers.AutoModelForMultimodalLM.from_config(config, attn_implementation="eager")


def _naming(engine: Engine, own: Any) -> dict[str, Any]:
    """The service's `Naming`. The engine's class and the checkpoint's differ only in where they keep the same parts."""
    ours, theirs = _decoder_and_unembedding(engine.model.stock), _decoder_and_unembedding(own)
    naming: dict[str, Any] = {
        "model_class": type(own).__name__,
        "in_own_class": dict(zip(ours, theirs, strict=True)) if ours != theirs else {},
        "in_text_class": dict(zip(ours, ("model", "lm_head"), strict=True)) if _is_multimodal(own) else {},
    }
    if stack := next(filter(is_expert_stack, own.modules()), None):
        layout = stack_layout(stack)
        naming["interleaved"] = layout.gated and not layout.halves
        naming["swapped"] = layout.transposed != getattr(stack, "is_transposed", False)  # PEFT goes by the attribute.
    return naming


def _is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def _decoder_and_unembedding(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]
