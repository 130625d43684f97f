"""An engine on several gloo ranks against the same engine on one."""

import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention

from tests.support.draws import datum_of
from tests.support.engines import (
    count_passes,
    grouped_examples,
    oracle_for,
    random_run,
    run,
    sample_job,
    sft_job,
    tokens,
)
from tests.support.families import FAMILIES
from tests.support.models import CONFIGS, DECODER, VOCAB, save_tiny_model, tiny_model
from tests.support.oracle import CONFIGS as LOSS_CONFIGS
from tests.support.oracle import relative_error
from tests.support.ranks import SETTINGS, cached_bytes, gloo_ranks
from tests.support.slices import any_work_is_long, long_group  # noqa: F401
from tests.support.traffic import Traffic
from tinsmith.protocol.losses import LOSSES
from tinsmith_worker.base_model import describe_anatomy
from tinsmith_worker.capacity.footprint import Footprint
from tinsmith_worker.engine import Datum, Engine, EngineConfig, Group, TrainJob
from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.model.cuts import choose_cuts
from tinsmith_worker.engine.model.loading import outline_model
from tinsmith_worker.engine.sampling import recorder
from tinsmith_worker.engine.training.chunked_logits import Projection

# tests/models/test_ranks.py checks that Jamba is refused.
SHARDED = [name for name in CONFIGS if name != "jamba"]
ODD_HEADS = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True}
ODD_HEADS |= {"mlp_bias": True}
ONE_KV_HEAD = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}
THREE_KV_HEADS = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
BRADLEY_TERRY = {"margin": 0, "center_coeff": 0, "scale": 1}
on_two = pytest.mark.parametrize("ranks", [2], indirect=True)
SEQUENCES = [np.r_[tokens(9), tokens(length, seed=length)] for length in (3, 7, 12)]


@pytest.fixture(scope="module")
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def load(ranks):
    with gloo_ranks(ranks) as load:
        yield load


