import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tinsmith_worker.engine import SamplingOptions
from tinsmith_worker.engine.sampling.truncation import process


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, 0, 1.0), (1.0, 7, 1.0), (1.0, 0, 0.3), (3.0, 0, 0.9), (0.7, 50, 0.8)]
)
def test_processing_equals_that_of_transformers(temperature, top_k, top_p):
    logits = 3 * torch.randn(4, 3000, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 3000), TopPLogitsWarper(top_p)]:
        expected = warper(None, expected)
    options = SamplingOptions(1, temperature=temperature, top_k=top_k, top_p=top_p)
    torch.testing.assert_close(process(logits.log_softmax(-1), options), expected.log_softmax(-1))


@pytest.mark.parametrize("temperature", [0, 1e-300])
def test_the_coldest_temperatures_are_greedy(temperature):
    logprobs = torch.tensor([[0.2, 0.5, 0.3]]).log()
    assert process(logprobs, SamplingOptions(1, temperature=temperature)).exp().tolist() == [[0, 1, 0]]
