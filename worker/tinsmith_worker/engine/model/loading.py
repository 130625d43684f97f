"""Reads a model and its tokenizer from the Hugging Face hub or a folder, without remote code or pickles."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files
from transformers.utils.peft_utils import find_adapter_config_file

from tinsmith.protocol.packing import Packing, PackingError

from ..config import EngineConfig
from ..errors import EngineError
from ..layers.quantized import BYTES_PER_VALUE, library
from .fsdp import ShardedBase
from .placement import Placement
from .shards import Shards
from .towers import drop_towers

NAMED_WEIGHTS = 3


def find_commit(name: str, revision: str | None) -> str | None:
    """The commit that a hub model's revision currently points to, or None for a folder."""
    return None if Path(name).is_dir() else _config_file(name, revision).parent.name


def weight_files(name: str, revision: str | None) -> tuple[Path, list[Path]]:
    """The config, and the files that `load_model` reads. Those of a hub model are downloaded."""
    config = _config_file(name, revision)
    own = _read_json(config).get("transformers_weights")
    with _found(name, revision):
        for candidate in [own] if own else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]:
            if file := cached_file(name, candidate, revision=revision, _raise_exceptions_for_missing_entries=False):
                sharded = candidate.endswith(".index.json")
                files = get_checkpoint_shard_files(name, file, revision=revision)[0] if sharded else [file]
                return config, [Path(each) for each in files]
        raise OSError(f"{name} has no {own or SAFE_WEIGHTS_NAME}, or it cannot be fetched")


def _config_file(name: str, revision: str | None) -> Path:
    with _found(name, revision):
        if adapter := find_adapter_config_file(name, revision=revision):
            base = _read_json(Path(adapter)).get("base_model_name_or_path") or "its base model"
            raise EngineError(
                f"it holds a PEFT adapter, which a base model cannot have. Serve {base} and import the adapter with "
                "`tinsmith checkpoint import`, or serve a folder without adapter_config.json"
            )
        if (file := cached_file(name, CONFIG_NAME, revision=revision)) is None:
            raise OSError(f"{name} has no {CONFIG_NAME}")
    return Path(file)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (ValueError, TypeError) as error:
        raise EngineError(f"{file} does not hold a JSON object: {error}") from None


def load_model(name: str, config: EngineConfig, shards: Shards | None = None, base: ShardedBase | None = None) -> Any:
    """With `shards` or `base`, only this rank's part of each weight is kept."""
    require_quantizer(config.quantize)
    outline, dtype = outline_model(name, config.revision), config.pick_dtype()
    config_file, files = weight_files(name, config.revision)
    with _unread_weights(files) as weights, _unpackable():
        options = {
            "config": outline.config,
            "state_dict": Packing.of(_read_json(config_file)).unpack(weights, dtype),
            "generation_config": _generation_config(name, config.revision, config_file),
            "dtype": dtype,
            "attn_implementation": "eager",
        }
        model = _load_placed(type(outline), Placement(config, shards, base), options)
    for module in model.modules():
        for leaf, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, leaf, buffer.to(config.pick_device()))
    if base:
        base.take_over(model)
    if shards:
        shards.take_over(model)
    return model


def require_quantizer(kind: str | None) -> None:
    if kind not in (None, *BYTES_PER_VALUE):
        raise EngineError(f"quantize is {kind!r}, not one of {', '.join(BYTES_PER_VALUE)}")
    if kind:
        library()


def outline_model(name: str, revision: str | None = None) -> Any:
    """The model as `load_model` builds it but without its weights, from its config alone."""
    with _unpackable():
        packing = Packing.of(_read_json(_config_file(name, revision)))
    with _found(name, revision):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    _forget_quantization(config)
    auto: Any = AutoModelForCausalLM
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING or config.is_encoder_decoder:
            raise EngineError(f"it is of type {config.model_type}, which is not a causal language model")
        auto = AutoModelForMultimodalLM
    # The dtype says what holds the weights exactly, and a product of an FP8 value and its scale needs float32.
    dtype = torch.float32 if packing.method == "fp8" else config.dtype
    with torch.device("meta"):
        outline = auto.from_config(config, dtype=dtype, trust_remote_code=False, attn_implementation="eager")
    drop_towers(outline)
    return outline


def _forget_quantization(config: PreTrainedConfig) -> None:
    vars(config).pop("quantization_config", None)
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            _forget_quantization(value)


def _load_placed(stock: Any, placement: Placement, options: dict[str, Any]) -> Any:
    """`from_pretrained` builds and fills a model in one call, so a subclass makes the plan in between."""

    def build(model: Any, config: Any) -> None:
        stock.__init__(model, config)
        drop_towers(model)
        placement.plan(model)

    placing: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    hook: Any = placement  # torch documents that a hook may return a replacement, but does not type it.
    with _one_weight_at_a_time(), register_module_parameter_registration_hook(hook):
        # Unless told not to, transformers replaces layers with kernels that it fetches from the hub.
        model, report = placing.from_pretrained(
            None, **options, use_kernels=False, output_loading_info=True, ignore_mismatched_sizes=True
        )
    model.__class__ = stock
    # transformers gives random values to these.
    misfits = [f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in report["mismatched_keys"]]
    for problem, names in [("do not fit its config", misfits), ("are not in its files", report["missing_keys"])]:
        if names:
            named = "; ".join(sorted(names)[:NAMED_WEIGHTS] + ["and more"] * (len(names) > NAMED_WEIGHTS))
            raise EngineError(f"{len(names)} of its weights {problem}: {named}")
    return model


@contextmanager
def _unread_weights(files: list[Path]) -> Iterator[dict[str, Any]]:
    """A state dict of safetensors slices, each of which is read from its file only when transformers needs it.

    Given a model's name, transformers would map the files, and a mapped file stays in memory beside the weights until
    all are read. Its `disable_mmap` option is no better, since it reads all files into memory first.
    """
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(file, "pt", backend="pread")) for file in files]
        yield {key: file.get_slice(key) for file in opened for key in file.keys()}  # noqa: SIM118


def _generation_config(name: str, revision: str | None, config_file: Path) -> Any:
    """The model's generation config, which can name more stop tokens than config.json does."""
    try:
        return GenerationConfig.from_pretrained(name, revision=revision or "main")
    except OSError:
        return GenerationConfig.from_model_config(_read_json(config_file))


@contextmanager
def _found(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if Path(name).is_dir():
            raise
        what = f"its revision {revision}" if revision else "it"
        raise EngineError(f"there is no such folder, and loading {what} from the hub failed: {error}") from error


@contextmanager
def _unpackable() -> Iterator[None]:
    try:
        yield
    except PackingError as error:
        raise EngineError(str(error)) from None


@contextmanager
def _one_weight_at_a_time() -> Iterator[None]:
    """Turn off transformers' asynchronous loading, whose threads read ahead without bound."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    before, os.environ[name] = os.environ.get(name, "0"), "1"
    try:
        yield
    finally:
        os.environ[name] = before


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """A model without a tokenizer still trains and samples token ids."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    # Given no files, transformers builds a tokenizer that has only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None
