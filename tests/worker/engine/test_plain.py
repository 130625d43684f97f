"""The plain path against transformers and PEFT."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.engines import oracle_for, random_run, run, sample_job, sft_job, tokens
from tests.support.families import BODY, LATENT
from tests.support.models import COMMON, DECODER, VOCAB, tiny_model
from tests.support.oracle import relative_error
from tests.support.ranks import SETTINGS, gloo_ranks
from tests.worker.engine.test_sharded import assert_alike, results
from tinsmith_worker.engine import Engine, EngineConfig

LOGIT_ROWS = 5
CONFIG = EngineConfig(device="cpu", kv_cache_tokens=512, logit_rows=LOGIT_ROWS, pass_tokens=16)
SMALL = COMMON | {"hidden_size": 32, "num_hidden_layers": 2}
GRIFFIN = {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 6, "logits_soft_cap": 2.0}
SPARSE = {"first_k_dense_replace": 9, "index_topk": 16, "index_n_heads": 32, "index_head_dim": 16}
# Each has its settings, the attention that it should get, and whether decoding can use its cache.
MODELS = {
    "recurrent_gemma": (DECODER | GRIFFIN, "sdpa", False),  # It caps its logits under a name of its own.
    "mamba": (SMALL | {"state_size": 4}, "eager", True),
    "rwkv": (SMALL, "eager", True),
    "bloom": (SMALL | {"n_head": 4}, "eager", True),
    "hyperclovax": (DECODER | {"logits_scaling": 2.0}, "sdpa", True),  # It multiplies where Granite divides.
    # It has a linear layer between the decoder and the unembedding.
    "bert": (SMALL | {"num_attention_heads": 4, "intermediate_size": 48, "is_decoder": True}, "sdpa", True),
    "deepseek_v32": (BODY | LATENT | SPARSE, "sdpa", True),  # Attention turns sparse only beyond the check's length.
}


def build(name):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **MODELS[name][0])
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


class MostLogitRows(TorchDispatchMode):
    """Sees every tensor that an operation makes, in the backward pass too."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB,) and not func.is_view:
            self.rows = max(self.rows, result.numel() // VOCAB)
        return result


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "recurrent_gemma" else pytest.mark.slow) for name in MODELS]
)
def test_it_matches_without_ever_holding_more_than_a_chunk_of_logits(name):
    _, attention, cached = MODELS[name]
    engine = Engine(build(name), None, CONFIG)
    assert engine.fallback_reason
    assert engine.model.config._attn_implementation == attention
    assert bool(engine._sampler._backend._cache_name) == cached
    runs, prompt = [random_run(engine, 4, 1, train_unembed=True), random_run(engine, 2, 2)], tokens(23)
    samples = [sample_job(prompt, 1, own, str(i), max_tokens=3, scored_prompt_tokens=22) for i, own in enumerate(runs)]
    with MostLogitRows() as most:
        sampled = run(engine, *samples)
        jobs = [sft_job(own, [np.r_[prompt, s.completions[0].tokens]]) for own, s in zip(runs, sampled, strict=True)]
        trained = run(engine, *jobs)
    assert most.rows == LOGIT_ROWS
    for own, sample, job, result in zip(runs, sampled, jobs, trained, strict=True):
        oracle = oracle_for(own, build(name))
        for parameter in oracle.parameters.values():  # No gradient reaches sparse attention's indexer.
            parameter.grad = torch.zeros_like(parameter)
        _, [expected] = oracle.backward(job.datums, "cross_entropy", {})
        np.testing.assert_allclose(result.logprobs[0], expected, atol=1e-4)
        np.testing.assert_allclose([*sample.prompt_logprobs, *sample.completions[0].logprobs], expected, atol=1e-4)
        assert relative_error(own.state.gradient, oracle.flat("grad")) < 1e-4


@pytest.mark.parametrize(("cap", "attention"), [(None, "sdpa"), (1e4, "eager")])
def test_a_cap_on_scores_keeps_eager_attention_even_if_no_logit_of_the_check_shows_it(cap, attention):
    model = tiny_model("gemma2", attn_logit_softcapping=cap)
    model._supports_sdpa = model.model._supports_sdpa = True  # As transformers 5.17 says, whose SDPA drops the cap.
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits * 2))
    engine = Engine(model, None, CONFIG)
    assert engine.fallback_reason
    assert engine.model.config._attn_implementation == attention


@pytest.mark.slow
def test_two_ranks_match_one(tmp_path):
    build("recurrent_gemma").save_pretrained(tmp_path)
    single = Engine.load(str(tmp_path), EngineConfig(**SETTINGS))
    with gloo_ranks(2) as load, load(str(tmp_path), logit_rows=LOGIT_ROWS) as engine:
        assert engine.fallback_reason
        assert_alike(results(engine, train_unembed=True), results(single, train_unembed=True))
