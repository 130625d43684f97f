"""How a worker's ranks are arranged."""

from dataclasses import dataclass

from tinsmith_store.process.settings import EngineSettings

from ..engine.errors import EngineError


@dataclass(frozen=True)
class RankLayout:
    """`data` replicas, each of `tensor` consecutive ranks that compute its passes together."""

    data: int = 1
    tensor: int = 1
    sharded: bool = False
    """Whether the replicas divide the base model's weights among them, and gather them for each pass."""

    @classmethod
    def asked(cls, settings: EngineSettings, ranks: int) -> "RankLayout":
        """If the settings do not say where the base is, it is replicated here, and `require_fit` decides."""
        if settings.parallel != "data":
            for flag, value in (("--tensor-ranks", settings.tensor_ranks), ("--base-weights", settings.base_weights)):
                if value is not None:
                    raise EngineError(f"{flag} is {value}, which needs --parallel data")
            return cls(tensor=ranks)
        tensor, sharded = settings.tensor_ranks or 1, settings.base_weights == "sharded"
        if ranks % tensor:
            raise EngineError(f"--tensor-ranks is {tensor}, which does not divide the {ranks} ranks")
        if sharded and ranks == tensor:
            raise EngineError(
                f"--base-weights is sharded, which needs at least {2 * tensor} ranks, and there are {ranks}"
            )
        return cls(ranks // tensor, tensor, sharded)

    @property
    def ranks(self) -> int:
        return self.data * self.tensor

    @property
    def flags(self) -> list[str]:
        if self.data == 1:
            return [f"--ranks={self.ranks}"]
        tensor = [f"--tensor-ranks={self.tensor}"] if self.tensor > 1 else []
        base = "sharded" if self.sharded else "replicated"
        return [f"--ranks={self.ranks}", "--parallel=data", *tensor, f"--base-weights={base}"]

    def __str__(self) -> str:
        if self.data == 1:
            return f"{self.tensor} tensor ranks" if self.tensor > 1 else "1 rank"
        data = f"{self.data} {'shards' if self.sharded else 'replicas'}"
        return f"{data} x {self.tensor} tensor ranks" if self.tensor > 1 else data
