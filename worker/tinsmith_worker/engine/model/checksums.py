"""Checksums of a model's embedding and unembedding, used to recognize a copy of either."""

import zlib
from typing import Any

import torch
import torch.distributed as dist

from ..layers.frozen import FrozenEmbedding, FrozenWeight, Weight
from ..lora.linear import LoraLinear
from .adapted import AdaptedModel

CHUNK_ROWS = 256
DTYPES = ("bfloat16", "float16")


def describe_tables(model: AdaptedModel) -> dict[str, Any]:
    """Each table's shape and checksums, by module name.

    They are equal if the embeddings are tied. All ranks must call this together.
    """
    stock = model.stock
    embedding, head = stock.get_input_embeddings(), stock.get_output_embeddings()
    names = {module: name for name, module in stock.named_modules()}
    inputs = embedding.table if isinstance(embedding, FrozenEmbedding) else FrozenWeight(embedding.weight)
    outputs = head.frozen if isinstance(head, LoraLinear) else FrozenWeight(head.weight)
    described = _table(model, names[embedding], inputs)
    return {
        names[embedding]: described,
        names[head]: described if outputs is inputs else _table(model, names[head], outputs),
    }


def _table(model: AdaptedModel, name: str, weight: Weight) -> dict[str, Any]:
    shape = list(weight.shape)
    checksums, shards = [0] * len(DTYPES), model.shards
    if shards is None or name not in shards.cuts:
        checksums = _continued(checksums, weight, shape[0])
    else:
        for rank in range(shards.ranks):
            own = _continued(checksums, weight, shape[0]) if rank == shards.rank else checksums
            passed = torch.tensor(own, device=model.device)
            dist.broadcast(passed, group=shards.mesh.get_group(), group_src=rank)
            checksums = passed.tolist()
        shape[0] = shards.cuts[name].size
    return {"shape": shape, "checksums": dict(zip(DTYPES, checksums, strict=True))}


def _continued(checksums: list[int], weight: Weight, count: int) -> list[int]:
    """Extend the checksums over `count` rows. Values are rounded first, so the dtype of loading does not matter."""
    for indices in torch.arange(count).split(CHUNK_ROWS):
        rows = weight.rows(indices)
        bits = (rows.to(getattr(torch, dtype)).contiguous().view(torch.int16).cpu().numpy() for dtype in DTYPES)
        checksums = [zlib.crc32(own.tobytes(), before) for own, before in zip(bits, checksums, strict=True)]
    return checksums
