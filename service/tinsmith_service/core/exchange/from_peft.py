"""Converts an adapter's files to a stored state, in the format of the worker's `engine/lora/state_format.py`."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import safetensors

from tinsmith.errors import BadRequestError
from tinsmith.protocol.adapter_files import STATE_FORMAT, Site, write_header
from tinsmith.protocol.peft_names import HEAD, PREFIX, expert_wrappers
from tinsmith.protocol.wire import show
from tinsmith.v1 import runs_pb2

from ..catalog.anatomy import Anatomy
from ..validation.training import complete_lora
from . import stacks, tensors
from .peft_config import PeftConfig
from .tensors import FLOATS, TensorFile
from .to_peft import WEIGHTS

MAX_HEADER_BYTES = 4 << 20

_MATRIX = re.compile(r"(.+)\.lora_([AB])\.weight", re.DOTALL)
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")
_FEATURES = {
    "lora_embedding_": "LoRA on the input embedding",
    "lora_magnitude_vector": "DoRA",
    ".bias": "trained biases",
}


def largest_upload(config: PeftConfig, anatomy: Anatomy) -> int:
    """The largest valid upload in bytes: an adapter on every layer and a copy of both embeddings, all in float32."""
    matrices = [shape for site in anatomy.sites.values() for shape in site.shapes(config.largest_rank)]
    # Tinker's layout has a stack's A twice.
    matrices += [site.shapes(config.largest_rank)[0] for site in anatomy.sites.values() if site.experts]
    tables = [table.shape for table in anatomy.tables.values()]
    return (64 << 10) + sum(512 + 4 * math.prod(shape) for shape in [*matrices, *tables])


class _Target(NamedTuple):
    """What a module's name in an adapter stands for."""

    site: Site
    name: str
    """The site's name in the class that the adapter was made for, which `rank_pattern` must match."""
    modules: list[str]
    """The modules that together hold the site's adapter. Only Tinker's layout has more than one."""
    tinker: bool = False