def saved(architecture, folder, **changes):
    """With biases that are not zero, or one that is added twice would not show."""
    model = tiny_model(architecture, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return str(folder)


def results(engine, **spec):
    """Two runs of different ranks share every pass."""
    lora_runs = [random_run(engine, rank, seed=rank, **spec) for rank in (2, 5)]
    trained = run(engine, *(sft_job(lora_run, SEQUENCES) for lora_run in lora_runs))
    jobs = [sample_job(SEQUENCES[1], 2, own, f"v{n}", temperature=0) for n, own in enumerate([*lora_runs, None])]
    samples = [completion for result in run(engine, *jobs) for completion in result.completions]
    return {
        "logprobs": np.concatenate([row for result in trained for row in result.logprobs]),
        "gradients": [lora_run.state.gradient for lora_run in lora_runs],
        "tokens": [list(sample.tokens) for sample in samples],
        "sampled": np.concatenate([sample.logprobs for sample in samples]),
    }


def assert_alike(ours, expected):
    assert ours["tokens"] == expected["tokens"]
    assert max(np.abs(ours[name] - expected[name]).max() for name in ("logprobs", "sampled")) < 1e-4
    assert max(map(relative_error, ours["gradients"], expected["gradients"])) < 1e-4


@pytest.mark.parametrize(
    ("ranks", "architecture", "changes"),
    [
        *(pytest.param(2, name, {}, id=name, marks=[] if "qwen3" in name else pytest.mark.slow) for name in SHARDED),
        pytest.param(2, "llama", ODD_HEADS, id="odd-heads"),
        *(pytest.param(3, name, {}, id=f"{name}-on-3", marks=pytest.mark.slow) for name in ("llama", "gpt_oss")),
        pytest.param(3, "llama", ODD_HEADS, id="odd-heads-on-3", marks=pytest.mark.slow),
    ],
    indirect=["ranks"],
    scope="module",
)
def test_ranks_match_one(load, ranks, architecture, changes, tmp_path):
    folder = saved(architecture, tmp_path, **changes)
    single = Engine.load(folder, EngineConfig(**SETTINGS))
    with load(folder) as engine:
        assert bool(engine.fallback_reason) == bool(single.fallback_reason), engine.fallback_reason
        assert_alike(results(engine), results(single))
        assert describe_anatomy(engine) == describe_anatomy(single)
        assert engine.model.weight_bytes == 4 * Footprint.of(outline_model(folder), ranks).parameters
        assert engine.model.weight_bytes < (1 / ranks + 0.15) * single.model.weight_bytes


@on_two
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("spec", [{}, {"train_attn": False}, {"train_attn": False, "train_mlp": False}], ids=str)
def test_recomputed_layers_and_partial_adapters(load, architecture, spec, tmp_path):
    folder = saved(architecture, tmp_path)
    with load(folder, activation_bytes=1, logit_rows=5) as engine:
        assert_alike(results(engine, **spec), results(Engine.load(folder, EngineConfig(**SETTINGS)), **spec))
        assert engine.model.recompute > 0.9


@on_two
@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo3", "deepseek_v3"])
def test_recomputed_attention_that_has_collectives_inside(load, family, tmp_path):
    folder = FAMILIES[family].save(tmp_path)
    with load(folder, activation_bytes=1) as engine:
        assert_alike(results(engine), results(Engine.load(folder, EngineConfig(**SETTINGS))))
        assert engine.model.recompute > 0.9


@on_two
@pytest.mark.slow
@pytest.mark.usefixtures("any_work_is_long")
@pytest.mark.parametrize(("family", "activation_bytes"), [("qwen3_5_moe", 1 << 30), ("deepseek_v3", 1 << 17)])
def test_slices_with_other_passes_in_between(load, family, activation_bytes, tmp_path):
    def trained(engine):
        jobs = [sft_job(random_run(engine, seed=n, tenant=str(n)), long_group(), backward=n > 0) for n in range(3)]
        logprobs = [row for own in run(engine, *jobs, sample_job(tokens(9)))[:3] for row in own.logprobs]
        return np.concatenate(logprobs), torch.cat([job.run.state.gradient for job in jobs[1:]])

    folder = FAMILIES[family].save(tmp_path)
    expected = trained(Engine.load(folder, EngineConfig(**SETTINGS)))
    with load(folder, pass_tokens=16, activation_bytes=activation_bytes) as engine:
        passes = count_passes(engine)
        logprobs, gradients = trained(engine)
        assert max(passes) <= 16
        assert np.abs(logprobs - expected[0]).max() < 1e-4 and relative_error(gradients, expected[1]) < 1e-4
        gc.collect()
        assert len(engine._lead._rank.held) == 1, "only the KV cache"


def fused(folder):
    """Its files have gate and up in one tensor, which transformers splits."""
    config = hf.AutoConfig.for_model("hrm_text", **DECODER | {"num_key_value_heads": 4})
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    assert any("gate_up_proj" in name for name in load_file(folder / "model.safetensors"))


def quantized(folder):
    """As gpt-oss is published: experts of 4 bits, which are unpacked."""
    tiny_model("gpt_oss", intermediate_size=64).save_pretrained(folder)
    weights = load_file(file := folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
    (folder / "config.json").write_text(json.dumps(config))


@on_two
@pytest.mark.parametrize("save", [fused, quantized])
@pytest.mark.slow
def test_weights_that_are_converted_as_they_load(load, save, tmp_path):
    torch.manual_seed(0)
    save(tmp_path)
    with load(str(tmp_path)) as engine:
        assert_alike(results(engine), results(Engine.load(str(tmp_path), EngineConfig(**SETTINGS))))


@on_two
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("ministral3_fp8", None),
        ("deepseek_v3_fp8", None),
        ("qwen3_vl_moe", "int4"),
        ("gpt_oss_mxfp4", "int4"),
        ("qwen2_5", "int8"),
    ],
)
def test_packed_and_quantized_models_are_the_same_on_ranks(load, family, quantize, tmp_path):
    """The MLPs are cut in the middle of a block."""
    folder = FAMILIES[family].save(tmp_path, intermediate_size=192)
    single = Engine.load(folder, EngineConfig(**SETTINGS, quantize=quantize))
    with load(folder, quantize=quantize) as engine:
        assert engine.fallback_reason is None
        assert_alike(results(engine), results(single))
        assert engine.model.weight_bytes < 0.75 * single.model.weight_bytes


