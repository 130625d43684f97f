"""vLLM samples for a worker of several ranks, which check it together and take what it cannot serve."""

import pytest

import tinsmith
from tests.support.ranks import LAYOUTS
from tests.support.services import PROBE, close, probe, probe_sampler, train
from tests.support.vllm import VllmService


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_samples_from_the_weights_that_the_ranks_train(model, tmp_path, layout):
    with (
        VllmService(model, tmp_path, *LAYOUTS[layout], "--vllm-fallback=engine") as service,
        service.client() as client,
    ):
        trainer = train(client.create_lora_training_client(model, rank=4, train_unembed=False), range(2))
        sampler = trainer.save_weights_and_get_sampling_client()
        assert close(probe_sampler(sampler), probe(trainer))
        asked = [tinsmith.SamplingParams(max_tokens=4, temperature=temperature) for temperature in (1, 3)]
        assert [sampler.sample(PROBE, 2, params).result().engine == "vllm" for params in asked] == [True, False]
