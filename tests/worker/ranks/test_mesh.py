"""Two replicas of two tensor ranks each, on one mesh."""

import pytest

from tests.support.families import FAMILIES
from tests.support.grids import assert_alike, data_ranks, one_rank, results
from tinsmith_worker.base_model import describe_anatomy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def load():
    with data_ranks(4) as load:
        yield load


@pytest.mark.parametrize(
    ("family", "tensor", "sharded", "most"),
    [("llama3", 2, False, 0.55), ("llama3", 2, True, 0.3), ("qwen3_5_moe", 2, True, 0.35), ("llama3", 1, True, 0.3)],
)
def test_four_ranks_match_one(load, family, tensor, sharded, most, tmp_path):
    single = one_rank(folder := FAMILIES[family].save(tmp_path))
    with load(folder, sharded, tensor) as engine:
        assert engine.fallback_reason is None
        assert_alike(results(engine), results(single))
        assert describe_anatomy(engine) == describe_anatomy(single)
        assert engine.model.weight_bytes < most * single.model.weight_bytes


def test_a_kernel_that_fails_on_one_rank_is_off_on_the_whole_mesh(load, model):
    with load(model, True, 2, contested=True) as engine:
        assert engine.kernels.active == ("timed", "half_broken")
