"""Connects the ranks, and runs a heartbeat between them that a long pass cannot delay."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from tinsmith_store.process.settings import EngineSettings

from ..capacity.layout import RankLayout
from ..capacity.neighbours import Neighbour
from ..capacity.refusal import require_fit
from ..engine import EngineConfig, EngineError
from ..engine.model.loading import find_commit, require_quantizer
from ..identity.parts import Files, differing_settings
from .gather import gather
from .grid import EXCHANGE, IDLE, Grid
from .place import Place

logger = logging.getLogger(__name__)

PULSE_SECONDS = 0.25
SILENCE = timedelta(seconds=30)
"""The heartbeat's timeout, for a frozen rank or a lost host. A rank that dies closes its connections at once."""
SHARED_SETTINGS = "dtype", "quantize", "pass_tokens", "parallel", "tensor_ranks", "base_weights"


class Team:
    """The ranks of one worker, which may be just one."""

    def __init__(self, place: Place, settings: EngineSettings, samples: bool = True, trains: bool = True) -> None:
        self.place, self.settings, self.samples, self.trains = place, settings, samples, trains
        self._control: dist.ProcessGroup | None = None
        self._parted: threading.Event | None = None

    def prepare(
        self,
        model: str,
        revision: str | None = None,
        neighbours: Sequence[Neighbour] = (),
        choices: Mapping[str, Mapping[str, str]] | None = None,
    ) -> tuple[EngineConfig, Grid | None]:
        """Wait for the other ranks, and raise if the model cannot fit.

        Rank 0 resolves `revision` to a commit and chooses the layout. All ranks take those, its role, and its
        `choices` of kernels.
        """
        config, place = self._config(), self.place
        self._control = self._connect(config.pick_device()) if place.ranks > 1 else None
        self._require_same_settings()
        layout = RankLayout.asked(self.settings, place.ranks)
        commit = None if place.rank else find_commit(model, revision)
        commit, trains, choices = self._gather([commit, self.trains, choices or {}])[0]
        config = replace(config, revision=commit, trains=trains, kernel_choices=choices)
        require_quantizer(config.quantize)
        if place.rank == 0:
            layout = require_fit(model, config, layout, neighbours, may_shard=self.settings.base_weights is None)
        layout = replace(layout, sharded=self._gather(layout.sharded)[0])
        if place.rank:
            require_fit(model, config, layout)
        return config, Grid(layout, config.pick_device().type) if place.ranks > 1 else None

    def _require_same_settings(self) -> None:
        """Replicas that differed in these would still run, and give results that depend on which one took the work."""
        own = {name: getattr(self.settings, name) for name in SHARED_SETTINGS}
        given = self._gather(own | {"role": "both or sample" if self.samples else "train"})
        for name in given[0]:
            values = [each[name] for each in given]
            if len(set(values)) > 1:
                listed = ", ".join(str(value or "none") for value in values)
                raise EngineError(f"its ranks were started with different --{name.replace('_', '-')}: {listed}")

    def survey(self, model: str, commit: str | None, recorded: dict[str, Any] | None = None) -> tuple[Files, str]:
        """The model's files and its weights' digest. Each host reads its own, and rank 0 raises if they differ."""
        files, recorded = Files.read(model, commit), self._gather(recorded)[0]
        reads = self.place.rank == 0 or (self.place.local_rank == 0 and not commit)
        weights = files.digest(recorded) if reads else ""
        for rank, (other, config) in enumerate(self._gather([weights, files.config])):
            differing = "other weights" if other not in ("", weights) else differing_settings(files.config, config)
            if differing and self.place.rank == 0:
                raise EngineError(f"rank {rank} has another model of that name than rank 0: {differing}")
        return files, weights

    def _gather(self, value: object) -> list[Any]:
        return [value] if self._control is None else gather(value, self._control)

    def _config(self) -> EngineConfig:
        """Each rank on a host takes the next GPU, from the one that the settings name."""
        given, mib = self.settings, self.settings.activation_mib
        config = EngineConfig(
            given.device, given.dtype, given.pass_tokens, given.kv_cache_tokens, activation_bytes=mib and mib << 20
        )
        config = replace(config, quantize=given.quantize, local_ranks=self.place.local_ranks)
        config = replace(config, samples=self.samples)
        if (first := config.pick_device()).type != "cuda":
            return config
        start, ranks, count = first.index or 0, self.place.local_ranks, torch.cuda.device_count()
        if ranks > 1 and start + ranks > count:
            raise EngineError(f"{ranks} ranks from cuda:{start} on need a GPU each, and there are {count}")
        return replace(config, device=f"cuda:{start + self.place.local_rank}")

    def _connect(self, device: torch.device) -> dist.ProcessGroup:
        place, store = self.place, None
        if place.port is not None:
            store = TCPStore("127.0.0.1", place.port, place.ranks, place.rank == 0, master_listen_fd=place.listener)
        gpu = device if device.type == "cuda" else None
        if gpu:
            torch.cuda.set_device(gpu)
        dist.init_process_group(
            "nccl" if gpu else "gloo", None, EXCHANGE, place.ranks, place.rank, store, device_id=gpu
        )
        control, pulse = (cast(dist.ProcessGroup, dist.new_group(None, limit, "gloo")) for limit in (IDLE, SILENCE))
        self._parted = threading.Event()
        threading.Thread(target=self._beat, args=(pulse, self._parted), name="pulse", daemon=True).start()
        return control

    def part(self) -> None:
        """Shut the other ranks down in order from rank 0, so that they report no failure to torchrun."""
        self.place.leaving.set()
        if self._parted:
            self._parted.wait(SILENCE.total_seconds())

    def _beat(self, pulse: dist.ProcessGroup, parted: threading.Event) -> None:
        leaving = torch.zeros(1)
        while not leaving.item():
            time.sleep(PULSE_SECONDS)
            try:
                dist.all_reduce(leaving.fill_(self.place.leaving.is_set()), group=pulse)
            except RuntimeError as error:
                logger.error("a rank is gone, and so rank %d ends: %s", self.place.rank, error)
                # If rank 0 started the lost rank, this gives `_end_with` time to report how it ended.
                time.sleep(PULSE_SECONDS)
                os._exit(1)
        if self.place.rank:
            os._exit(0)
        parted.set()
