"""Which of several workers a sample goes to."""

from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.engines import tokens
from tinsmith_service.cluster.spreading import Spreader
from tinsmith_service.core.deployment import SampleOrder

WORKERS = ["a", "b", "c", "d"]


def order(prompt, new_tokens=32, run="run", version=1):
    return SampleOrder("m", "t", f"{run}:v{version}", run, None, prompt, len(prompt) + new_tokens, b"")


@pytest.fixture
def spreader():
    return Spreader()


@pytest.fixture
def keep_open(spreader):
    with ExitStack() as stack:
        yield lambda order, workers=WORKERS: stack.enter_context(spreader.place(order, workers))


def ended(spreader, order):
    with spreader.place(order, WORKERS) as worker:
        return worker


def test_one_run_fills_all_workers_evenly_and_equal_prompts_stay_together(keep_open):
    places = [{keep_open(order(tokens(100, seed))) for _ in range(8)} for seed in range(12)]
    assert all(len(own) == 1 for own in places)
    assert Counter(own.pop() for own in places) == dict.fromkeys(WORKERS, 3)


def test_a_large_request_counts_for_more(keep_open):
    busy = keep_open(order(tokens(10), new_tokens=10_000))
    assert busy not in {keep_open(order(tokens(10, seed))) for seed in range(1, 30)}


def test_a_prompt_leaves_a_worker_that_is_gone(keep_open):
    first = keep_open(order(tokens(10)))
    assert keep_open(order(tokens(10)), [worker for worker in WORKERS if worker != first]) != first


def test_a_small_run_keeps_to_one_worker_and_runs_differ(spreader):
    places = [{ended(spreader, order(tokens(20, v), run=run, version=v)) for v in range(5)} for run in "rstuvwxyz"]
    assert all(len(own) == 1 for own in places) and len(set().union(*places)) > 1


def test_a_later_turn_follows_its_prefix_unless_that_worker_is_far_busier(spreader, keep_open):
    first = tokens(640)
    home = ended(spreader, order(first))
    keep_open(order(tokens(10, 1), new_tokens=100), [home])
    assert ended(spreader, order(np.r_[first, tokens(30, 2)])) == home
    assert ended(spreader, order(np.r_[first, tokens(30, 2)], version=2)) != home
    keep_open(order(tokens(10, 3), new_tokens=1000), [home])
    assert ended(spreader, order(np.r_[first, tokens(30, 4)])) != home
