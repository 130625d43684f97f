"""On a CPU in float32, a token's logprob depends on the weights and its prefix alone, and a gradient on its own calls.

Every comparison here is of bits.
"""

import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import SMOL, tiny_model
from tests.support.ranks import gloo_ranks
from tinsmith_worker.engine import AdamSettings, Datum, Engine, EngineConfig, Run, TrainJob
from tinsmith_worker.engine.kernels.cpu import install
from tinsmith_worker.engine.layers import invariant

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack GCC")
CONFIG = EngineConfig(device="cpu", kv_cache_tokens=2048, pass_tokens=256)
CRAMPED = replace(CONFIG, pass_tokens=19, activation_bytes=200_000, logit_rows=5, max_sequences=4)
ADAM = AdamSettings(learning_rate=0.01, grad_clip_norm=0.1)
ARCHITECTURES = list({own.title: name for name, own in reversed(FAMILIES.items()) if own.path == "fast"}.values())
QUICK = ("llama3", "deepseek_v3")


def odd_model(name):
    """No width that can be chosen freely is a multiple of a vector."""
    family = FAMILIES[name]
    if not family.available:
        pytest.skip("this transformers lacks it")
    settings = family.settings.get("text_config", family.settings)
    odd = {"intermediate_size": 51, "moe_intermediate_size": 27, "shared_expert_intermediate_size": 35}
    odd |= {"kv_lora_rank": 21, "qk_nope_head_dim": 10, "v_head_dim": 13, "hidden_size_per_layer_input": 7}
    if not {"mamba_n_heads", "original_max_position_embeddings"} & {*settings}:
        odd["hidden_size"] = 50 if name.startswith("qwen3") else 72
    if "mrope_section" not in settings.get("rope_parameters", {}):
        odd["head_dim"] = 20 if "rope_parameters" not in settings else 24
    model = family.model(**{key: value for key, value in odd.items() if settings.get(key)})
    model.set_experts_implementation("eager")  # The stock grouped product refuses such widths.
    return model


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Crowd:
    """Runs jobs among a random load of other tenants, whose adapters have other ranks."""

    def __init__(self, engine, seed):
        self.engine, self.random = engine, np.random.default_rng(seed)
        self.others = [random_run(engine, rank, rank, f"tenant {rank}", scalar_head=rank == 1) for rank in (1, 17)]

    def run(self, job, thread_count):
        jobs = [job, *(self._job(job, other) for other in self.others)]
        with threads(thread_count):
            run(self.engine, *self.random.permutation(jobs))
        return job.future.result(0)

    def _job(self, like, other):
        length, seed = self.random.integers(2, 30), self.random.integers(1000)
        if hasattr(like, "datums"):
            return sft_job(other, [tokens(length, seed)], backward=like.backward)
        count, reply = self.random.integers(1, 4, size=2).tolist()
        return sample_job(tokens(length, seed), count, other, tenant=other.tenant, max_tokens=2 * reply)


def same(found, expected, way, gap=0.0):
    found, expected = np.concatenate(found), np.concatenate(expected)
    assert np.isfinite(expected).all() and found.shape == expected.shape
    assert abs(found - expected).max() <= gap, f"{way}: {np.sum(found != expected)} of {len(found)} differ"


def check_exact(engine, length=23, reply=7, thread_counts=(3,), gap=0.0):
    """Samples and trains alone on one thread, and then computes the same tokens in every other way."""
    own, prompt, crowd = random_run(engine, rank=5, seed=5), tokens(length, 1), Crowd(engine, length)

    def draw(version):
        return sample_job(prompt, 3, own, version, max_tokens=reply, scored_prompt_tokens=length - 1)

    def logprobs(result):
        return [np.r_[result.prompt_logprobs, completion.logprobs] for completion in result.completions]

    def score(sequence, version, count):
        return sample_job(sequence, 1, own, version, max_tokens=0, scored_prompt_tokens=count)

    def step(lora_run):
        return [engine.optim_step(lora_run.state, ADAM)[0].adapter.flat.numpy()]

    with threads(1):
        sampled = logprobs(first := run(engine, draw("alone")))
        sequences = [np.r_[prompt, completion.tokens] for completion in first.completions]
        trained = run(engine, sft_job(alone := Run(own.state), sequences)).logprobs
        weights = step(alone)
    same(trained, sampled, "training and sampling", gap)
    for count in thread_counts:
        same(logprobs(crowd.run(draw(f"crowded {count}"), count)), sampled, "decoding")
        scored = crowd.run(score(sequences[0], f"new {count}", length + reply - 1), count)
        same([scored.prompt_logprobs], sampled[:1], "prefill")
        scored = crowd.run(score(sequences[1], f"new {count}", reply - 1), count)
        same([scored.prompt_logprobs], [sampled[1][length:]], "prefill after a cached prefix")
        assert scored.cached_tokens or engine.budgets.state_slots
        same(crowd.run(sft_job(own, sequences[2:], backward=False), count).logprobs, trained[2:], "forward")
        same(crowd.run(sft_job(crowded := Run(own.state), sequences), count).logprobs, trained, "training")
        same([crowded.state.gradient.numpy()], [alone.state.gradient.numpy()], "gradient")
        with threads(count):
            same(step(crowded), weights, "step")
    assert engine.model.exact
    return trained


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ARCHITECTURES]
)
def test_every_way_to_compute_a_token_gives_the_same_bits(name):
    check_exact(Engine(odd_model(name), None, CONFIG))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "gemma3n", "deepseek_v3", "qwen3_5_moe", "granite4"])
