"""Workers on one machine would all choose the same GPUs for vLLM, so the operator must choose."""

import asyncio
from contextlib import contextmanager

import pytest

from tinsmith.errors import RequestFailedError, TinsmithError
from tinsmith_service.core import Wakeups
from tinsmith_service.embedded.model_host import ModelHost
from tinsmith_service.embedded.store import opened_store
from tinsmith_service.embedded.supervisor import EmbeddedWorkers, WorkerProcess
from tinsmith_service.local import cluster
from tinsmith_store.process.settings import EngineSettings, LocalClusterSettings, WorkerSettings

PLAIN, PLACED = "vllm serve", "env CUDA_VISIBLE_DEVICES=1 vllm serve"
DIVIDED = f"{PLACED} --gpu_memory_utilization=0.45"
GPUS, SHARE = "env CUDA_VISIBLE_DEVICES=", "--gpu-memory-utilization"


@pytest.mark.parametrize(
    ("command", "workers", "samplers", "remedies"),
    [
        (None, 2, 2, []),
        (PLAIN, 1, 1, []),
        (PLAIN, 2, 1, [GPUS]),
        (PLAIN, 2, 2, [GPUS, SHARE]),
        (f"{PLAIN} {SHARE} 0.45", 2, 2, [GPUS]),
        (PLACED, 2, 1, []),
        (PLACED, 2, 2, [SHARE]),
        (DIVIDED, 2, 2, []),
    ],
)
def test_the_refusal_names_what_the_command_lacks(command, workers, samplers, remedies):
    clash = WorkerSettings(vllm_command=command).vllm_clash(workers, samplers)
    assert [each for each in (GPUS, SHARE) if each in (clash or "")] == remedies and bool(clash) == bool(remedies)


@pytest.mark.parametrize(
    ("size", "named"), [({"workers": 2}, "2 workers.* 2 vLLMs"), ({"samplers": 1}, "2 workers.* vLLM's GPUs. Or")]
)
def test_a_cluster_on_one_machine_starts_nothing(monkeypatch, size, named):
    monkeypatch.setattr(cluster, "require_programs", lambda: pytest.fail("it goes on"))
    with pytest.raises(TinsmithError, match=named):
        cluster.run(["org/a"], LocalClusterSettings(**size), *[None] * 5, WorkerSettings(vllm_command=PLAIN), None)


@pytest.fixture
def started(monkeypatch):
    """The models whose worker has been started. Each is ready at once."""
    models = []

    async def start(process, *_):
        models.append(process.model)
        process._loaded.set()

    monkeypatch.setattr(WorkerProcess, "start", start)
    return models


@contextmanager
def hosting(home, models, command):
    with opened_store(home) as (db, _):
        settings = WorkerSettings(vllm_command=command), EngineSettings()
        yield ModelHost(db, EmbeddedWorkers(Wakeups()), models, home, *settings)


async def nothing():
    pass


def test_a_service_with_two_models_starts_no_worker(tmp_path, started):
    with hosting(tmp_path, ["org/a", "org/b"], PLAIN) as host, pytest.raises(RequestFailedError, match=GPUS):
        asyncio.run(asyncio.wait_for(host.run(nothing), 30))
    assert not started


def test_a_second_model_is_added_only_once_the_memory_is_divided(tmp_path, started):
    async def add(host):
        running = asyncio.create_task(host.run(nothing))
        try:
            await host.add("org/b", {}, lambda *_: None)
        finally:
            assert not running.done()
            running.cancel()

    with hosting(tmp_path, ["org/a"], PLACED) as host, pytest.raises(RequestFailedError, match=f"org/b: .*{SHARE}"):
        asyncio.run(add(host))
    assert started == ["org/a"]
    with hosting(tmp_path, ["org/a"], DIVIDED) as host:
        asyncio.run(add(host))
    assert started == ["org/a", "org/a", "org/b"]
