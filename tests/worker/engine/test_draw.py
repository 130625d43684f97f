import numpy as np
import torch

from tinsmith_worker.engine.sampling.draw import draw


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.3, 0.0, 0.05, 0.15, 0.01, 0.09, 0.0, 0.2, 0.04, 0.06, 0.1])
    count = 40_000
    drawn = draw(probabilities.log().expand(count, -1), [np.random.default_rng(0)] * count)
    deviation = (probabilities * (1 - probabilities) / count).sqrt()
    assert ((drawn.bincount() / count - probabilities).abs() <= 4 * deviation).all()


def test_rounding_does_not_change_draws_from_a_long_tail():
    torch.manual_seed(0)
    logits = torch.randn(200, 50_000)
    first, second = (
        draw((logits + 1e-5 * torch.randn_like(logits)).log_softmax(-1), [*map(np.random.default_rng, range(200))])
        for _ in range(2)
    )
    assert torch.equal(first, second)
