"""The scalar head, entropy and pairs in the engine, against stock transformers and PEFT."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.engines import count_passes, random_run, run, sample_job, tiny_engine, tokens
from tests.support.models import tiny_model
from tests.support.oracle import Oracle, relative_error
from tinsmith_worker.engine import Datum, TrainJob

TOLERANCE = 1e-4
BRADLEY_TERRY = {"margin": 0, "center_coeff": 0, "scale": 1}


class HeadOracle(Oracle):
    def __init__(self, architecture, lora_run):
        weights = dict(lora_run.state.adapter.layout.views(lora_run.state.adapter.flat))
        self.head = weights.pop("score.weight")[0].clone().requires_grad_()
        super().__init__(tiny_model(architecture), weights, 4)

    def read(self, sequence):
        output = self.model(input_ids=torch.tensor(sequence[None]), use_cache=False, output_hidden_states=True)
        return output.hidden_states[-1][0] @ self.head, torch.distributions.Categorical(logits=output.logits[0])

    def gradient(self):
        return torch.cat([self.flat("grad"), self.head.grad])


def pairs(count, prompt_tokens=10):
    """Within a pair the prompt is shared, and the replies' first tokens differ."""
    prompts = [np.append(pair, tokens(prompt_tokens - 1, pair)) for pair in range(count)]
    return [np.concatenate([p, [side], tokens(2 + side, n)]) for n, p in enumerate(prompts) for side in (1, 0)]


@pytest.mark.parametrize("settings", [{}, {"pass_tokens": 12, "activation_bytes": 1}], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2", "qwen3_5", "jamba"])
def test_a_reward_model_trains_and_scores(architecture, settings):
    engine, sequences = tiny_engine(architecture, **settings), pairs(3)
    lora_run = random_run(engine, scalar_head=True, train_unembed=False)
    oracle = HeadOracle(architecture, lora_run)
    values = [oracle.read(sequence)[0] for sequence in sequences]
    last = torch.stack([own[-1] for own in values])
    (loss := -F.logsigmoid(last[::2] - last[1::2]).sum()).backward()

    result = run(engine, TrainJob(lora_run, [Datum(s, {}) for s in sequences], "bradley_terry", BRADLEY_TERRY))
    np.testing.assert_allclose(np.concatenate(result.values), torch.cat(values).detach(), atol=TOLERANCE)
    assert result.metrics["loss:sum"] == pytest.approx(loss.item(), rel=TOLERANCE)
    assert relative_error(lora_run.state.gradient, oracle.gradient()) < TOLERANCE
    for _ in ("computed", "from the prefix cache"):
        scored = run(engine, *(sample_job(s, 1, lora_run, max_tokens=0, score=True) for s in sequences))
        np.testing.assert_allclose([each.score for each in scored], last.detach(), atol=TOLERANCE)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5", "jamba"])
def test_forward_gives_values_and_entropy(architecture):
    engine, sequence = tiny_engine(architecture, logit_rows=3), tokens(12)
    lora_run = random_run(engine, scalar_head=True)
    example = Datum(sequence[:-1], {"target_tokens": sequence[1:], "weights": np.ones(11)})
    result = run(
        engine, TrainJob(lora_run, [example], "cross_entropy", backward=False, with_entropy=True, with_values=True)
    )
    with torch.no_grad():
        values, rows = HeadOracle(architecture, lora_run).read(sequence[:-1])
    np.testing.assert_allclose(result.values[0], values, atol=TOLERANCE)
    np.testing.assert_allclose(result.entropy[0], rows.entropy(), atol=TOLERANCE)


@pytest.mark.parametrize("pass_tokens", [4, 30, 1000])
def test_a_pair_is_never_split_and_its_prompt_is_computed_once(pass_tokens):
    engine, sequences = tiny_engine(pass_tokens=pass_tokens), pairs(5)
    lora_run, passes = random_run(engine, scalar_head=True), count_passes(engine)
    run(engine, TrainJob(lora_run, [Datum(s, {}) for s in sequences], "bradley_terry", BRADLEY_TERRY))
    pair_tokens = 10 + 4 + 3
    assert sum(passes) == 5 * pair_tokens
    assert all(size % pair_tokens == 0 for size in passes)
    assert (len(passes) == 1) == (pass_tokens == 1000)
