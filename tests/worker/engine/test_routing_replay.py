"""The sampler records each token's experts, and a training pass repeats them."""

import functools
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from torch.overrides import TorchFunctionMode

from tests.support.engines import count_passes, oracle_for, random_run, run, sample_job, sft_job, tokens
from tests.support.families import BODY, FAMILIES, GROUPED_EXPERTS, LATENT, LOCAL_EXPERTS, Family
from tests.support.oracle import relative_error
from tests.support.ranks import gloo_ranks
from tests.support.slices import any_work_is_long  # noqa: F401
from tinsmith_worker.engine import Engine, EngineConfig, EngineError, TrainJob
from tinsmith_worker.engine.lora.experts import LoraExperts
from tinsmith_worker.engine.model.loading import load_model

GROUPED_SOFTMAX = GROUPED_EXPERTS | {"topk_method": "group_limited_greedy", "first_k_dense_replace": 0}
MODELS = FAMILIES | {"deepseek_v2": Family("", "", "DeepseekV2ForCausalLM", BODY | LATENT | GROUPED_SOFTMAX)}
ROUTERS = ["llama4", "qwen3_next", "gemma4_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4_5", "granite4"]
ROUTERS += ["nemotron_h_latent_moe", "lfm2_moe", "minimax_m2", "jamba"]
SEQUENCES = [np.r_[tokens(9), tokens(length, seed=length)] for length in (3, 7, 12)]
CONFIG = EngineConfig("cpu", kv_cache_tokens=1024)


def cases(quick, *slow):
    return [quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]


@functools.cache
def loaded(family):
    """In float32, where transformers makes the same choices. It records as it would in bfloat16."""
    engine = Engine(MODELS[family].model(), None, CONFIG)
    engine.model.routing.recorded = engine.model.routing.shape
    return engine


def any_experts(engine, rows, seed):
    layers, per_token, experts = engine.model.routing.shape
    return np.random.default_rng(seed).random((rows, layers, experts)).argsort()[..., :per_token].astype(np.uint8)


def forced_job(lora_run, sequences, records, **options):
    datums = sft_job(lora_run, sequences).datums
    datums = [replace(datum, experts=record) for datum, record in zip(datums, records, strict=True)]
    return TrainJob(lora_run, datums, "cross_entropy", **options)


def replayed_job(lora_run, prompt, result, **options):
    records = list(map(result.experts_of, result.completions))
    return forced_job(lora_run, [np.r_[prompt, own.tokens] for own in result.completions], records, **options)


class Favouring(TorchFunctionMode):
    """Makes the routers of a stock model prefer a record's experts to all others, and notes what they choose."""

    def __init__(self, record, count):
        super().__init__()
        self.record, self.count, self.chosen = record, count, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.topk, torch.Tensor.topk) or args[0].shape[1:] != (self.count,):
            return func(*args, **kwargs or {})
        favoured = args[0].detach().clone()
        for first, experts in self.record.items():
            wanted = torch.tensor(experts[:, len(self.chosen)]).long()
            favoured[first : first + len(wanted)].scatter_(1, wanted, torch.inf)
        self.chosen.append(indices := func(favoured, *args[1:], **kwargs or {}).indices)
        return args[0].gather(1, indices), indices


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", *ROUTERS])
def test_forced_experts_get_the_models_own_weights_and_gradient(family, tmp_path):
    """The datums share nine tokens: one has a record of all, one of two stretches, and one has none."""
    folder = MODELS[family].save(tmp_path)
    engine = Engine.load(folder, CONFIG)
    # The oracle cannot read the adapters of Llama 4's experts, but its attention's gradient passes the routers too.
    lora_run, whole = random_run(engine, train_mlp=family != "llama4"), any_experts(engine, 11, 0)
    oracle = oracle_for(lora_run, load_model(folder, CONFIG))
    job = forced_job(lora_run, SEQUENCES, [{0: whole}, {0: whole[:4], 6: any_experts(engine, 5, 1)}, {}])
    for datum, ours in zip(job.datums, run(engine, job).logprobs, strict=True):
        with Favouring(datum.experts, engine.model.routing.shape.experts):
            _, (theirs,) = oracle.backward([datum], "cross_entropy", {})
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert relative_error(lora_run.state.gradient, oracle.flat("grad")) < 1e-4
    free, forced = job.future.result().logprobs[2], job.future.result().logprobs[0]
    assert np.abs(free[:8] - forced[:8]).max() > 1e-2


