"""Computes and formats the output of `tinsmith plan`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from ..engine.config import total_memory
from ..engine.model.loading import outline_model
from .devices import GIB, NO_BFLOAT16, gpu_bytes
from .estimate import Hardware, Work, estimate, until_it_fits
from .footprint import Footprint

COLUMNS = ("runtime", "weights", "adapters", "kv_cache", "logits", "activations", "total", "least")


def make_plan(
    model: str, gpu: str, dtype: str | None, ranks: int | None, work: Work, revision: str | None = None
) -> dict[str, Any]:
    """Sizes are bytes on the fullest rank."""
    size = gpu_bytes(gpu)
    dtype = dtype or ("bfloat16" if size and gpu not in NO_BFLOAT16 else "float32")
    hardware = Hardware(bool(size), getattr(torch, dtype).itemsize, size or total_memory(torch.device("cpu")))
    outline, room = outline_model(model, revision), hardware.memory_bytes
    if ranks:
        found = [estimate(Footprint.of(outline, ranks), hardware, work)]
    else:
        found = list(until_it_fits(outline, hardware, work))
    fewest = next((each for each in found if each.least <= room), None)
    flags = None
    if fewest:
        spare = min(fewest.activations, room - fewest.least + fewest.least_activations)
        flags = [f"--ranks={fewest.ranks}", f"--dtype={dtype}", f"--resident-runs={work.runs}"]
        flags += [f"--quantize={work.quantize}"] if work.quantize else []
        flags += [f"--role={work.role}"] if work.role != "both" else []
        flags += [f"--kv-cache-tokens={work.kv_cache_tokens}"] if fewest.fixed_cache and work.role != "train" else []
        # A GPU's worker finds out for itself what each pass may keep.
        flags += [f"--activation-mib={-(-spare >> 20)}"] if not hardware.gpu and work.role != "sample" else []
    return {
        "model": model,
        "parameters": sum(parameter.numel() for parameter in outline.parameters()),
        "device": gpu,
        "dtype": dtype,
        "memory_bytes": room,
        "work": asdict(work),
        "estimates": [asdict(each) | {"total": each.total, "least": each.least} for each in found],
        "ranks": fewest and fewest.ranks,
        "flags": flags,
    }


def describe_plan(plan: dict[str, Any]) -> str:
    work, room = plan["work"], plan["memory_bytes"]
    precision = plan["dtype"] + (f" from weights in {work['quantize']}" if work["quantize"] else "")
    lines = [
        f"{plan['model']} has {plan['parameters'] / 1e9:.2f} billion parameters, and runs in {precision}.",
        f"Runs: {work['runs']}, of rank {work['lora_rank']}. Longest sequence: {work['context']} tokens. "
        f"KV cache: {work['kv_cache_tokens']} tokens. Role: {work['role']}.",
        f"Estimated GiB on the fullest rank, where {plan['device']} has {room / GIB:.1f}:",
        "",
        "ranks" + "".join(f"{name:>12}" for name in COLUMNS) + "  fits",
    ]
    for each in plan["estimates"]:
        fits = "yes" if each["total"] <= room else "more slowly" if each["least"] <= room else "no"
        lines.append(f"{each['ranks']:5}" + "".join(f"{each[name] / GIB:12.2f}" for name in COLUMNS) + f"  {fits}")
    if not plan["ranks"]:
        smaller = "" if work["quantize"] == "int4" else "--quantize int4, "
        return "\n".join([*lines, "", f"It does not fit. Try {smaller}a larger device, or fewer runs or tokens."])
    hosts = ", each on a host like this one, under torchrun" if plan["device"] == "cpu" and plan["ranks"] > 1 else ""
    advice = f"Ranks needed: {plan['ranks']}{hosts}. Start a worker with {' '.join(plan['flags'])}"
    chosen = next(each for each in plan["estimates"] if each["ranks"] == plan["ranks"])
    return "\n".join([*lines, "", *_remarks(chosen, work["role"]), advice])


def _remarks(chosen: dict[str, Any], role: str) -> Iterator[str]:
    if role != "train" and not chosen["fixed_cache"]:
        yield (
            f"The KV cache can hold {chosen['kv_tokens']} tokens, or {chosen['kv_tokens_beside_adapters']} once these "
            f"runs' adapters have taken their part. One sample can have {chosen['context_length']}."
        )
    if chosen["host"]:
        yield f"Host memory: {chosen['host'] / GIB:.1f} GiB for each rank, and --offload-mib."
