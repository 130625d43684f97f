"""How a batch is divided among replicas, and where samples go."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import sample_job, sft_job, tokens
from tests.support.slices import long_datums
from tinsmith_worker.engine import Datum, TrainJob
from tinsmith_worker.engine.config import Budgets
from tinsmith_worker.ranks.data.routing import SampleRouter
from tinsmith_worker.ranks.data.shares import divide

BUDGETS = Budgets(pass_tokens=256, kv_cache_tokens=0, max_sequences=0, activation_bytes=0, logit_rows=0)


def grouped(*groups, system=()):
    """Each group is the length of its prompt, and then those of its replies."""
    datums, owners = [], []
    for group, (prompt, *replies) in enumerate(groups):
        for index, reply in enumerate(replies):
            sequence = np.r_[system, group, tokens(prompt, group), index, tokens(reply, index)].astype(int)
            weights = np.arange(len(sequence) - 1) >= len(system) + prompt
            datums.append(Datum(sequence[:-1], {"target_tokens": sequence[1:], "weights": weights}))
            owners.append(group)
    return TrainJob(None, datums, "cross_entropy"), np.array(owners)


@given(st.lists(st.lists(st.integers(2, 50), min_size=2, max_size=5), min_size=1, max_size=12), st.integers(1, 5))
def test_every_datum_is_in_one_share_with_the_rest_of_its_group(groups, count):
    job, owners = grouped(*groups, system=tokens(12))
    shares = divide(job, count, BUDGETS)
    assert len(shares) <= count and sorted(index for share in shares for index in share) == list(range(len(owners)))
    assert sum(len(set(owners[share])) for share in shares) == len(groups)


def test_shares_are_balanced_by_tokens_and_not_by_datums():
    job, owners = grouped((5, 60), (5, 200), (5, 70), (5, 30), (5, 20))
    assert sorted(sorted(owners[share]) for share in divide(job, 2, BUDGETS)) == [[0, 2, 3, 4], [1]]


def test_a_shared_prompt_counts_once():
    job, owners = grouped((100, *[2] * 10), (5, 60), (5, 60), (100, *[2] * 10))
    assert [len(share) for share in divide(job, 3, BUDGETS) if 1 in owners[share]] == [2]


def test_questions_about_one_document_stay_together():
    sequences = [np.r_[tokens(100, document), tokens(10, 5 + n)] for n in range(3) for document in range(2)]
    assert sorted(divide(sft_job(None, sequences), 2, BUDGETS)) == [[0, 2, 4], [1, 3, 5]]


def test_a_group_is_divided_only_if_one_rank_would_divide_it():
    assert [len(divide(grouped((20, *[60] * size))[0], 2, BUDGETS)) for size in (4, 8)] == [1, 2]


def test_a_tiny_batch_stays_whole():
    assert divide(sft_job(None, [tokens(9, n) for n in range(4)]), 2, BUDGETS) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("loss", ["dpo", "bradley_terry"])
def test_a_pair_is_never_divided(loss):
    datums = [Datum(tokens(60, n), own.inputs) for n, own in enumerate(long_datums(loss))]
    assert sorted(divide(TrainJob(None, datums, loss), 4, BUDGETS)) == [[0, 1], [2, 3]]


def test_a_sample_follows_its_prefix_unless_that_replica_is_busier():
    router, first, second = SampleRouter(2), tokens(100, 1), tokens(100, 2)
    jobs = [sample_job(prompt) for prompt in (first, second)]
    assert list(map(router.choose, jobs)) == [0, 1]
    for job in jobs:
        job.future.cancel()
    stranger = sample_job(second, tenant="other")
    assert router.choose(stranger) == 0
    stranger.future.cancel()
    assert router.choose(sample_job(np.r_[second, 1, 2], count=50)) == 1
    assert router.choose(sample_job(second)) == 0
