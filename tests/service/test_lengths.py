"""A small KV cache limits samples, and not training."""

import pytest

import tinsmith
from tests.support.commands import tinsmith_command, write_rows
from tests.support.engines import tokens
from tests.support.models import CONTEXT
from tests.support.services import Service, batch

pytestmark = pytest.mark.slow


def test_datums_can_be_longer_than_the_kv_cache(model, tmp_path):
    with Service(model, tmp_path / "home", "--kv-cache-tokens=32") as service, service.client() as client:
        trainer = client.create_lora_training_client(model, rank=4)
        assert client.get_server_capabilities().supported_models[0].max_context_length == 32
        result = trainer.forward_backward(batch(0, 1, CONTEXT + 1), "cross_entropy").result()
        assert len(result.loss_fn_outputs[0]["logprobs"].tolist()) == CONTEXT
        with pytest.raises(tinsmith.BadRequestError, match=f"the context length is {CONTEXT}"):
            trainer.forward(batch(0, 1, CONTEXT + 2), "cross_entropy").result()
        with pytest.raises(tinsmith.BadRequestError, match="the context length is 32"):
            client.create_sampling_client(base_model=model).compute_logprobs(tokens(33)).result()

        rows = write_rows(tmp_path / "rows.jsonl", [{"text": f"{number} {'tin ' * 20}"} for number in range(8)])
        recipe = ["train", "sft", f"--model={model}", f"--data={rows}", "--batch-size=4", "--steps=1"]
        assert "the row has" in tinsmith_command(service, *recipe, f"--out={tmp_path / 'short'}", fail=True)
        tinsmith_command(service, *recipe, f"--out={tmp_path / 'long'}", "--max-length=100")
