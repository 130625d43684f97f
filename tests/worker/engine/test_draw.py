import numpy as np
import torch

from tests.support.engines import sample_job
from tinsmith_worker.engine.sampling.draw import draw, next_noise, noise
from tinsmith_worker.engine.sampling.sequence import Results, Sample


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.3, 0.0, 0.05, 0.15, 0.01, 0.09, 0.0, 0.2, 0.04, 0.06, 0.1])
    count = 40_000
    drawn = draw(probabilities.log().expand(count, -1), noise(np.random.default_rng(0), count, 1, 11))[:, 0]
    deviation = (probabilities * (1 - probabilities) / count).sqrt()
    assert ((drawn.bincount() / count - probabilities).abs() <= 4 * deviation).all()


def test_rounding_does_not_change_draws_from_a_long_tail():
    torch.manual_seed(0)
    logits = torch.randn(200, 50_000)
    times = noise(np.random.default_rng(0), 200, 1, 50_000)
    first, second = (draw((logits + 1e-5 * torch.randn_like(logits)).log_softmax(-1), times) for _ in range(2))
    assert torch.equal(first, second)


def test_noise_that_is_fetched_in_blocks_follows_the_stream_and_stays_until_it_is_used():
    job = sample_job([1], max_tokens=25, seed=5)
    sample, twin = (Sample(job, Results.awaited_by(job)) for _ in range(2))
    for _ in range(25):
        expected = twin.random.standard_exponential((1, 2, 1, 100)).astype(np.float32)
        for _ in range(2):
            np.testing.assert_array_equal(next_noise([sample], 10_000), expected)
        sample.expect(0)
