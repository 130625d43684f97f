"""Stand-ins for CUDA kernels, about which the ranks disagree. Each shows in the logits while it is on."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch.distributed as dist

from tinsmith_worker.engine import EngineError
from tinsmith_worker.engine.kernels import registry
from tinsmith_worker.engine.kernels.cuda.kernel import Kernel, Unsuited


def _on_the_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


class Timed(Kernel):
    """Only on the last rank is "ours" the faster candidate."""

    name, factors, broken = "timed", (("ours", 2), ("theirs", 3)), ()

    def find(self):
        self.registry.choices._timed = not self.model.shards  # As on a GPU.

    def check(self):
        def check(factor):
            if _on_the_last_rank() and factor in self.broken:
                raise EngineError("it is broken")

        def time(factor):
            return 1 + ((factor == 3) == _on_the_last_rank())

        self._factor = self.registry.choices.choose(self.name, dict(self.factors), check, time)
        if not self._factor:
            raise Unsuited("torch's own is faster")

    def install(self):
        self.swap(self.backend, "logits", lambda *given, stock=self.backend.logits: stock(*given) * self._factor)

    def check_model(self):
        """It runs the model, for which a sharded base needs the other replicas."""
        self.probe.vote(True)
        self.attention_shapes()


class OffWhereSlower(Timed):
    name, factors = "off_where_slower", (("ours", 0), ("theirs", 3))


class HalfBroken(Timed):
    name, broken = "half_broken", (3,)


class Broken(Timed):
    name, broken = "broken", (2, 3)


KERNELS = Timed, OffWhereSlower, HalfBroken, Broken


@contextmanager
def contested_kernels(wanted):
    """Gives the names of the kernels to try."""
    names = [kind.name for kind in KERNELS]
    with mock.patch.multiple(registry, KERNELS=KERNELS, KERNEL_NAMES=names) if wanted else nullcontext():
        yield names if wanted else None
