import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tinsmith.protocol.draws import pack_bits
from tinsmith_worker.engine import SamplingOptions
from tinsmith_worker.engine.kernels.cpu.install import choose_operators
from tinsmith_worker.engine.layers.nucleus import sorted_nucleus
from tinsmith_worker.engine.model.shaping import Shaping
from tinsmith_worker.engine.sampling.truncation import bitmaps_on_device, greedy, truncate

KERNEL = choose_operators(torch.device("cpu"), torch.float32).nucleus


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, 0, 1.0), (1.0, 7, 1.0), (1.0, 0, 0.3), (3.0, 0, 0.9), (0.7, 50, 0.8)]
)
@pytest.mark.parametrize("nucleus", [sorted_nucleus, KERNEL], ids=["reference", "kernel"])
def test_processing_equals_that_of_transformers(nucleus, temperature, top_k, top_p):
    logits = 3 * torch.randn(4, 3000, generator=torch.Generator().manual_seed(0))
    expected = logits
    for warper in [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 3000), TopPLogitsWarper(top_p)]:
        expected = warper(None, expected)
    options = SamplingOptions(1, temperature=temperature, top_k=top_k, top_p=top_p)
    Shaping.tempered(4, temperature).apply(tempered := logits.clone())
    torch.testing.assert_close(truncate(tempered.log_softmax(-1), options, nucleus), expected.log_softmax(-1))


def test_the_coldest_temperatures_are_greedy():
    logits = torch.tensor([[0.2, 0.5, 0.3]]).log() + 100
    assert greedy(logits).exp().tolist() == [[0, 1, 0]]
    Shaping.tempered(1, 1e-300).apply(logits)
    assert logits.softmax(-1).tolist() == [[0, 1, 0]]


def test_a_gpus_bitmaps_are_those_of_numpy():
    flags = torch.rand(3, 96, generator=torch.Generator().manual_seed(0)) < 0.5
    assert bitmaps_on_device(flags).tolist() == pack_bits(flags.numpy()).tolist()


def assert_is_a_nucleus(nucleus, device, vocab, spread, top_p):
    """Rounding may move the edge, so this checks the definition: enough mass, and too little without the last tie."""
    logits = (spread * torch.randn(4, vocab, generator=torch.Generator().manual_seed(vocab))).to(device)
    logits[1], logits[2, 1::2], logits[3] = logits[1].round(), -torch.inf, torch.nan
    logprobs = logits.log_softmax(-1)
    for row, result in zip(logprobs[:3].double(), nucleus(logprobs, top_p)[:3], strict=True):
        floor = row[result > -torch.inf].min()
        assert torch.equal(result > -torch.inf, row >= floor)
        assert row[row > floor].exp().sum() - 1e-5 < top_p <= row[row >= floor].exp().sum() + 1e-5
        torch.testing.assert_close(
            result, row.where(row >= floor, -torch.inf).log_softmax(-1).float(), atol=2e-5, rtol=0
        )


TOP_PS = [1e-300, 0.01, 0.5, 0.95, 1 - 1e-12]


@pytest.mark.parametrize("vocab", [1, 7, 1000, 50_003])
@pytest.mark.parametrize("spread", [0, 0.1, 3, 100])
def test_the_kernel_keeps_a_nucleus_of_any_row_beside_one_of_nan(vocab, spread):
    for top_p in TOP_PS:
        assert_is_a_nucleus(KERNEL, "cpu", vocab, spread, top_p)
