"""Which inputs or outputs of a weight each rank has."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tinsmith.protocol.adapter_files import Site


class Part(NamedTuple):
    """One of the matrices that a weight joins, such as gate and up. Most weights are a single one."""

    size: int
    heads: int = 0
    """If not zero, it consists of this many equal pieces, and no piece is cut."""

    def span(self, rank: int, ranks: int) -> tuple[int, int]:
        """No rank has more than rank 0."""
        if not self.heads:  # As `torch.chunk` cuts, which is what a gather expects.
            chunk = -(-self.size // ranks)
            return min(rank * chunk, self.size), min((rank + 1) * chunk, self.size)
        width = self.size // self.heads
        if self.heads < ranks:  # Neighbouring ranks each have a copy of one head.
            return (head := rank * self.heads // ranks) * width, (head + 1) * width
        return -(-rank * self.heads // ranks) * width, -(-(rank + 1) * self.heads // ranks) * width


@dataclass(frozen=True)
class Cut:
    side: Literal["inputs", "outputs"]
    parts: tuple[Part, ...]
    """Each is cut separately."""
    gathered: bool = False
    """Whether outputs are all-gathered. If not, each rank feeds its own outputs to a layer that is cut by inputs."""

    @classmethod
    def even(cls, side: Literal["inputs", "outputs"], size: int, parts: int = 1, gathered: bool = False) -> "Cut":
        return cls(side, (Part(size // parts),) * parts, gathered)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def spans(self, rank: int, ranks: int) -> list[slice]:
        spans, base = [], 0
        for part in self.parts:
            start, end = part.span(rank, ranks)
            spans.append(slice(base + start, base + end))
            base += part.size
        return spans

    def share(self, rank: int, ranks: int) -> int:
        return sum(span.stop - span.start for span in self.spans(rank, ranks))

    def with_size(self, site: Site, size: int) -> Site:
        return replace(site, inputs=size) if self.side == "inputs" else replace(site, outputs=size)
