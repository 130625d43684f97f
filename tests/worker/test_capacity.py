"""`tinsmith plan`, and a worker's refusal of a model that cannot fit."""

import json
import os
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers as hf

from tests.support.commands import tinsmith_command
from tests.support.engines import random_run
from tests.support.families import FAMILIES
from tests.support.models import CONTEXT, save_tiny_model
from tinsmith_store.process.settings import EngineSettings
from tinsmith_worker.capacity import neighbours, refusal
from tinsmith_worker.capacity.estimate import Hardware, Work, estimate
from tinsmith_worker.capacity.footprint import Footprint
from tinsmith_worker.capacity.layout import RankLayout
from tinsmith_worker.capacity.plan import describe_plan, make_plan
from tinsmith_worker.engine import Engine, EngineConfig, EngineError
from tinsmith_worker.engine import engine as engine_module
from tinsmith_worker.engine.check import adapt_and_check
from tinsmith_worker.engine.config import CacheShape, choose_budgets
from tinsmith_worker.engine.model.loading import load_model, outline_model
from tinsmith_worker.ranks.place import Place, take_place
from tinsmith_worker.ranks.team import Team

GIB = 1 << 30


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The config of a Llama of 70.6 billion parameters, without any weights."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = hf.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, dtype=torch.bfloat16)
    config.save_pretrained(folder := tmp_path_factory.mktemp("large"))
    return str(folder)


def plan(model, *flags, **options):
    return tinsmith_command(None, "plan", f"--model={model}", *flags, **options)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2"])
def test_counts_are_the_engines(architecture, tmp_path):
    folder, config = save_tiny_model(architecture, tmp_path), EngineConfig(device="cpu", kv_cache_tokens=64)
    counted, engine = Footprint.of(outline_model(folder), 1), Engine.load(folder, config)
    assert 4 * counted.parameters == engine.model.weight_bytes
    default_run = random_run(engine, 16, train_unembed=not engine.model.config.tie_word_embeddings)
    assert counted.adapter(16, whole=True) == len(default_run.state.adapter.flat)
    assert counted.cache(4) == adapt_and_check(load_model(folder, config)).cache_shape


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen3_5_moe", "int4"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gemma4_small", None),  # Sliding layers, and layers that share keys and values.
                ("gpt_oss_mxfp4", None),
                ("kimi_k2_5", "int8"),  # MLA, behind a multimodal wrapper.
                ("lfm2", None),
                ("ministral3_fp8", None),
                ("nemotron_h_moe", None),
                ("phi4", None),  # One projection for queries, keys and values.
            ]
        ),
    ],
)
def test_published_checkpoints_are_counted_as_the_engine_holds_them(family, quantize, tmp_path):
    # Each input is a whole number of quantized blocks wide, as in real models.
    widths = {"hidden_size": 64, "moe_intermediate_size": 64} if quantize else {}
    widths |= {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 16} if family == "kimi_k2_5" else {}
    FAMILIES[family].save(tmp_path, **widths)
    counted = Footprint.of(outline_model(str(tmp_path)), 1)
    checked = adapt_and_check(load_model(str(tmp_path), EngineConfig(device="cpu", quantize=quantize)))
    assert counted.cache(4) == checked.cache_shape
    planned = estimate(counted, Hardware(True, 4, GIB, started=True), Work(quantize=quantize))
    assert planned.loading == pytest.approx(checked.model.weight_bytes, rel=0.05 * bool(quantize))


def published(name, folder):
    """The config of a model with its published sizes, without any weights."""
    shared = {"hidden_size": 2048, "num_experts_per_tok": 8, "dtype": torch.bfloat16, "tie_word_embeddings": False}
    if name == "Qwen3-30B-A3B":
        sizes = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768, "vocab_size": 151936}
        config = hf.Qwen3MoeConfig(**shared, **sizes, num_attention_heads=32, num_key_value_heads=4, head_dim=128)
    else:
        sizes = {"num_hidden_layers": 40, "num_experts": 256, "moe_intermediate_size": 512, "vocab_size": 248320}
        heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
        linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}
        linear |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        config = hf.Qwen3_5MoeConfig(text_config=shared | sizes | heads | linear, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("name", "billions", "flags", "kv_token_bytes"),
    [
        ("Qwen3-30B-A3B", 30.5, ["--ranks=2"], 48 * 2 * 2 * 128 * 2),
        ("Qwen3-30B-A3B", 30.5, ["--ranks=1", "--quantize=int4"], 48 * 2 * 4 * 128 * 2),
        ("Qwen3.5-35B-A3B", 34.7, ["--ranks=2"], 10 * 2 * 1 * 256 * 2),
    ],
)
def test_current_mixtures_of_experts_fit_h100s(name, billions, flags, kv_token_bytes, tmp_path):
    made = plan(folder := published(name, tmp_path), "--gpu=h100", "--runs=1", "--json", *flags)
    assert round(made["parameters"] / 1e9, 1) == billions
    assert made["estimates"][0]["least"] <= 79 * GIB
    assert {*flags} <= {*made["flags"]}
    assert Footprint.of(outline_model(folder), made["ranks"]).cache(2).token_bytes == kv_token_bytes


