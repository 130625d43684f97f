"""Converts a stored state to an adapter's files. Only the weights are read, never the optimizer state or gradient.

Tinker's layout has the same two files as PEFT's, but with the text model's names and with unfolded experts. Tinker's
tools read only that layout, and PEFT only its own. For a dense text model they are the same.
"""

import json
from collections.abc import Iterator
from typing import IO

import numpy as np

from tinsmith.protocol.adapter_files import write_header
from tinsmith.protocol.peft_files import Adapted, folded, lora_config
from tinsmith.protocol.peft_names import HEAD, PREFIX, expert_wrappers, matrix_names
from tinsmith_store.tables import Model

from ..catalog.anatomy import Naming
from . import stacks, tensors
from .tensors import TensorFile

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOT_FOR_PEFT = "experts in the layout of Tinker: use tinsmith checkpoint export to get an adapter for PEFT"


def revisions_of(model: Model) -> list[str]:
    """The commits of a hub model that are known to be the same model. Workers load the last."""
    return list((model.identity or {}).get("revisions", ()))


def adapter_config(
    state: IO[bytes], base_model: str, naming: Naming, revision: str | None = None, tinker: bool = False
) -> bytes:
    stored, rename = TensorFile(state), naming.text if tinker else naming.own
    lora, sites = json.loads(stored.metadata["tinsmith"])["lora"], _sites(stored)
    config = lora_config(base_model, lora["rank"], lora["alpha"], sites, rename, naming.conv1d)
    if revision:
        config["revision"] = revision
    if lora.get("scalar_head"):
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    if not tinker:
        model_class = "AutoModelForSequenceClassification" if lora.get("scalar_head") else naming.model_class
        config["auto_mapping"] = {"base_model_class": model_class, "parent_library": "transformers"}
    if tinker and config.pop("target_parameters", None):
        config["target_modules"] = [NOT_FOR_PEFT]  # PEFT then fails with these words, and does not skip the experts.
    return json.dumps(config, indent=2).encode() + b"\n"


def adapter_weights(state: IO[bytes], naming: Naming, tinker: bool = False) -> Iterator[bytes]:
    stored = TensorFile(state)
    sites = _sites(stored)
    if tinker:  # Its tools ignore `rank_pattern`.
        least = json.loads(stored.metadata["tinsmith"])["lora"]["rank"]
        sites = [site._replace(rank=max(site.rank, least)) if site.experts else site for site in sites]
    wrappers = expert_wrappers(site.name for site in sites if site.experts)
    shapes: dict[str, tuple[int, ...]] = {}
    for site in sites:
        modules = stacks.tinker_modules(site.name) if tinker and site.experts else [wrappers.get(site.name, site.name)]
        pair = stacks.module_shapes(*site, naming, tinker)
        for module in map(naming.text if tinker else naming.own, modules):
            shapes.update(zip(matrix_names(module), pair, strict=True))
    if has_head := f"weights/{HEAD}" in stored.entries:
        shapes[PREFIX + HEAD] = stored.shape(f"weights/{HEAD}")
    yield write_header(shapes, {"format": "pt"})
    for site in sites:
        yield from tensors.data(_matrices(stored, site, naming, tinker))
    if has_head:
        yield from tensors.data([stored.read(f"weights/{HEAD}")])


def _sites(stored: TensorFile) -> list[Adapted]:
    """In the model's order, which is that of the file."""
    sites = []
    for key in stored.entries:
        if key.startswith("weights/") and key.endswith(".lora_A"):
            name = key.removeprefix("weights/").removesuffix(".lora_A")
            *stack, rank, inputs = stored.shape(key)
            sites.append(Adapted(name, sum(stack), rank, inputs, stored.shape(f"weights/{name}.lora_B")[-2]))
    return sites


def _matrices(stored: TensorFile, site: Adapted, naming: Naming, tinker: bool) -> list[np.ndarray]:
    a, b = (stored.read(f"weights/{site.name}.lora_{letter}") for letter in "AB")
    if not site.experts:
        return [a, b]
    if not tinker:
        return list(folded(a, b, naming.swapped))
    a, b = stacks.padded(a, b, site.rank)
    return [each for part in stacks.split(b, len(stacks.tinker_modules(site.name)), naming) for each in (a, part)]