def test_budgets_change_no_logprob(name):
    """Prefills are cut short, datums are cut or computed again, and logits come in small chunks."""
    same(*(check_exact(Engine(odd_model(name), None, config), reply=3) for config in (CONFIG, CRAMPED)), "budgets")


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu", "mish"])
def test_tensors_that_threads_share(activation):
    model = tiny_model("llama", hidden_size=48, intermediate_size=1001, head_dim=6, hidden_act=activation)
    check_exact(Engine(model, None, CONFIG), length=140, thread_counts=(2, 5) if activation == "silu" else [3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "gemma3n", "deepseek_v3", "granite4"])
def test_wide_layers_of_other_kinds(name):
    wide = {"num_experts_per_tok": 5, "intermediate_size": 204, "moe_intermediate_size": 204, "hidden_size": 520}
    wide |= {"n_group": 1, "mamba_n_heads": 65}
    settings = FAMILIES[name].settings.get("text_config", FAMILIES[name].settings)
    model = FAMILIES[name].model(**{key: value for key, value in wide.items() if key in settings})
    check_exact(Engine(model, None, CONFIG), length=70, reply=3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lanes"), [("gpt_oss", 16), ("deepseek_v3", 16), ("qwen3_5", 16), ("qwen3_5", 4)])
def test_vectors_of_other_sizes(name, lanes, monkeypatch):
    """GCC splits vectors that are wider than the CPU's."""
    monkeypatch.setitem(install.LANES, torch.backends.cpu.get_cpu_capability(), lanes)
    check_exact(Engine(odd_model(name), None, CONFIG))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("qwen3", "int8"), ("deepseek_v3", "int4")])
def test_quantized_bases(name, kind, tmp_path):
    check_exact(Engine.load(FAMILIES[name].save(tmp_path), replace(CONFIG, quantize=kind)))


@pytest.mark.slow
def test_two_ranks(tmp_path):
    """A sum of two terms has only one order. The trainer alone takes the softmax in a part on each rank."""
    with gloo_ranks(2) as load:
        for name in ("deepseek_v3", "qwen3_5_moe"):
            with load(FAMILIES[name].save(tmp_path / name)) as engine:
                check_exact(engine, thread_counts=[1], gap=1e-5)


@pytest.mark.slow
def test_a_published_model():
    check_exact(Engine.load(SMOL, CONFIG), thread_counts=[2])


def test_a_scalar_head():
    engine = Engine(odd_model("llama3"), None, CONFIG)
    own, crowd, sequence = random_run(engine, scalar_head=True), Crowd(engine, 0), tokens(21)

    def job(lora_run):
        inputs = {"target_tokens": sequence, "returns": np.linspace(-1, 1, 21), "values": np.zeros(21)}
        return TrainJob(lora_run, [Datum(sequence, inputs)], "value")

    with threads(1):
        (expected,) = run(engine, job(own)).values
    scores = [crowd.run(sample_job(sequence[:end], 1, own, max_tokens=0, score=True), 2).score for end in range(1, 22)]
    same([scores], [expected], "scoring")
    same(crowd.run(job(crowded := Run(replace(own.state, gradient=None))), 3).values, [expected], "training")
    same([crowded.state.gradient.numpy()], [own.state.gradient.numpy()], "gradient")


@pytest.mark.parametrize("name", ["llama3", "qwen3", "gemma3"])
def test_the_usual_dense_models_pay_for_no_interception(name, monkeypatch):
    monkeypatch.delattr(invariant, "_Replacing")
    engine = Engine(FAMILIES[name].model(), None, CONFIG)
    assert engine.fallback_reason is None and engine.model.exact
