"""Data ranks whose first is the test's own process, for one engine after another."""

import json
import sys
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from tests.support.contested_kernels import contested_kernels
from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.oracle import relative_error
from tests.support.ranks import started_ranks
from tinsmith_worker.capacity.layout import RankLayout
from tinsmith_worker.engine import Engine, EngineConfig
from tinsmith_worker.engine.sharded.orders import Order
from tinsmith_worker.engine.training import slicing, training_pass
from tinsmith_worker.ranks import grid as grids
from tinsmith_worker.ranks.data.replica import Replica
from tinsmith_worker.ranks.data.shares import divide

SETTINGS = {"device": "cpu", "kv_cache_tokens": 4096, "pass_tokens": 256}
"""With the larger passes that a mixture of experts gets, these tests' batches would be too small to divide."""
FAILING_TOKEN = 257
"""On any rank but the first, a training pass that has it runs out of memory before its backward half."""
CROWDED_RANK = 11
"""No replica but the first has room for an adapter of this LoRA rank."""
GROUPS = [np.r_[tokens(30, group), tokens(length, 10 + length)] for group in range(4) for length in (4, 9, 15)]


def one_rank(folder, **settings):
    return Engine.load(folder, EngineConfig(**SETTINGS | settings))


def results(engine):
    """Two runs of different ranks train together, and then they and the base model sample together."""
    lora_runs = [random_run(engine, rank, seed=rank) for rank in (2, 5)]
    assert len(divide(sft_job(lora_runs[0], GROUPS), 2, engine.budgets)) == 2
    trained = run(engine, *(sft_job(lora_run, GROUPS) for lora_run in lora_runs))
    jobs = [sample_job(GROUPS[1], 2, own, f"v{n}", temperature=0) for n, own in enumerate([*lora_runs, None])]
    samples = [completion for result in run(engine, *jobs) for completion in result.completions]
    logprobs = [*(row for result in trained for row in result.logprobs), *(each.logprobs for each in samples)]
    return np.concatenate(logprobs), [own.state.gradient for own in lora_runs], [list(each.tokens) for each in samples]


def assert_alike(ours, expected):
    assert np.abs(ours[0] - expected[0]).max() < 1e-4
    assert max(map(relative_error, ours[1], expected[1])) < 1e-5
    assert ours[2] == expected[2]


def _join(path, rank, ranks):
    """Gives the grid of a layout. Its collectives time out soon, so that a test fails and does not hang."""
    dist.init_process_group("gloo", f"file://{path}", timedelta(seconds=120), ranks, rank)

    @cache
    def grid(tensor, sharded):
        with mock.patch.object(grids, "EXCHANGE", timedelta(seconds=120)):
            return grids.Grid(RankLayout(ranks // tensor, tensor, sharded), "cpu")

    return grid


def _long(always):
    return mock.patch.object(slicing.Slicing, "is_long", lambda *_: True) if always else ExitStack()


def _end(grid):
    if grid._group:
        grid._group.send(Order("no_such_order", {}))


@contextmanager
def data_ranks(ranks):
    """Gives `load(folder, sharded, tensor, long, contested, **settings)`, a context with an engine on all of them."""
    with started_ranks(__name__, _join, ranks) as (others, grid):

        @contextmanager
        def load(folder, sharded=False, tensor=1, long=False, contested=False, **settings):
            for other in others:
                print(json.dumps([folder, tensor, sharded, long, contested, settings]), file=other.stdin, flush=True)
            with _long(long), contested_kernels(contested) as kernels:
                engine = grid(tensor, sharded).load(folder, EngineConfig(**SETTINGS | settings), kernels)
                try:
                    yield engine
                finally:
                    if tensor < ranks:
                        engine.close()
                    _end(grid(tensor, sharded))

        yield load


def _follow(path, rank, ranks):
    def scoring(micro_batch, *arguments, stock=training_pass.Scoring):
        if any(FAILING_TOKEN in micro_batch.job.datums[index].tokens for index in micro_batch.indices):
            raise MemoryError
        return stock(micro_batch, *arguments)

    def placed(replica, name, stock=Replica._placed):
        if replica._adapters[name].layout.spec.rank == CROWDED_RANK:
            raise torch.OutOfMemoryError
        return stock(replica, name)

    grid, training_pass.Scoring, Replica._placed = _join(path, int(rank), int(ranks)), scoring, placed
    for folder, tensor, sharded, long, contested, settings in map(json.loads, sys.stdin):
        with _long(long), contested_kernels(contested) as kernels:
            loop = grid(tensor, sharded).follow(folder, EngineConfig(**SETTINGS | settings), kernels)
            if int(rank) % tensor:
                with suppress(AttributeError):
                    loop()
            else:
                loop()
                _end(grid(tensor, sharded))


if __name__ == "__main__":
    _follow(*sys.argv[1:])
