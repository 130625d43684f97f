"""The cluster's workloads, as far as they go without starting a model."""

import sys

import pytest

from benchmarks.measure import BenchmarkError, Measurement
from benchmarks.sides.simulation.phases import simulate
from benchmarks.suite import Settings, Suite
from benchmarks.work import SOAK, Simulation, Sizes
from benchmarks.workloads import GROUPS, WORKLOADS
from tests.support.clusters import fresh_environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture(scope="module")
def suite(model):
    with Suite(Settings(model, smoke=True)) as suite:
        yield suite


@pytest.mark.parametrize("name", GROUPS["cluster"])
def test_missing_programs_are_named(suite, name, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BenchmarkError, match=r"PATH has no .*redis-server, weed; install"):
        WORKLOADS[name](suite)


def test_a_leak_of_a_kilobyte_is_not_flat(suite, monkeypatch):
    def leaking_worker(job, warm_up):
        readings, done = [], 0
        for rounds in job.arguments["stretches"]:
            done += rounds * SOAK.operations
            tokens = rounds * SOAK.runs * SOAK.tokens
            readings.append(
                {
                    "operations": rounds * SOAK.operations,
                    "steps": rounds * SOAK.runs,
                    "loss_tokens": tokens * SOAK.passes,
                    "generated_tokens": tokens * SOAK.samples,
                    "api_bytes": 2e8 + 2e6 * (len(readings) % 2),
                    "worker_bytes": 5e8 + 1000 * done,
                }
            )
        return Measurement(readings[0], readings[1:])

    monkeypatch.setattr(suite, "measure_cluster", leaking_worker)
    assert [target.verdict for target in WORKLOADS["soak"](suite).targets] == ["met", "missed"]


@pytest.mark.slow
def test_the_simulation_does_its_work_at_toy_size(suite, backing, monkeypatch):
    for name, value in fresh_environment(backing).items():
        monkeypatch.setenv(name, value)
    size = Simulation(workers=3, runs=12, tenants=2, pass_seconds=0.01, watch_seconds=0.5)
    monkeypatch.setattr(suite, "sizes", Sizes(simulation=size))
    monkeypatch.setattr(suite, "measure_cluster", lambda job: Measurement(None, [simulate(backing, **job.arguments)]))
    result = WORKLOADS["control-plane"](suite)
    assert [target.verdict for target in result.targets] == ["met", "met"]
    assert "simulation" in result.work
