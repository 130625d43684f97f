import numpy as np
import pytest
import torch

from tests.support.engines import sample_job
from tinsmith_worker.engine.kernels.cpu.install import choose_operators
from tinsmith_worker.engine.layers.softmaxes import Softmaxes
from tinsmith_worker.engine.sampling.draw import next_noise, noise
from tinsmith_worker.engine.sampling.sequence import Results, Sample

KERNEL = choose_operators(torch.device("cpu"), torch.float32).softmaxes


@pytest.fixture(params=[Softmaxes(), KERNEL], ids=["reference", "kernel"])
def draw(request):
    return lambda logprobs, times: request.param.race(logprobs, torch.from_numpy(times))


@pytest.mark.parametrize("vocab", [1, 7, 1000, 151_939])
@pytest.mark.parametrize("spread", [0, 3, 100])
def test_the_kernel_has_the_softmax_of_float64_beside_rows_that_are_not_finite(vocab, spread):
    logits = spread * torch.randn(6, vocab, generator=torch.Generator().manual_seed(vocab))
    logits[1, 1::2], logits[2, 0], logits[3, -1], logits[4, -1], logits[5] = (
        -torch.inf,
        20,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    expected, logprobs = logits[:3].double().log_softmax(-1), KERNEL.log_softmax(logits)
    torch.testing.assert_close(logprobs[:3], expected.float(), atol=1e-6, rtol=3e-7)
    assert logprobs[3:].isnan().all()
    drawn = KERNEL.race(logprobs, torch.from_numpy(noise(np.random.default_rng(0), 6, 50, vocab)))
    assert 0 <= drawn.min() <= drawn.max() < vocab and (logprobs.gather(1, drawn)[:3] > -30).all()
    read, entropy = KERNEL.to_probabilities(logits, torch.arange(3), drawn[:3, 0], with_entropy=True)
    assert torch.equal(read, logprobs[torch.arange(3), drawn[:3, 0]])
    torch.testing.assert_close(logits[:3], expected.exp().float(), atol=1e-9, rtol=1e-5)
    torch.testing.assert_close(entropy[:3], torch.special.entr(expected.exp()).sum(-1).float())


def test_draws_follow_the_distribution(draw):
    probabilities = torch.tensor([0.3, 0.0, 0.05, 0.15, 0.01, 0.09, 0.0, 0.2, 0.04, 0.06, 0.1])
    count = 40_000
    drawn = draw(probabilities.log().expand(count, -1), noise(np.random.default_rng(0), count, 1, 11))[:, 0]
    deviation = (probabilities * (1 - probabilities) / count).sqrt()
    assert ((drawn.bincount() / count - probabilities).abs() <= 4 * deviation).all()


def test_rounding_does_not_change_draws_from_a_long_tail(draw):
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
