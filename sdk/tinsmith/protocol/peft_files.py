"""The two files of a PEFT adapter. The service writes them for an export, and a worker writes them for vLLM."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Adapted(NamedTuple):
    """A site that has an adapter."""

    name: str
    experts: int
    rank: int
    inputs: int
    outputs: int


def lora_config(
    base_model: str, rank: int, alpha: float, sites: Sequence[Adapted], rename: Callable[[str], str], conv1d: bool
) -> dict[str, Any]:
    """Every site gets the scale `alpha / rank`, whatever its own rank."""
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": _plain(alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": conv1d,
        "inference_mode": True,
        # Whole names, since a last part such as q_proj may also match layers that have no adapter.
        "target_modules": [rename(site.name) for site in sites if not site.experts],
    }
    if parameters := [rename(site.name) for site in sites if site.experts]:
        config["target_parameters"] = parameters
    if ranks := {rename(site.name): site.rank for site in sites if site.rank != rank}:
        alphas = {name: _plain(alpha * own / rank) for name, own in ranks.items()}
        config |= {"rank_pattern": ranks, "alpha_pattern": alphas}
    return config


def folded(a_ERI: np.ndarray, b_EOR: np.ndarray, swapped: bool) -> tuple[np.ndarray, np.ndarray]:
    """PEFT folds the expert axis into the rank axis: the expert index varies slowest in A, and fastest in B.

    With `swapped`, it takes an expert's inputs for its outputs.
    """
    a_ERI, b_EOR = (b_EOR.mT, a_ERI.mT) if swapped else (a_ERI, b_EOR)
    return a_ERI.reshape(-1, a_ERI.shape[-1]), b_EOR.transpose(1, 2, 0).reshape(b_EOR.shape[1], -1)


def _plain(number: float) -> float:
    return int(number) if number % 1 == 0 else number