def test_a_sampling_worker_gives_its_cache_what_the_weights_leave(tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "max_position_embeddings": 40960}
    hf.Qwen3Config(**sizes, num_attention_heads=64, num_key_value_heads=8, head_dim=128).save_pretrained(tmp_path)
    made = plan(tmp_path, "--gpu=h100", "--role=sample", "--json")
    assert round(made["parameters"] / 1e9, 1) == 32.8  # Qwen3-32B.
    found, token_bytes = made["estimates"][0], 64 * 2 * 8 * 128 * 2
    left = (79 * GIB - found["weights"]) // token_bytes
    assert 2.5 * left / 3 <= found["kv_tokens"] < left
    assert found["kv_tokens_beside_adapters"] < found["kv_tokens"] and found["context_length"] == 40960
    assert made["ranks"] == 1 and not any("kv-cache" in flag for flag in made["flags"])


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("role", ["sample", "both"])
def test_a_gpus_plan_is_what_the_engine_does(architecture, role, tmp_path, monkeypatch):
    folder, total = save_tiny_model(architecture, tmp_path), 64 << 20
    monkeypatch.setattr(engine_module, "measure", lambda _: SimpleNamespace(total=total, idle=lambda: total))
    team = Team(Place(), EngineSettings(device="cpu"), trains=role == "both")
    engine = Engine.load(folder, *team.prepare(folder))
    work = Work(1, context=CONTEXT, kv_cache_tokens=CONTEXT, role=role, fixed_cache=False)
    planned = estimate(Footprint.of(outline_model(folder), 1), Hardware(True, 4, total), work)
    assert planned.context_length == engine.context_length and not planned.fixed_cache
    assert engine.kv_cache.capacity == planned.kv_tokens or role == "both"
    assert planned.kv_tokens / 4 < engine.kv_cache.capacity <= planned.kv_tokens


def test_a_gpus_cache_is_fixed_on_request_or_for_a_long_context(tmp_path):
    folder = published("Qwen3-30B-A3B", tmp_path)
    assert "--kv-cache-tokens=5000" in plan(folder, "--gpu=h100", "--kv-cache-tokens=5000", "--json")["flags"]
    model, hardware = Footprint.of(outline_model(folder), 1), Hardware(True, 2, 64 * GIB)
    work = Work(1, kv_cache_tokens=30_000, fixed_cache=False)
    short, long = (estimate(model, hardware, replace(work, context=context)) for context in (1000, 30_000))
    assert not short.fixed_cache and short.context_length < 30_000
    assert long.fixed_cache and long.context_length == 30_000


def test_a_long_datum_on_a_cpu_needs_its_keys_and_values_and_their_gradients(large):
    model, hardware = Footprint.of(outline_model(large), 1), Hardware(False, 4, 1000 * GIB)
    short, long = (estimate(model, hardware, Work(1, context=context)) for context in (20_000, 30_000))
    assert long.least_activations - short.least_activations == 10_000 * 2 * 4 * (80 * 2 * 8 * 128 + 8192)


