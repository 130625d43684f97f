"""An engine on several gloo ranks against the same engine on one."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import CONFIGS, DECODER, tiny_model
from tests.support.oracle import relative_error
from tests.support.ranks import SETTINGS, gloo_ranks
from tinsmith_worker.base_model import describe_anatomy
from tinsmith_worker.capacity.footprint import Footprint
from tinsmith_worker.engine import Datum, Engine, EngineConfig, TrainJob
from tinsmith_worker.engine.model.cuts import choose_cuts
from tinsmith_worker.engine.model.loading import outline_model
from tinsmith_worker.engine.training.chunked_logits import Projection

# tests/models/test_ranks.py checks that Jamba is refused.
SHARDED = [name for name in CONFIGS if name != "jamba"]
ODD_HEADS = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True}
ODD_HEADS |= {"mlp_bias": True}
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
