"""A chunk's softmax on the device, where sums over repeated indices must keep their order."""

from types import SimpleNamespace

import numpy as np
import torch

from tinsmith_worker.engine.layers.softmaxes import Softmaxes
from tinsmith_worker.engine.lora.routes import Route
from tinsmith_worker.engine.model.softmax import Chunk, LocalSoftmax


def test_many_targets_on_few_rows_give_autograds_gradient_and_the_same_bits_again(device):
    random, seeded = np.random.default_rng(0), torch.Generator().manual_seed(0)
    shapes = (9, 16), (50, 16), (2, 4000)
    features_TD, head_VD, slopes = (torch.randn(shape, generator=seeded).to(device) for shape in shapes)
    chunk = Chunk(np.array([1, 4, 8]), random.integers(3, size=4000), random.integers(50, size=4000), 0.7, True)
    backend = SimpleNamespace(logits=lambda features_RD, routes: features_RD @ head_VD.T, softmaxes=Softmaxes())
    first, *others = (LocalSoftmax(backend, features_TD, Route(0, 9, None), chunk).backward(*slopes) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)

    features_RD = features_TD.cpu().double()[chunk.nodes_R].requires_grad_()
    logprobs_RV = (features_RD @ head_VD.cpu().double().T / chunk.temperature).log_softmax(-1)
    entropy_R = -(logprobs_RV.exp() * logprobs_RV).sum(-1)
    outputs = torch.stack([logprobs_RV[chunk.rows_N, chunk.tokens_N], entropy_R[chunk.rows_N]])
    (expected,) = torch.autograd.grad(outputs, features_RD, slopes.cpu().double())
    assert (first.cpu() - expected).norm() < 1e-4 * expected.norm()
