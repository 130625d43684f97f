"""These tests run on the stand-in, and with `make test-vllm` on a real vLLM."""

from functools import partialmethod

import pytest

from tests.support.models import save_tiny_model
from tests.support.vllm import REAL, VllmService
from tinsmith import ServiceClient

collect_ignore = [] if REAL else ["test_other_models.py"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """vLLM's attention on a CPU has no smaller heads."""
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("qwen3"), head_dim=32, tie_word_embeddings=False)


@pytest.fixture(autouse=True)
def runs_leave_the_unembedding_alone(monkeypatch):
    """As the docs tell users. The tests that are shared with the engine create runs of their own."""
    create = partialmethod(ServiceClient.create_lora_training_client, train_unembed=False)
    monkeypatch.setattr(ServiceClient, "create_lora_training_client", create)


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    with VllmService(model, tmp_path_factory.mktemp("home"), "--vllm-samples=32") as service:
        yield service


@pytest.fixture(scope="module")
def gap():
    return 1e-3