@on_two
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "share"),
    [
        # More ranks than KV heads, and query heads that do not divide among those that share one.
        *((name, ONE_KV_HEAD, 1) for name in ("qwen3_5", "gpt_oss", "olmo3", "phi4", "gemma4_small")),
        *((name, THREE_KV_HEADS, 2 / 3) for name in ("gpt_oss", "olmo3", "phi4")),
        ("deepseek_v3", {"num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": None}, 1),
        ("deepseek_v3", {"num_attention_heads": 1, "num_key_value_heads": 1}, 1),
    ],
)
def test_heads_that_do_not_divide(load, family, changes, share, tmp_path):
    folder = FAMILIES[family].save(tmp_path, **changes)
    single = Engine.load(folder, EngineConfig(**SETTINGS))
    with load(folder) as engine:
        assert engine.fallback_reason is None
        assert_alike(results(engine), results(single))
        assert cached_bytes(engine) == pytest.approx(share * cached_bytes(single))
        last = [site for site in engine.model.sites if site.name.endswith("self_attn.o_proj")]
        assert any(site not in single.sites for site in last) or changes["num_attention_heads"] == 1


def test_attention_whose_code_is_not_known_stays_whole():
    class Mixing(GptOssAttention):
        def forward(self, hidden_states, **_):
            return self.o_proj(self.q_proj(hidden_states).roll(1, -1)), None

    model = tiny_model("gpt_oss")
    model.model.layers[1].self_attn.__class__ = Mixing
    cuts = choose_cuts(model, 2)
    assert [cuts[f"model.layers.{n}.self_attn.q_proj"].gathered for n in range(2)] == [False, True]


def test_only_a_known_mlp_is_trusted_to_its_plan():
    sizes = {"num_hidden_layers": 2, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0]}
    with torch.device("meta"):
        sparse, plain = hf.Gemma3nForCausalLM(hf.Gemma3nTextConfig(**sizes)), tiny_model("llama")
    assert [choose_cuts(model, 2)["model.layers.0.mlp.gate_proj"].gathered for model in (sparse, plain)] == [
        True,
        False,
    ]


@on_two
def test_a_datum_that_cannot_fit_fails_alone(load, model, monkeypatch):
    with load(model) as engine:
        monkeypatch.setattr(engine._lead, "_usable_memory", lambda: 100 * engine._lead._token_bytes)
        long, short = (sft_job(random_run(engine, tenant=str(n)), [tokens(n)]) for n in (200, 10))
        engine.submit(long)
        assert len(run(engine, short).logprobs[0]) == 9
        assert "out of memory even with datum 0" in str(long.future.exception(0))


@on_two
def test_sampling_that_cannot_fit_goes_on_in_smaller_passes(load, model, monkeypatch):
    with load(model) as engine:
        expected = run(engine, sample_job(tokens(200), temperature=0)).completions[0].tokens
        monkeypatch.setattr(engine._lead, "_usable_memory", lambda: 60 * engine._lead._token_bytes)
        job = sample_job(tokens(200), 1, None, "another", temperature=0)
        assert list(run(engine, job).completions[0].tokens) == list(expected)
        assert engine._sampler.scheduler.budgets.pass_tokens < 100


@on_two
def test_a_pass_that_ran_out_of_memory_leaves_its_room_to_the_retry(load, model, monkeypatch):
    read, stale = Projection._read, []

    def short_once(*arguments):
        if stale:
            return read(*arguments)
        stale.extend(weakref.ref(thing) for thing in held.values() if torch.is_tensor(thing))
        stale.append(weakref.ref(engine.model.shards._last_shared[0]))
        raise torch.OutOfMemoryError("on rank 0, between two orders")

    with load(model) as engine:
        held = engine._lead._rank.held
        monkeypatch.setattr(Projection, "_read", short_once)
        monkeypatch.setattr(
            engine._lead, "_usable_memory", lambda: 0 if any(ref() is not None for ref in stale) else 1 << 40
        )
        assert len(run(engine, sft_job(random_run(engine), [tokens(20)])).logprobs[0]) == 19
        assert len(stale) > 1


