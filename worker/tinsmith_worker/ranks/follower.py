"""The main loop of every rank except rank 0."""

import logging
import os
import signal
import time
from typing import NoReturn

from tinsmith_store.process.settings import EngineSettings

from ..host.allocator import return_freed_memory, reuse_freed_memory
from ..host.process import importing_torch
from .place import Place

logger = logging.getLogger(__name__)

REPORT_SECONDS = 5
"""How long a rank waits after a failed load. Rank 0 fails too, and needs that time to tell the service why."""


def follow(model: str, settings: EngineSettings, samples: bool, place: Place) -> NoReturn:
    # These signals may reach all ranks, but rank 0 needs the others alive while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with importing_torch(settings.device):
        from .team import Team

    try:
        config, grid = (team := Team(place, settings, samples)).prepare(model)
        assert grid is not None
        team.survey(model, config.revision)
        run = grid.follow(model, config)
    except Exception as error:
        time.sleep(REPORT_SECONDS)
        logger.error("rank %d cannot load %s: %s: %s", place.rank, model, type(error).__name__, error)
        os._exit(1)
    return_freed_memory()
    reuse_freed_memory()
    try:
        run()
    except BaseException:
        logger.exception("rank %d failed", place.rank)
    os._exit(1)
