"""Shards an adapter in the same way as its base weights. Rank 0 keeps the whole, so stored files are never sharded."""

from collections.abc import Iterator

from torch import Tensor

from ..lora.adapter import Adapter, Layout
from ..model.shards import Shards


def own_part(whole: Adapter, layout: Layout, shards: Shards) -> Adapter:
    part = Adapter(layout, whole.flat.new_zeros(layout.size))
    for source, target in _pairs(whole, part, shards, with_uncut=True):
        target.copy_(source)
    return part


def add_gradient(whole: Adapter, part: Adapter, shards: Shards) -> None:
    """Add this rank's gradient into `whole`, so that the sum over ranks is the full gradient.

    Every rank has the full gradient of an unsharded layer, so only rank 0 adds that.
    """
    for target, source in _pairs(whole, part, shards, with_uncut=shards.rank == 0):
        target.add_(source)


def _pairs(whole: Adapter, part: Adapter, shards: Shards, with_uncut: bool) -> Iterator[tuple[Tensor, Tensor]]:
    for name, (own_a, own_b) in part.matrices.items():
        (a, b), cut = whole.matrices[name], shards.cuts.get(name)
        if cut is None:
            yield from [(a, own_a), (b, own_b)] if with_uncut else []
        elif cut.side == "inputs":
            yield from [(a[..., cut.spans(shards.rank, shards.ranks)[0]], own_a), (b, own_b)]
        else:
            spans = cut.spans(shards.rank, shards.ranks)
            yield a, own_a
            own = own_b.split([span.stop - span.start for span in spans], -2)
            yield from zip((b[..., span, :] for span in spans), own, strict=True)