@on_two
@pytest.mark.slow
def test_a_kernel_that_fails_on_one_rank_is_dropped_by_all(load, model, monkeypatch):
    """The others check theirs in the interpreter, and pass."""
    pytest.importorskip("triton")
    monkeypatch.setattr("tinsmith_worker.engine.kernels.cuda.install.RmsNormKernel.find", lambda _: 1 / 0)
    with load(model, ["rms_norm"]) as engine:
        assert list(engine.kernels.inactive) == ["rms_norm"]
        assert_alike(results(engine), results(Engine.load(model, EngineConfig(**SETTINGS))))


@on_two
def test_a_scalar_head(load, model):
    def gradient(engine):
        lora_run, examples = random_run(engine, scalar_head=True), [Datum(s, {}) for s in SEQUENCES[:2]]
        run(engine, TrainJob(lora_run, examples, "bradley_terry", BRADLEY_TERRY))
        return lora_run.state.gradient

    with load(model) as engine:
        assert relative_error(gradient(engine), gradient(Engine.load(model, EngineConfig(**SETTINGS)))) < 1e-4


@on_two
def test_ranks_let_go_of_what_rank_0_has_dropped(load, model):
    with load(model) as engine:
        for _ in range(3):
            results(engine)
            gc.collect()
        run(engine, sample_job([1, 2]))
        assert len(engine._lead._rank.held) == 1, "only the KV cache"


def datums_for(loss):
    """Pairs of replies to one prompt, with every input that the loss requires."""
    random, datums = np.random.default_rng(0), []
    for index in range(4):
        sequence = np.r_[tokens(5), random.integers(VOCAB, size=6)]
        reply = (np.arange(10) >= 4).astype(np.float32)
        inputs = {"target_tokens": sequence[1:], "mask": reply, "weights": reply, "label": np.full(10, index % 2)}
        inputs |= {name: -reply * random.uniform(4, 7, 10).astype(np.float32) for name in ("logprobs", "ref_logprobs")}
        inputs["advantages"] = reply * random.normal(size=10).astype(np.float32)
        datums.append(Datum(sequence[:-1], {name: inputs[name] for name in LOSSES[loss].required}))
    return datums


@on_two
@pytest.mark.slow
def test_every_loss_on_a_cut_vocabulary(load, tmp_path):
    """Gemma 3 caps its logits. The vocabulary is odd, and there are several chunks."""

    def trained(engine, loss):
        options = {"temperature": 0.7, "entropy_coeff": 0.3} if LOSSES[loss].family == "policy" else {}
        config, lora_run = LOSSES[loss].completed(options), random_run(engine)
        result = run(engine, TrainJob(lora_run, datums_for(loss), loss, config, with_entropy=True))
        return np.concatenate(result.logprobs + result.entropy), result.metrics, lora_run.state.gradient

    folder = saved("gemma3", tmp_path)
    single = Engine.load(folder, EngineConfig(**SETTINGS))
    with load(folder, logit_rows=16) as engine:
        for loss in (name for name, spec in LOSSES.items() if not spec.reads_head):
            ours, expected = trained(engine, loss), trained(single, loss)
            np.testing.assert_allclose(ours[0], expected[0], atol=1e-4, err_msg=loss)
            assert ours[1] == pytest.approx(expected[1], rel=1e-3, abs=1e-4), loss
            assert relative_error(ours[2], expected[2]) < 1e-4, loss
            assert torch.equal(trained(engine, loss)[2], ours[2]), loss


