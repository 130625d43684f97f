"""How the tests are run. The fixtures that all share are in support/fixtures.py."""

import gc
import os

import pytest

import benchmarks  # noqa: F401 - It keeps PEFT from fetching a kernel from the hub.

LONGEST_FIRST = [
    "test_02_durable.py",
    "test_failover.py",
    "test_windows.py",
    "test_demo.py",
    "test_tool_logs.py",
    "test_installed_kernels.py",
    "test_families.py",
    "test_templates.py",
    "test_suite.py",
    "test_serve.py",
    "test_operating.py",
    "test_sharded.py",
    "test_ranks.py",
    "test_sampler_pool.py",
    "test_quotas.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    config = session.config
    if config.pluginmanager.has_plugin("dsession"):  # It only hands tests out, and all wait while it imports.
        return (yield)
    # Imports make millions of objects that live for good, and every full collection would look through them.
    gc.disable()
    try:
        config.pluginmanager.import_plugin("tests.support.fixtures")
        if hasattr(config, "workerinput"):
            _use_one_thread()
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """So that the processes finish together."""
    rank = {name: index for index, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))


def _use_one_thread():
    """For test processes and their services alike: side by side, spinning OpenMP pools starve each other."""
    import torch

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
