"""A group of gloo ranks whose first is the test's own process, for one engine after another."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tinsmith_worker.engine import Engine, EngineConfig, Group
from tinsmith_worker.engine.attention.cached_attention import KvCache
from tinsmith_worker.engine.sharded.orders import Order

SETTINGS = {"device": "cpu", "kv_cache_tokens": 4096}
LAYOUTS = {
    "sharded": ["--ranks=2"],
    "replicas": ["--ranks=2", "--parallel=data"],
    "fsdp": ["--ranks=2", "--parallel=data", "--base-weights=sharded"],
}
"""The flags of the services that have two ranks, by the names of their fixtures."""


def _join(path, rank, ranks):
    dist.init_process_group("gloo", f"file://{path}", timedelta(seconds=60), ranks, rank)
    return Group(init_device_mesh("cpu", (ranks,)), dist.new_group(timeout=timedelta(minutes=10), backend="gloo"))


@contextmanager
def started_ranks(module, join, ranks):
    """Runs `module` as every rank but 0. Gives their processes, and what `join` returns for rank 0."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"))
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        others = []
        for rank in range(1, ranks):
            command = [sys.executable, "-m", module, path, str(rank), str(ranks)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])
            others.append(stack.enter_context(process))
            stack.callback(process.kill)
        joined = join(path, 0, ranks)
        stack.callback(dist.destroy_process_group)
        yield others, joined


@contextmanager
def gloo_ranks(ranks):
    """Gives `load(folder, kernels, **settings)`, a context with an engine on all of them."""
    with started_ranks(__name__, _join, ranks) as (others, group):

        @contextmanager
        def load(folder, kernels=(), **settings):
            for other in others:
                print(json.dumps([folder, kernels, settings]), file=other.stdin, flush=True)
            engine = Engine.load(folder, EngineConfig(**SETTINGS | settings), group, kernels)
            try:
                yield engine
            finally:
                group.send(Order("no_such_order", {}))

        yield load


def cached_bytes(engine):
    """What rank 0 has allocated for each token's keys and values, in all layers."""
    held = engine._lead._rank.held.values() if engine._lead else [engine._sampler._kv]
    (cache,) = [own for own in held if isinstance(own, KvCache)]
    return cache.token_bytes + (cache.sliding.token_bytes if cache.sliding else 0)


def _follow(path, rank, ranks):
    from benchmarks.gpu.interpreter import interpreted

    group = _join(path, int(rank), int(ranks))
    for folder, kernels, settings in map(json.loads, sys.stdin):
        with interpreted() if kernels else nullcontext():
            run = Engine.follow(folder, EngineConfig(**SETTINGS | settings), group, kernels)
            with suppress(AttributeError):
                run()


if __name__ == "__main__":
    _follow(*sys.argv[1:])