class PeftAdapter:
    """An uploaded adapter. The constructor checks everything but the matrices' values. `file` must have a path."""

    def __init__(self, config: PeftConfig, file: IO[bytes], anatomy: Anatomy) -> None:
        self._config, self._file, self._anatomy = config, _open(file), anatomy
        self._targets = _targets(anatomy, config)
        self._keys: dict[tuple[str, str], str] = {}
        """The name of the tensor, by module and letter."""
        self._given = self._find_matrices()
        settings = {name: config.rank_and_scale(target.name) for name, target in self._given.items()}
        rank, self._scale = max(settings.values())
        if rank <= config.rank:
            rank, self._scale = config.rank, config.scale
        expert_rank = max((settings[name][0] for name in settings if anatomy.sites[name].experts), default=0)
        parts = {anatomy.sites[name].part for name in self._given}
        plain = (rank, self._scale) == (config.rank, config.alpha / config.rank)
        self.lora = complete_lora(
            runs_pb2.LoraConfig(
                rank=rank,
                expert_rank=expert_rank,
                alpha=config.alpha if plain else self._scale * rank,
                train_attn="attn" in parts,
                train_mlp="mlp" in parts,
                train_unembed="unembed" in parts,
                scalar_head=config.scalar_head,
            )
        )
        self._ranks: dict[Site, int] = {}
        for site in anatomy.sites.values():
            if site.name in settings:
                self._ranks[site] = settings[site.name][0]
            elif site.in_new_runs and site.part in parts and (added := expert_rank if site.experts else rank):
                self._ranks[site] = added
        shapes = {
            f"weights/{site.name}.lora_{letter}": shape
            for site, own_rank in self._ranks.items()
            for letter, shape in zip("AB", site.shapes(own_rank), strict=True)
        }
        if config.scalar_head:
            shapes[f"weights/{HEAD}"] = self._head_shape()
        about = {"format": STATE_FORMAT, "lora": self.lora, "step": 0, "notes": {}}
        self._header = write_header(shapes, {"tinsmith": json.dumps(about)})
        self.size_bytes = len(self._header) + 4 * sum(map(math.prod, shapes.values()))

    def stream(self, seed: int) -> Iterator[bytes]:
        yield self._header
        random = np.random.default_rng(seed)
        for site in self._ranks:
            yield from tensors.data(self._matrices(site, random))
        if self._config.scalar_head:
            yield from tensors.data([self._finite(PREFIX + HEAD)])

    def _head_shape(self) -> tuple[int, int]:
        if PREFIX + HEAD not in self._file.entries:
            raise BadRequestError(f"the adapter's task_type is SEQ_CLS, but {WEIGHTS} lacks {PREFIX + HEAD}")
        shape = 1, next((site.inputs for site in self._anatomy.sites.values() if site.part == "unembed"), 0)
        self._require_shape(PREFIX + HEAD, shape, " for one label")
        return shape

    def _matrices(self, site: Site, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The site's A and B matrices.

        A layer that the adapter lacks is initialized as in a new run (random A, zero B), so it leaves the output
        unchanged but can still learn.
        """
        if (target := self._given.get(site.name)) is None:
            (a_shape, b_shape), bound = site.shapes(self._ranks[site]), 1 / math.sqrt(site.inputs)
            return random.uniform(-bound, bound, a_shape), np.zeros(b_shape, np.float32)
        naming, factor = self._anatomy.naming, self._config.rank_and_scale(target.name)[1] / self._scale
        a, *more = (self._finite(self._keys[module, "A"]) for module in target.modules)
        parts = [self._finite(self._keys[module, "B"], factor) for module in target.modules]
        if not all(np.array_equal(a, other) for other in more):
            raise _refusal(self._keys[target.modules[-1], "A"], "an expert's gate and up projections must share one A")
        if target.tinker:
            rank, b = self._ranks[site], stacks.joined(parts, naming)
            if b[..., rank:].any():
                raise _refusal(self._keys[target.modules[0], "B"], f"it is not zero past its rank of {rank}")
            return a[:, :rank], b[..., :rank]
        return stacks.unfolded(a, parts[0], site.experts, naming) if site.experts else (a, parts[0])

    def _finite(self, name: str, factor: float = 1.0) -> np.ndarray:
        with np.errstate(all="ignore"):
            values: np.ndarray = self._file.read(name) * factor
        if not np.isfinite(values).all():
            raise _refusal(name, "it holds NaN or infinity")
        return values

    def _find_matrices(self) -> dict[str, _Target]:
        """The adapted sites, by name."""
        given: dict[str, _Target] = {}
        first_keys: dict[str, str] = {}
        for name, entry in self._file.entries.items():
            if feature := next((feature for mark, feature in _FEATURES.items() if mark in name), None):
                raise _refusal(name, f"this service does not offer {feature}")
            if entry["dtype"] not in FLOATS:
                raise _refusal(name, f"it is {entry['dtype']}, and must be float32, float16 or bfloat16")
            if not (match := _MATRIX.fullmatch(name.removeprefix(PREFIX))):
                if not (self._config.scalar_head and name == PREFIX + HEAD):
                    self._require_unchanged(name)
            elif target := self._targets.get(match[1]):
                rank = self._config.rank_and_scale(target.name)[0]
                if target.tinker:
                    rank = max(rank, self._config.rank)
                    if self._file.shape(name)[:1] == (1,) and target.site.experts > 1:
                        raise _refusal(name, "this service does not offer one matrix that all experts share")
                self._require_shape(name, self._shapes(target, rank)["AB".index(match[2])], f" at rank {rank}")
                first, same = first_keys.setdefault(target.site.name, name), self._keys.get((match[1], match[2]))
                if same or given.setdefault(target.site.name, target) != target:
                    raise _refusal(name, f"{show(same or first)} is for the same layer")
                self._keys[match[1], match[2]] = name
            else:
                self._require_idle_tower(name, match[1])
        for site, target in given.items():
            for module, letter in itertools.product(target.modules, "AB"):
                if (module, letter) not in self._keys:
                    part = f"{module.rpartition('.')[2]}." if target.tinker else ""
                    raise _refusal(first_keys[site], f"its {part}lora_{letter} is missing")
        if not given:
            raise BadRequestError(f"{WEIGHTS} holds no LoRA matrices for the text model")
        return given

    def _shapes(self, target: _Target, rank: int) -> Sequence[tuple[int, ...]]:
        site, naming = target.site, self._anatomy.naming
        return stacks.module_shapes(site.name, site.experts, rank, site.inputs, site.outputs, naming, target.tinker)

    def _require_idle_tower(self, name: str, module: str) -> None:
        """A target such as q_proj also matches a vision tower's layers. Training on text leaves their B at zero."""
        naming, model = self._anatomy.naming, f"{self._anatomy.base_model} ({self._anatomy.model_type})"
        b = name.replace(".lora_A.", ".lora_B.")
        in_decoder = module.startswith(("model.layers.", *(f"{naming.own(part)}." for part in naming.in_text_class)))
        if in_decoder or not naming.in_text_class or self._file.entries.get(b, {}).get("dtype") not in FLOATS:
            raise _refusal(name, f"{model} has no such layer that takes an adapter; it may be for another base model")
        if any(piece.any() for piece in self._file.pieces(b)):
            raise _refusal(b, f"it was trained, and is no layer of the text model of {model}, which alone is served")

    def _require_unchanged(self, name: str) -> None:
        """With LoRA on the unembedding, PEFT also saves the base model's embeddings, trained or not."""
        module = name.removeprefix(PREFIX).removesuffix(".weight").removesuffix(".base_layer")
        tables = {
            rename(own): table for rename in _renamings(self._anatomy) for own, table in self._anatomy.tables.items()
        }
        if (table := tables.get(module)) is None:
            raise _refusal(name, "it is no LoRA matrix, and this service does not offer fully trained modules")
        self._require_shape(name, tuple(table.shape))
        bfloat16 = float16 = 0
        with np.errstate(all="ignore"):
            for piece in self._file.pieces(name):
                bfloat16 = zlib.crc32(tensors.bfloat16_bits(piece).tobytes(), bfloat16)
                float16 = zlib.crc32(piece.astype("<f2").tobytes(), float16)
        if bfloat16 != table.checksums["bfloat16"] and float16 != table.checksums["float16"]:
            raise _refusal(
                name,
                f"it differs from that of {self._anatomy.base_model}, so it was trained or is of another base model; "
                "this service does not offer trained embeddings",
            )

    def _require_shape(self, name: str, shape: tuple[int, ...], when: str = "") -> None:
        if (found := self._file.shape(name)) != shape:
            needs = f"{self._anatomy.base_model} needs {list(shape)}{when}"
            raise _refusal(name, f"its shape is {show(list(found))}, but {needs}; it may be for another base model")


def _renamings(anatomy: Anatomy) -> list[Callable[[str], str]]:
    """The ways in which an adapter may name the model's layers."""
    naming = anatomy.naming
    if not naming.in_text_class:
        return [naming.own]
    # Before transformers 4.52, a wrapper held the whole text class as its `language_model`.
    return [naming.own, naming.text, lambda name: f"language_model.{naming.text(name)}"]


def _targets(anatomy: Anatomy, config: PeftConfig) -> dict[str, _Target]:
    """Every module that the adapter may name."""
    targets: dict[str, _Target] = {}
    suffixes = tuple(f".{parameter}" for parameter in config.target_parameters)
    for rename in _renamings(anatomy):
        sites = {rename(site.name): site for site in anatomy.sites.values()}
        wrappers = expert_wrappers(name for name in sites if sites[name].experts and f".{name}".endswith(suffixes))
        for name, site in sites.items():
            found = [_Target(site, name, stacks.tinker_modules(name), tinker=True)] if site.experts else []
            if not site.experts or name in wrappers:
                found.append(_Target(site, name, [wrappers.get(name, name)]))
            if site.part == "unembed":  # Tinker's names for it.
                found += [_Target(site, name, [alias]) for alias in ("model.unembed_tokens", "unembed_tokens")]
            targets |= {module: target for target in found for module in target.modules}
    return targets


def _open(file: IO[bytes]) -> TensorFile:
    file.seek(0)
    start = file.read(8)
    if start.startswith(_PICKLE_STARTS):
        raise BadRequestError("the weights are a pickle, such as adapter_model.bin; only safetensors can be imported")
    try:
        if int.from_bytes(start, "little") > MAX_HEADER_BYTES:
            raise ValueError("it does not start with the length of a header")
        with safetensors.safe_open(file.name, "numpy"):  # Opening checks the header against the file.
            return TensorFile(file)
    except (safetensors.SafetensorError, ValueError) as error:
        raise BadRequestError(f"{WEIGHTS} is damaged, or is no safetensors file: {str(error)[:300]}") from None


def _refusal(name: str, reason: str) -> BadRequestError:
    return BadRequestError(f"{WEIGHTS} has the tensor {show(name)}: {reason}")
