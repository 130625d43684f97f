"""Computes and formats the output of `tinsmith plan`."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from ..engine.config import total_memory
from ..engine.model.loading import outline_model
from .advice import Adviser, Rollouts, Split
from .devices import GIB, NO_BFLOAT16, gpu_bytes
from .estimate import Estimate, Hardware, Work, estimate, until_it_fits
from .footprint import Footprint
from .layout import RankLayout

COLUMNS = ("runtime", "weights", "adapters", "kv_cache", "logits", "activations", "total", "least")


def make_plan(
    model: str,
    gpu: str,
    dtype: str | None,
    ranks: int | RankLayout | None,
    work: Work,
    revision: str | None = None,
    rollouts: Rollouts | None = None,
) -> dict[str, Any]:
    """Sizes are bytes on the fullest rank.

    `ranks` is one layout, or a number of devices whose layouts are compared, or None to find the fewest that fit.
    """
    size = gpu_bytes(gpu)
    dtype = dtype or ("bfloat16" if size and gpu not in NO_BFLOAT16 else "float32")
    hardware = Hardware(bool(size), getattr(torch, dtype).itemsize, size or total_memory(torch.device("cpu")))
    outline, room, split = outline_model(model, revision), hardware.memory_bytes, None
    if isinstance(ranks, RankLayout):
        found = [estimate(Footprint.of(outline, ranks.tensor), hardware, work, ranks.data, ranks.sharded)]
    elif ranks:
        found = (adviser := Adviser(outline, hardware, ranks)).layouts(ranks, work)
        split = adviser.split(ranks, work, rollouts) if rollouts and work.role == "both" else None
    else:
        found = list(until_it_fits(outline, hardware, work))
    chosen = next((each for each in found if each.least <= room), None)
    return {
        "model": model,
        "parameters": sum(parameter.numel() for parameter in outline.parameters()),
        "device": gpu,
        "dtype": dtype,
        "memory_bytes": room,
        "work": asdict(work),
        "estimates": [asdict(each) | {"ranks": each.ranks, "total": each.total, "least": each.least} for each in found],
        "compared": isinstance(ranks, int),
        "ranks": chosen and chosen.ranks,
        "layout": chosen and asdict(chosen.layout),
        "flags": chosen and _flags(chosen, hardware, dtype, work),
        "split": split and rollouts and _describe_split(split, hardware, dtype, work) | asdict(rollouts),
    }


def _flags(chosen: Estimate, hardware: Hardware, dtype: str, work: Work) -> list[str]:
    spare = min(chosen.activations, hardware.memory_bytes - chosen.least + chosen.least_activations)
    flags = [*chosen.layout.flags, f"--dtype={dtype}", f"--resident-runs={work.runs}"]
    flags += [f"--quantize={work.quantize}"] if work.quantize else []
    flags += [f"--role={work.role}"] if work.role != "both" else []
    flags += [f"--kv-cache-tokens={work.kv_cache_tokens}"] if chosen.fixed_cache and work.role != "train" else []
    # A GPU's worker finds out for itself what each pass may keep.
    return flags + [f"--activation-mib={-(-spare >> 20)}"] * (not hardware.gpu and work.role != "sample")


def _describe_split(split: Split, hardware: Hardware, dtype: str, work: Work) -> dict[str, Any]:
    return {
        "sampling_share": split.sampling_share,
        "trainer_ranks": split.trainer.ranks,
        "trainer_flags": _flags(split.trainer, hardware, dtype, replace(work, role="train")),
        "samplers": split.samplers,
        "sampler_ranks": split.sampler.ranks,
        "sampler_flags": _flags(split.sampler, hardware, dtype, replace(work, role="sample")),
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
        "ranks  data tensor  base      " + "".join(f"{name:>12}" for name in COLUMNS) + "  fits",
    ]
    for each in plan["estimates"]:
        fits = "yes" if each["total"] <= room else "more slowly" if each["least"] <= room else "no"
        data, tensor, sharded = each["layout"].values()
        layout = f"{each['ranks']:5}{data:6}{tensor:7}  {'sharded' if sharded else 'replicated' if data > 1 else '':10}"
        lines.append(layout + "".join(f"{each[name] / GIB:12.2f}" for name in COLUMNS) + f"  {fits}")
    if not plan["ranks"]:
        smaller = "" if work["quantize"] == "int4" else "--quantize int4, "
        if all(each["layout"]["data"] > 1 and not each["layout"]["sharded"] for each in plan["estimates"]):
            smaller = f"--base-weights sharded, {smaller}"
        return "\n".join([*lines, "", f"It does not fit. Try {smaller}a larger device, or fewer runs or tokens."])
    hosts = ", each on a host like this one, under torchrun" if plan["device"] == "cpu" and plan["ranks"] > 1 else ""
    heading = "The best layout is the first. Ranks" if plan["compared"] else "Ranks needed"
    advice = f"{heading}: {plan['ranks']}{hosts}. Start a worker with {' '.join(plan['flags'])}"
    chosen = next(each for each in plan["estimates"] if each["layout"] == plan["layout"])
    return "\n".join([*lines, "", *_remarks(chosen, work["role"]), advice, *_split_lines(plan["split"])])


def _split_lines(split: dict[str, Any] | None) -> Iterator[str]:
    if split:
        yield (
            f"\nIn RL with groups of {split['group_size']} replies of {split['reply_tokens']} tokens, sampling takes "
            f"roughly {split['sampling_share']:.0%} of the devices' time. For asynchronous RL, start a cluster:"
        )
        yield f"  Trainers: 1, with {' '.join(split['trainer_flags'])}"
        yield f"  Samplers: {split['samplers']}, each with {' '.join(split['sampler_flags'])}"


def _remarks(chosen: dict[str, Any], role: str) -> Iterator[str]:
    if role != "train" and not chosen["fixed_cache"]:
        yield (
            f"The KV cache can hold {chosen['kv_tokens']} tokens, or {chosen['kv_tokens_beside_adapters']} once these "
            f"runs' adapters have taken their part. One sample can have {chosen['context_length']}."
        )
    if chosen["host"]:
        yield f"Host memory: {chosen['host'] / GIB:.1f} GiB for each rank, and --offload-mib."