def test_a_large_model_needs_more_of_a_smaller_gpu(large):
    made = plan(large, "--gpu=H100", "--json")
    assert round(made["parameters"] / 1e9, 1) == 70.6
    by_ranks = {each["ranks"]: each for each in made["estimates"]}
    assert by_ranks[1]["weights"] == 2 * made["parameters"]
    assert by_ranks[4]["weights"] == pytest.approx(by_ranks[1]["weights"] / 4, rel=0.001)
    assert by_ranks[1]["kv_cache"] == 4 * by_ranks[4]["kv_cache"] == 8 * 4096 * 80 * 2 * 8 * 128 * 2
    assert by_ranks[made["ranks"]]["least"] <= 79 * GIB < by_ranks[made["ranks"] // 2]["least"]
    assert plan(large, "--gpu=32GB", "--role=sample", "--runs=1", "--json")["ranks"] == 8


@pytest.mark.parametrize(("ranks", "heads"), [(3, 3), (12, 8), (16, 1)])
def test_the_fullest_rank_caches_whole_kv_heads(large, ranks, heads):
    """Of 8. On 12 ranks they can be neither dealt out nor shared evenly, so every rank has all."""
    one, several = (Footprint.of(outline_model(large), n) for n in (1, ranks))
    assert 8 * several.cache(2).token_bytes == heads * one.cache(2).token_bytes
    assert several.parameters < (1 / ranks + 0.01) * one.parameters


def test_ranks_of_a_cpu_are_hosts(model):
    assert "Ranks needed: 2, each on a host" in plan(model, "--ranks=2")


def test_its_flags_are_a_workers(model):
    flags = plan(model).rpartition("worker with ")[2].split()
    assert len(flags) == 5
    assert "needs both --tls-cert" in tinsmith_command(None, "serve", *flags, f"--tls-key={__file__}", fail=True)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gpu=voodoo", "'voodoo' is not one of"),
        ("--gpu=0GB", "is not one"),
        ("--runs=0", "--runs"),
        ("--expert-rank=33", "cannot exceed --lora-rank"),
        ("--kv-cache-tokens=9", "cannot hold one sequence of 4096"),
    ],
)
def test_bad_flags(model, flag, message):
    assert message in plan(model, flag, fail=True)


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "nothing"}', '{"model_type": "vit"}'])
def test_bad_configs(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert f"cannot plan for {tmp_path}" in plan(tmp_path, fail=True)


def test_a_worker_refuses_before_it_looks_for_weights(large, monkeypatch):
    monkeypatch.setattr(refusal, "total_memory", lambda _: 100 * GIB)
    with pytest.raises(EngineError, match=r"needs 263\.\d GiB on each of 1 rank, and cpu has 100.0 GiB.* on 4 ranks"):
        Team(Place(), EngineSettings(device="cpu")).prepare(large)


def test_a_refusal_counts_and_suggests_quantizing(large, monkeypatch):
    monkeypatch.setattr(refusal, "free_device_memory", lambda _: 44 * GIB)
    with pytest.raises(EngineError, match="it would load here with --quantize int4"):
        refusal.require_fit(large, EngineConfig("cuda", "bfloat16", quantize="int8"), RankLayout())
    refusal.require_fit(large, EngineConfig("cuda", "bfloat16", quantize="int4"), RankLayout())


def test_a_gpu_that_looks_free_keeps_the_memory_that_its_idle_workers_need(large, model, monkeypatch):
    def add(device, **theirs):
        beside = [neighbours.Neighbour(model, EngineSettings(device="cuda", dtype="bfloat16", **theirs))]
        refusal.require_fit(large, EngineConfig(device, "bfloat16", quantize="int4"), RankLayout(), beside)

    monkeypatch.setattr(refusal, "free_device_memory", lambda _: 75 * GIB)
    for module in (refusal, neighbours):
        monkeypatch.setattr(module, "total_memory", lambda _: 80 * GIB)
    add("cuda")
    add("cuda:1", activation_mib=40 << 10)
    add("cuda:2", ranks=2, activation_mib=40 << 10)
    for device, ranks in (("cuda:0", 1), ("cuda:1", 2)):
        with pytest.raises(EngineError, match=r"beside the 42\.\d GiB that its other models need"):
            add(device, ranks=ranks, activation_mib=40 << 10)


def test_only_the_weights_have_to_fit_beside_a_gpus_context(model, monkeypatch):
    monkeypatch.setattr(refusal, "free_device_memory", lambda _: 1 << 20)
    refusal.require_fit(model, EngineConfig("cuda", "float32"), RankLayout())
    with pytest.raises(EngineError, match="it needs"):
        refusal.require_fit(model, EngineConfig("cuda", "float32", kv_cache_tokens=1 << 20), RankLayout())


def test_a_model_that_cannot_be_estimated_is_not_refused(model, monkeypatch):
    monkeypatch.setattr(Footprint, "of", lambda *_: 1 / 0)
    assert Team(Place(), EngineSettings(device="cpu")).prepare(model)[1] is None


def test_ranks_on_one_host_share_its_memory():
    one, four = (
        choose_budgets(EngineConfig("cpu", local_ranks=n), 0, CacheShape(1 << 20)).kv_cache_tokens for n in (1, 4)
    )
    assert four == pytest.approx(max(one / 4, 128), abs=1)


def test_other_ranks_hear_of_the_role(model):
    with mock.patch.dict(os.environ), mock.patch("subprocess.Popen") as start, mock.patch("threading.Thread"):
        os.close(take_place(model, EngineSettings(ranks=2), samples=False, under_torchrun=False).listener)
    assert json.loads(start.call_args.args[0][-1])["samples"] is False


@pytest.mark.parametrize(
    ("settings", "samples", "flag"),
    [({"dtype": "bfloat16"}, True, "dtype"), ({"pass_tokens": 64}, True, "pass-tokens"), ({}, False, "role")],
)
def test_ranks_that_would_compute_differently_are_refused(settings, samples, flag):
    given = []
    for team in (Team(Place(), EngineSettings()), Team(Place(), EngineSettings(**settings), samples)):
        team._gather = lambda own: given.append(own) or given
        with pytest.raises(EngineError, match=f"different --{flag}") if given else nullcontext():
            team._require_same_settings()


def test_a_trainer_has_no_cache_and_the_whole_context(model):
    engine = Engine.load(model, *Team(Place(), EngineSettings(device="cpu", kv_cache_tokens=16), False).prepare(model))
    assert (engine.kv_cache.capacity, engine.context_length) == (2, CONTEXT)


def test_data_ranks_divide_the_moments_and_with_shards_the_weights(large):
    def estimated(*flags):
        return plan(large, "--gpu=h100", "--role=train", "--runs=8", "--ranks=8", *flags, "--json")["estimates"][0]

    one = plan(large, "--gpu=200GiB", "--role=train", "--runs=8", "--ranks=1", "--json")["estimates"][0]
    sharded = estimated("--parallel=data", "--base-weights=sharded")
    both = estimated("--parallel=data", "--base-weights=sharded", "--tensor-ranks=2")
    table = 2 * 128256 * 8192  # The largest unit, which is gathered beside the shard.
    assert sharded["weights"] == pytest.approx(one["weights"] / 8 + 2 * table, rel=0.001)
    assert both["weights"] == pytest.approx(one["weights"] / 8 + table, rel=0.001)
    assert sharded["least_adapters"] < 0.65 * one["least_adapters"]


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (["--gpu=400GiB"], {"data": 8, "tensor": 1, "sharded": False}),
        (["--gpu=b200", "--runs=1"], {"data": 4, "tensor": 2, "sharded": False}),
        (["--gpu=h200", "--role=train", "--runs=1", "--context=1024"], {"data": 4, "tensor": 2, "sharded": True}),
    ],
)
def test_the_layout_that_is_recommended(large, flags, layout):
    made = plan(large, "--devices=8", "--json", *flags)
    assert made["layout"] == layout and made["estimates"][0]["total"] <= made["memory_bytes"]
    assert made["flags"][:2] == ["--ranks=8", "--parallel=data"]


