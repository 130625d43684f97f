"""Fits a new run's LoRA settings to its base model."""

from typing import Any

from tinsmith.errors import BadRequestError
from tinsmith.v1 import runs_pb2

from ..catalog.anatomy import Anatomy
from ..validation.training import complete_lora

PARTS = {"attn": "attention", "mlp": "MLP", "unembed": "unembedding"}


def fit_lora(lora: runs_pb2.LoraConfig, anatomy: Anatomy) -> dict[str, Any]:
    """The settings with every default filled in. They say what the run trains, and a replay reads them as they are."""
    settings, model = complete_lora(lora), f"{anatomy.base_model} ({anatomy.model_type})"
    sites = [site for site in anatomy.sites.values() if site.in_new_runs]
    parts = {site.part for site in sites if settings["expert_rank"] or not site.experts}
    if not lora.HasField("train_mlp") and settings["train_attn"]:
        # A pure Mamba has no MLP. A model with a router has one, even if its experts cannot take adapters.
        settings["train_mlp"] = any(site.part in ("mlp", "router") for site in anatomy.sites.values())
    if not lora.HasField("train_unembed") and (settings["train_attn"] or settings["train_mlp"]):
        # Other tools would merge a tied unembedding's adapter into the embedding too, or refuse it.
        settings["train_unembed"] = "unembed" in parts and not anatomy.tied
    for part, title in PARTS.items():
        if settings[f"train_{part}"] and part not in parts:
            reason = " with an expert_rank of 0" if part == "mlp" and not settings["expert_rank"] else ""
            raise BadRequestError(
                f"{model} has no {title} layer that can take an adapter{reason}; set train_{part} to false"
            )
    if not (settings["train_mlp"] and any(site.experts for site in sites)):
        if lora.expert_rank:
            reason = f"{model} has no experts that can take adapters" if settings["train_mlp"] else "train_mlp is false"
            raise BadRequestError(f"expert_rank is {lora.expert_rank}, but {reason}")
        settings["expert_rank"] = 0
    return settings