@pytest.mark.slow
def test_a_forced_expert_keeps_its_weight_where_its_group_lost():
    engine = loaded("deepseek_v2")
    gate, experts = engine.model.decoder.layers[0].mlp.gate, any_experts(engine, 11, 0)
    inputs = []
    with (
        gate.register_forward_pre_hook(lambda _, args: inputs.extend(args)),
        engine.model.routing.watching() as choices,
    ):
        run(engine, forced_job(random_run(engine), SEQUENCES[:1], [{0: experts}], backward=False))
    shares = (inputs[0][0] @ gate.weight.T).softmax(-1).gather(1, torch.tensor(experts[:, 0]).long())
    torch.testing.assert_close(choices[0].weights_TK, 2.5 * shares)


def test_datums_share_nodes_as_far_as_their_experts_agree():
    engine = loaded("qwen3_moe")
    passes, same, other = count_passes(engine), any_experts(engine, 9, 0), any_experts(engine, 9, 1)
    for second, shared in [({0: same}, 9), ({0: same[:5], 5: other[5:]}, 5), ({}, 0)]:
        run(engine, forced_job(random_run(engine), SEQUENCES[:2], [{0: same}, second], backward=False))
        assert passes.pop() == 11 + 15 - shared


def test_shared_passes_and_recomputed_layers_keep_each_runs_experts(monkeypatch):
    engine = loaded("qwen3_moe")
    records = [[{0: any_experts(engine, 11, seed)}] * 2 for seed in (0, 1)]
    records.insert(1, [{}] * 2)

    def jobs():
        runs = [random_run(engine, seed=seed, tenant=str(seed)) for seed in range(3)]
        return [forced_job(own, SEQUENCES[:2], record) for own, record in zip(runs, records, strict=True)]

    for job in (alone := jobs()):
        run(engine, job)
    monkeypatch.setattr(type(engine.model), "recompute", property(lambda _: 1.0, lambda *_: None), raising=False)
    with engine.model.routing.watching() as choices:
        run(engine, *(together := jobs()))
    assert len(choices) == 2 * engine.model.routing.shape.layers  # One pass, each of whose layers ran twice.
    for ours, expected in zip(together, alone, strict=True):
        assert relative_error(ours.run.state.gradient, expected.run.state.gradient) < 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("any_work_is_long")
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_slices_keep_the_experts_of_their_rows(family):
    whole, sliced = loaded(family), Engine(MODELS[family].model(), None, replace(CONFIG, pass_tokens=16))
    passes, records = count_passes(sliced), [{0: any_experts(whole, 30, 0), 35: any_experts(whole, 20, 1)}]
    ours, expected = (forced_job(random_run(engine), [tokens(61)], records) for engine in (sliced, whole))
    np.testing.assert_allclose(run(sliced, ours).logprobs, run(whole, expected).logprobs, atol=1e-4)
    assert max(passes) <= 16 and relative_error(ours.run.state.gradient, expected.run.state.gradient) < 1e-4


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("family", cases("qwen3_moe", "gpt_oss", "qwen3_next", "jamba"))
def test_the_record_is_what_the_model_chose_through_cache_hits_and_preemption(family, ahead, monkeypatch):
    engine, stock = loaded(family), MODELS[family].model()
    sampler, preempted = engine._sampler, []
    sampler.looks_ahead = ahead and engine.fallback_reason is None
    sampler.resize(replace(engine.budgets, kv_cache_tokens=40, pass_tokens=5))
    preempt = sampler.scheduler._preempt
    monkeypatch.setattr(sampler.scheduler, "_preempt", lambda sample: preempted.append(sample) or preempt(sample))
    stops = {"stop_tokens": frozenset(range(0, 259, 12)), "max_tokens": 12}
    jobs = [sample_job(SEQUENCES[0], 3, **stops), sample_job(SEQUENCES[1], 2, scored_prompt_tokens=3, max_tokens=12)]
    jobs += [sample_job([7], seed=1, **stops), sample_job(SEQUENCES[1], seed=2, max_tokens=2)]
    results = [*run(engine, *jobs[:3]), run(engine, jobs[3])]
    assert preempted and any(own.stopped for result in results for own in result.completions)
    assert engine.fallback_reason or any(result.cached_tokens for result in results)
    for job, result in zip(jobs, results, strict=True):
        for own in result.completions:
            with Favouring({}, engine.model.routing.shape.experts) as seen, torch.no_grad():
                stock(input_ids=torch.tensor(np.r_[job.prompt, own.tokens[:-1]])[None])
            assert np.array_equal(np.concatenate([result.prompt_experts, own.experts]), torch.stack(seen.chosen, 1))


