"""A kernel that was chosen by its time stays with the model."""

import pytest

from tests.support.services import Service, train


@pytest.mark.slow
def test_a_later_worker_repeats_the_choice_although_its_timing_would_differ(llama, tmp_path):
    service = Service(llama, tmp_path)
    for fastest in ("theirs", "ours", "ours"):
        with service.fault("fastest", fastest), service, service.client() as client:
            train(client.create_lora_training_client(llama, rank=2), [0])
    assert (service.faults / "chosen").read_text().split() == ["theirs"] * 3