@on_two
def test_a_cut_vocabulary_against_the_oracle(load, tmp_path):
    """Every token is some row's target, so both sides of the cut are, and some rows have one target twice."""
    targets = np.r_[np.random.default_rng(0).permutation(VOCAB), [7] * 11].reshape(10, -1)
    weights = np.random.default_rng(1).normal(size=targets.shape).astype(np.float32)
    several = [Datum(tokens(10), {"target_tokens": targets, "weights": weights})]
    with load(save_tiny_model("qwen3", tmp_path), logit_rows=7) as engine:
        for loss, config in [("cross_entropy", {}), ("ppo", LOSS_CONFIGS["ppo"] | {"temperature": 1.3})]:
            oracle = oracle_for(lora_run := random_run(engine), "qwen3")
            assert "lm_head.lora_B" in oracle.parameters
            datums = grouped_examples(loss, oracle) if config else several
            result = run(engine, TrainJob(lora_run, datums, loss, config))
            for ours, theirs in zip(result.logprobs, oracle.backward(datums, loss, config)[1], strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
            assert relative_error(lora_run.state.gradient, oracle.flat("grad")) < 1e-4


@on_two
def test_a_cut_vocabulary_repeats_the_distributions_that_were_sampled(load, model, monkeypatch):
    """Some nuclei lie on one rank alone, and some are known only by their floors."""

    def trained(engine):
        lora_run = random_run(engine)
        result = run(engine, TrainJob(lora_run, datums, "ppo", {"entropy_coeff": 0.3, "ref_kl_coeff": 0.1}))
        return np.concatenate(result.logprobs), lora_run.state.gradient

    single, datums = Engine.load(model, EngineConfig(**SETTINGS)), []
    steered = {"repetition_penalty": 1.5, "presence_penalty": 1, "logit_bias": {3: 2.0, VOCAB - 5: 2.0}}
    for burst, options in [(16, {"top_k": 2}), (16, steered | {"top_p": 0.9}), (0, {"temperature": 0.7, "top_k": 9})]:
        monkeypatch.setattr(recorder, "BURST", burst)
        datum = datum_of((tokens(5), run(single, sample_job(tokens(5), **options)).completions[0]))
        datums.append(Datum(datum.tokens, datum.inputs | {"ref_logprobs": np.full(12, -5, np.float32)}))
    with load(model, logit_rows=16) as engine:
        ours, expected = trained(engine), trained(single)
    np.testing.assert_allclose(ours[0], expected[0], atol=1e-4)
    assert relative_error(ours[1], expected[1]) < 1e-4


@on_two
def test_a_target_that_no_rank_has_fails_alone(load, model):
    with load(model) as engine:
        engine.submit(wrong := sft_job(random_run(engine), [np.array([1, 2, VOCAB])]))
        assert len(run(engine, sft_job(random_run(engine), [tokens(10)])).logprobs[0]) == 9
        assert "outside the vocabulary" in str(wrong.future.exception(0))


@on_two
@pytest.mark.slow
def test_code_that_needs_all_logits_gets_them(load, tmp_path, caplog):
    """Chameleon masks its image tokens after the unembedding."""
    torch.manual_seed(0)
    images = {"<image>": 5, "IMGIMGAZ": 6, "IMGIMGBZ": VOCAB - 9}
    vq = {"base_channels": 32, "channel_multiplier": [1], "embed_dim": 8, "num_embeddings": 8, "latent_channels": 8}
    config = hf.ChameleonConfig(**DECODER, vocabulary_map=images, vq_config=vq)
    hf.ChameleonForConditionalGeneration(config).save_pretrained(tmp_path)
    with load(str(tmp_path)) as engine:
        assert "training gathers them" in caplog.text
        assert_alike(results(engine), results(Engine.load(str(tmp_path), EngineConfig(**SETTINGS))))


@on_two
def test_trainings_traffic_does_not_grow_with_the_vocabulary(load, tmp_path):
    """Without an adapter on the unembedding, whose size does."""
    sent = []
    for size in (VOCAB, 40 * VOCAB):
        with load(saved("qwen3", tmp_path / str(size), vocab_size=size)) as engine, Traffic() as traffic:
            run(engine, sft_job(random_run(engine, train_unembed=False), SEQUENCES, with_entropy=True))
        sent.append(traffic.bytes)
    assert sent[0] == sent[1] > 0


@on_two
@pytest.mark.parametrize("architecture", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_a_decode_steps_traffic_does_not_grow_with_the_context(load, architecture, tmp_path):
    def of_a_step(length):
        jobs = [sample_job(tokens(length, seed), 2, version=str(length)) for seed in range(2)]
        for job in jobs:
            engine.submit(job)
        for _ in range(4):
            engine.step()
        with Traffic() as traffic:
            engine.step()
        engine.drain()
        return traffic.bytes

    with load(saved(architecture, tmp_path, sliding_window=64), pass_tokens=1024) as engine:
        assert of_a_step(5) == of_a_step(200) > 0


@on_two
@pytest.mark.parametrize("architecture", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_ranks_rebuild_the_spans_of_a_crowded_cache(load, architecture, tmp_path, monkeypatch):
    """Prompts share prefixes, are computed in pieces, and are preempted."""

    def recorded(backend):
        passes, extend = [], backend.extend

        def record(spans, cache):
            fields = [(s.tokens, s.start, s.wanted, s.slots, s.window_slots, s.states) for s in spans]
            passes.append([[np.array(field).tolist() for field in own] for own in fields])
            return extend(spans, cache)

        monkeypatch.setattr(backend, "extend", record)
        return passes

    with load(saved(architecture, tmp_path), kv_cache_tokens=90, pass_tokens=16) as engine:
        given, rebuilt = recorded(engine._lead), recorded(engine._lead._own)
        prompts = [np.r_[tokens(20), tokens(3 * n, n)] for n in range(1, 4)]
        run(engine, *(sample_job(prompt, 2, max_tokens=20, seed=0) for prompt in prompts))
        assert rebuilt == given
        prefills = [span for spans in given for span in spans if len(span[0]) - span[1] > 1]
        assert any(len(span[0]) > len(prompts[-1]) for span in prefills), "a sample was preempted"


@on_two
def test_ranks_free_a_cache_before_they_allocate_the_next(load, model, monkeypatch):
    with load(model) as engine:
        expected = run(engine, sample_job(tokens(9), temperature=0)).completions[0].tokens
        held, orders, send = engine._lead._rank.held, [], Group.send
        ((name, old),) = [(name, own) for name, own in held.items() if isinstance(own, KvCache)]
        still_referred_to = engine._sampler._kv
        monkeypatch.setattr(Group, "send", lambda self, order: (orders.append(order), send(self, order)))
        still_referred_to.free()
        assert old.token_bytes == 0, "rank 0 frees its own at once"
        engine._sampler.resize(replace(engine.budgets, kv_cache_tokens=100))
        assert name in orders[0].forget
        assert [own.capacity for own in held.values() if isinstance(own, KvCache)] == [100]
        assert list(run(engine, sample_job(tokens(9), temperature=0)).completions[0].tokens) == list(expected)


@on_two
def test_a_cache_that_cannot_fit_is_refused_before_any_rank_tries(load, model):
    with load(model) as engine:
        with pytest.raises(torch.OutOfMemoryError):
            engine._lead.extend([Span(tokens(2), 0, 0, None, np.arange(2))], KvCache(1 << 40))
        assert len(run(engine, sample_job([1, 2])).completions[0].tokens) == 8


@on_two
@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo3", "gpt_oss", "deepseek_v3", "phi4"])
def test_bfloat16_stays_on_the_fast_path(load, family, tmp_path):
    """Its error against float32 is about that of one rank."""
    folder = FAMILIES[family].save(tmp_path)
    exact, single = (
        results(Engine.load(folder, EngineConfig(**SETTINGS, dtype=dtype)))["logprobs"]
        for dtype in ("float32", "bfloat16")
    )
    with load(folder, dtype="bfloat16") as engine:
        assert engine.fallback_reason is None
        assert np.median(np.abs(results(engine)["logprobs"] - exact)) < 2 * np.median(np.abs(single - exact))