def test_a_sample_keeps_the_experts_that_it_drew_with_when_it_is_computed_again():
    engine = loaded("qwen3_moe")
    engine._sampler.resize(engine.budgets)
    expected, gate = run(engine, sample_job(SEQUENCES[0])), engine.model.decoder.layers[0].mlp.gate
    engine.submit(job := sample_job(SEQUENCES[0]))
    for _ in range(4):
        engine.step()
    engine._sampler.resize(engine.budgets)
    with gate.register_forward_pre_hook(lambda _, args: -args[0]):
        engine.drain()
    before, after = expected.completions[0].experts, job.future.result(0).completions[0].experts
    assert np.array_equal(job.future.result().prompt_experts, expected.prompt_experts)
    assert np.array_equal(after[:4], before[:4]) and not np.array_equal(after[4], before[4])


@pytest.mark.slow
def test_in_bfloat16_replay_removes_the_largest_gaps_between_sampler_and_trainer():
    """MLA rounds very differently on the two sides, and many experts make near ties common."""
    model = FAMILIES["deepseek_v3"].model(n_routed_experts=32, num_hidden_layers=4).bfloat16()
    engine = Engine(model, None, replace(CONFIG, dtype="bfloat16"))
    lora_run, prompt = random_run(engine), tokens(12)
    result = run(engine, sample_job(prompt, 16, lora_run, max_tokens=24))
    replayed = replayed_job(lora_run, prompt, result, backward=False)
    free = forced_job(lora_run, [np.r_[prompt, own.tokens] for own in result.completions], [{}] * 16, backward=False)
    sampled = np.array([own.logprobs for own in result.completions])
    gaps = [np.abs(np.array(run(engine, job).logprobs)[:, 11:] - sampled) for job in (free, replayed)]
    assert gaps[1].mean() < gaps[0].mean() / 2 and gaps[1].max() < gaps[0].max() / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [("qwen3_moe", "float32", {}), ("qwen3", "bfloat16", {}), ("qwen3_moe", "bfloat16", {"record_draws": False})],
)
def test_nothing_is_recorded_where_nothing_could_differ_or_be_trained(family, dtype, options):
    engine = Engine(FAMILIES[family].model().to(getattr(torch, dtype)), None, replace(CONFIG, dtype=dtype))
    result = run(engine, sample_job(tokens(5), max_tokens=2, **options))
    assert result.prompt_experts is None and result.completions[0].experts is None
    assert (engine._sampler._kv.experts is None) == (not options)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({0: np.zeros((3, 2, 3), np.uint8)}, r"its shape is \[3, 2, 3\], and this model chooses 2 in each of 2 layers"),
        ({9: np.zeros((3, 2, 2), np.uint8)}, "it has rows 9 to 11 for 11 tokens"),
        ({0: np.full((3, 2, 2), 8, np.uint8)}, "it names an expert outside 0 to 7"),
        ({0: np.full((3, 2, 2), -1, np.int16)}, "it names an expert outside 0 to 7"),
    ],
)
def test_a_record_that_does_not_fit_is_refused_before_any_work(record, message):
    engine = loaded("qwen3_moe")
    with pytest.raises(EngineError, match=f"datum 1 has a damaged record of experts: {message}"):
        engine.submit(forced_job(random_run(engine), SEQUENCES[:1] * 2, [{}, record]))
    assert not engine.busy


@pytest.mark.slow
def test_a_model_whose_routers_cannot_be_forced_runs_without_replay_and_says_so(caplog):
    model = hf.PhimoeForCausalLM._from_config(hf.PhimoeConfig(**BODY | LOCAL_EXPERTS), attn_implementation="eager")
    with caplog.at_level(logging.WARNING):
        engine = Engine(model.bfloat16(), None, replace(CONFIG, dtype="bfloat16"))
    assert "will not repeat the sampler's choice of experts, since the routers do not choose by top-k" in caplog.text
    assert run(engine, sample_job(tokens(5), max_tokens=2)).completions[0].experts is None
    assert not any(layer._forward_pre_hooks for layer in model.modules() if isinstance(layer, LoraExperts))


@pytest.mark.slow
def test_two_ranks_record_and_repeat_as_one_does(tmp_path):
    folder = FAMILIES["qwen3_moe"].save(tmp_path)

    def gradient(engine):
        records = [{0: any_experts(engine, 10, seed)} for seed in (0, 0, 1)]
        run(engine, forced_job(lora_run := random_run(engine), SEQUENCES, records))
        return lora_run.state.gradient

    with gloo_ranks(2) as load:
        with load(folder) as engine:
            assert relative_error(gradient(engine), gradient(Engine.load(folder, CONFIG))) < 1e-4
        with load(folder, dtype="bfloat16") as engine:
            result = run(engine, sample_job(SEQUENCES[0], 1, lora_run := random_run(engine)))
            (trained,) = run(engine, replayed_job(lora_run, SEQUENCES[0], result)).logprobs
    np.testing.assert_allclose(trained[11:], result.completions[0].logprobs, atol=0.06)