def test_every_layout_of_the_devices_is_compared(large):
    estimates = plan(large, "--gpu=h100", "--devices=6", "--json")["estimates"]
    assert {each["layout"]["tensor"] for each in estimates} == {1, 2, 3, 6}
    assert "Ranks needed" not in plan(large, "--gpu=400GiB", "--devices=2"), "one would do"


def test_replicas_that_do_not_fit_are_told_of_shards(large):
    assert "Try --base-weights sharded" in describe_plan(make_plan(large, "h100", None, RankLayout(8), Work()))


def test_longer_replies_get_more_samplers(large):
    flags = "--gpu=h100", "--devices=32", "--runs=1", "--context=8192"
    short, long = (plan(large, *flags, f"--reply-tokens={n}", "--json")["split"] for n in (16, 8000))
    assert short["sampling_share"] < long["sampling_share"] and short["samplers"] < long["samplers"]
    assert all(each["trainer_ranks"] + each["samplers"] * each["sampler_ranks"] == 32 for each in (short, long))
    assert "--role=train" in long["trainer_flags"] and "--role=sample" in long["sampler_flags"]
    assert f"Samplers: {long['samplers']}, each with --ranks=" in plan(large, *flags, "--reply-tokens=8000")


def test_a_base_is_sharded_only_if_a_replica_does_not_fit(large, monkeypatch):
    def chosen(gib, data=4, may_shard=True):
        monkeypatch.setattr(refusal, "free_device_memory", lambda _: gib * GIB)
        return refusal.require_fit(large, EngineConfig("cuda", "bfloat16"), RankLayout(data), may_shard=may_shard)

    assert [chosen(gib).sharded for gib in (178, 133, 79)] == [False, True, True]
    assert not chosen(133, may_shard=False).sharded
    with pytest.raises(EngineError, match=r"4 ranks \(4 replicas\).*with --base-weights sharded it would load on 2"):
        chosen(79, may_shard=False)
    with pytest.raises(EngineError, match=r"2 ranks \(2 shards\).*; it would load on 4 ranks"):
        chosen(44, data=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ranks=2", "--base-weights=sharded"], "--base-weights is sharded, which needs --parallel data"),
        (["--ranks=3", "--parallel=data", "--tensor-ranks=2"], "does not divide the 3 ranks"),
        (["--ranks=1", "--parallel=data", "--base-weights=sharded"], "needs at least 2 ranks"),
        (["--parallel=data"], "need --ranks"),
        (["--devices=4", "--ranks=2"], "--devices chooses --ranks"),
        (["--group-size=4"], "needs --devices"),
        (["--devices=4", "--role=train", "--reply-tokens=9"], "and no --role"),
        (["--reply-tokens=5000"], "cannot exceed --context"),
    ],
)
def test_bad_layouts(model, flags, message):
    assert message in plan(model, *flags, fail=True)
