"""An engine on two data ranks, with a replicated and with a sharded base, against the same engine on one."""

import gc
from dataclasses import replace
from itertools import chain, groupby, repeat
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from tests.support.constraints import PATTERN, assert_match, compiler_for, constrained
from tests.support.draws import datum_of
from tests.support.engines import count_passes, decode_state, random_run, run, sample_job, sft_job, tokens
from tests.support.families import FAMILIES
from tests.support.grids import CROWDED_RANK, FAILING_TOKEN, GROUPS, assert_alike, data_ranks, one_rank, results
from tests.support.models import save_tiny_model
from tests.support.oracle import relative_error
from tests.support.slices import long_datums
from tinsmith.protocol.losses import LOSSES
from tinsmith_worker.base_model import describe_anatomy
from tinsmith_worker.capacity.estimate import Hardware, Work, estimate
from tinsmith_worker.capacity.footprint import Footprint
from tinsmith_worker.engine import AdamSettings, Moving, NonFiniteError, Run, TrainJob, Weights
from tinsmith_worker.engine import engine as engine_module
from tinsmith_worker.engine.model.loading import outline_model
from tinsmith_worker.runs.run_state import RunState
from tinsmith_worker.runs.snapshot import Snapshot

pytestmark = pytest.mark.slow
either_base = pytest.mark.parametrize("sharded", [False, True], ids=["replicated", "sharded"])
WHOLE_PANELS = {"vocab_size": 288, "intermediate_size": 64, "num_key_value_heads": 4}
"""Sizes that need no padding, like a real model's."""
ADAM = AdamSettings(1e-2, eps=1e-3, weight_decay=0.1, grad_clip_norm=50)


@pytest.fixture(scope="module")
def load():
    with data_ranks(2) as load:
        yield load


def on_the_second_rank(engine, job):
    """Run a job while rank 0 has another, which is then cancelled."""
    engine.submit(other := sample_job([1, 2], 50, max_tokens=200))
    engine.submit(job)
    other.future.cancel()
    assert job in engine._remotes[0]._jobs.values()
    return job


def finish(engine, job):
    engine.drain()
    return job.future.result(0)


@either_base
@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        *((name, None) for name in ("llama3", "qwen3_moe", "qwen3_5_moe", "gemma3n", "deepseek_v3", "nemotron_h_moe")),
        ("jamba", None),  # On the plain path, with code that reads a layer's weight.
        ("gpt_oss_mxfp4", "int4"),
        ("qwen2_5", "int8"),
    ],
)
def test_two_ranks_match_one(load, sharded, family, quantize, tmp_path):
    folder = FAMILIES[family].save(tmp_path)
    single = one_rank(folder, quantize=quantize)
    with load(folder, sharded, quantize=quantize) as engine:
        assert (engine.fallback_reason, engine.model.exact) == (single.fallback_reason, single.model.exact)
        passes, alone = count_passes(engine), count_passes(single)
        assert_alike(results(engine), results(single))
        assert 0 < sum(passes) < 0.75 * sum(alone), "the other rank has done its part"
        assert describe_anatomy(engine) == describe_anatomy(single)


@either_base
def test_every_loss_with_its_outputs_and_metrics(load, sharded, model):
    def train(engine, loss, backward):
        datums = long_datums(loss) + [replace(own, tokens=own.tokens[::-1]) for own in long_datums(loss)]
        lora_run = random_run(engine, scalar_head=True)
        job = TrainJob(lora_run, datums, loss, backward=backward, with_entropy=True, with_values=True)
        return run(engine, job), lora_run.state.gradient

    single = one_rank(model)
    with load(model, sharded) as engine:
        passes = count_passes(engine)
        for loss, backward in [*((loss, True) for loss in LOSSES), ("ppo", False)]:
            (ours, gradient), (theirs, expected) = train(engine, loss, backward), train(single, loss, backward)
            assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-5, abs=1e-6), loss
            for name in ("logprobs", "entropy", "values"):
                assert np.array_equal(getattr(ours, name), getattr(theirs, name)), (loss, name)
            assert relative_error(gradient, expected) < 1e-5 if backward else gradient is None
        assert sum(passes) <= (len(LOSSES) + 1) * 4 * 60


@either_base
def test_slices_on_one_rank_while_the_other_decodes_or_idles(load, sharded, tmp_path):
    def trained(engine):
        jobs = [sft_job(random_run(engine, seed=n), [tokens(90, n), tokens(20, 9)]) for n in range(2)]
        sample = run(engine, *jobs, sample_job(tokens(9), max_tokens=30))[-1]
        return torch.cat([job.run.state.gradient for job in jobs]), list(sample.completions[0].tokens)

    folder = FAMILIES["qwen3_5_moe"].save(tmp_path)
    expected = trained(one_rank(folder))
    with load(folder, sharded, long=True, pass_tokens=16, activation_bytes=1 << 16) as engine:
        passes = count_passes(engine)
        gradients, drawn = trained(engine)
    assert max(passes) <= 16 and drawn == expected[1] and relative_error(gradients, expected[0]) < 1e-5


@either_base
def test_draws_and_experts_come_back_from_the_sampler_and_reach_the_trainer(load, sharded, tmp_path):
    def trained(engine, drawn):
        datums = [replace(datum_of((prompt, each)), experts=experts) for prompt, each, experts in drawn]
        result = run(engine, job := TrainJob(random_run(engine), datums, "importance_sampling"))
        return result.metrics["sampler_gap:mean"], job.run.state.gradient

    folder = FAMILIES["qwen3_moe"].save(tmp_path)
    with load(folder, sharded) as engine:
        lora_run, shape = random_run(engine), engine.model.routing.shape
        jobs = [sample_job(tokens(40, n), 2, lora_run, temperature=0.7, top_p=0.8, logit_bias={3: 2.0}) for n in (1, 2)]
        drawn = [
            (job.prompt, each, {})
            for job, own in zip(jobs, run(engine, *jobs), strict=True)
            for each in own.completions
        ]
        gap, free = trained(engine, drawn)
        assert gap == 0 and all(each.drawn for _, each, _ in drawn)
        forced = np.broadcast_to(np.arange(shape.per_token, dtype=np.int16), (40, shape.layers, shape.per_token))
        drawn = [(prompt, each, {0: forced}) for prompt, each, _ in drawn]
        gradient = trained(engine, drawn)[1]
    assert relative_error(gradient, trained(one_rank(folder), drawn)[1]) < 1e-5 < 1e-2 < relative_error(gradient, free)


@either_base
def test_a_gradient_has_the_same_bits_whoever_shares_the_ranks(load, sharded, model):
    batches = [[tokens(10 + 9 * row, 10 * call + row) for row in range(1 + call % 4)] for call in range(9)]
    with load(model, sharded, pass_tokens=32) as engine:
        alone, shared, other = random_run(engine), random_run(engine), random_run(engine, 7, 1, "other")
        for batch in batches:
            run(engine, sft_job(alone, batch))
        crowd = [sft_job(other, [tokens(200)]), sample_job(tokens(30), 3), sft_job(other, GROUPS)]
        run(engine, *crowd, *(sft_job(shared, batch) for batch in batches))
        assert torch.equal(shared.state.gradient, alone.state.gradient)


@either_base
@pytest.mark.parametrize("fault", ["nan", "memory"])
def test_a_failure_on_one_rank_fails_only_its_batch_and_adds_nothing(load, sharded, fault, model):
    sequences = [np.r_[0, tokens(70)], np.r_[250, FAILING_TOKEN if fault == "memory" else 1, tokens(69)]]
    with load(model, sharded) as engine:
        lora_run, other, undisturbed = (random_run(engine) for _ in range(3))
        run(engine, sft_job(lora_run, GROUPS), sft_job(undisturbed, GROUPS))
        job = sft_job(lora_run, sequences, first_index=10)
        job.datums[1].inputs["weights"][5] = np.nan if fault == "nan" else 1
        engine.submit(job)
        run(engine, sft_job(other, GROUPS))
        assert "datum 11" in str(job.future.exception(0))
        assert isinstance(job.future.exception(0), NonFiniteError) == (fault == "nan")
        assert torch.equal(lora_run.state.gradient, undisturbed.state.gradient)
        # A rank that has run out of memory makes its passes smaller, and so sums in another order.
        assert relative_error(other.state.gradient, undisturbed.state.gradient) <= (1e-5 if fault == "memory" else 0)


@either_base
def test_no_work_is_lost_on_a_rank_without_room_for_its_adapter(load, sharded, model):
    with load(model, sharded) as engine, compiler_for(engine) as compiler:
        crowded, fitting = random_run(engine, CROWDED_RANK), random_run(engine)
        here = run(engine, sample_job(tokens(9), 1, crowded, "here"))
        there = finish(engine, on_the_second_rank(engine, sample_job(tokens(9), 1, crowded, "there")))
        assert np.array_equal(there.completions[0].logprobs, here.completions[0].logprobs)
        assert len(run(engine, sft_job(crowded, GROUPS)).logprobs) == len(GROUPS)

        job = constrained(compiler.compile("regex", "[a-z]{9}"))  # It cannot end before it hears of the new weights.
        job.moving = Moving("run", Weights("v0", fitting.state.adapter))
        on_the_second_rank(engine, job).moving.latest = Weights("v1", crowded.state.adapter)
        assert set(finish(engine, job).completions[0].versions) == {"v0"}


def test_steps_match_one_rank_and_states_move_between_layouts(load, model):
    def step(engine, state, seed, settings=ADAM):
        run(engine, sft_job(lora_run := Run(state), [tokens(70, seed), tokens(70, seed + 50)]))
        return engine.optim_step(lora_run.state, settings)[0]

    def moved(engine, state):
        stored = decode_state(b"".join(RunState(state).stream()), engine.sites, torch.device("cpu"))[0]
        return RunState(stored).placed(engine).train

    single = one_rank(model)
    with load(model) as engine:
        ours = theirs = random_run(single).state
        for seed, where in enumerate([engine, engine, single, engine]):
            ours, theirs = step(where, moved(where, ours), seed), step(single, theirs, seed)
        size = ours.adapter.layout.size
        assert ours.exp_avg is None and ours.spread.own.shape[1] == pytest.approx(size / 2, abs=64)
        assert RunState(ours).size_bytes == RunState(theirs).size_bytes and ours.step == 4
        for name in ("exp_avg", "exp_avg_sq"):
            assert relative_error(getattr(ours.gathered(), name), getattr(theirs, name)) < 1e-5
        assert relative_error(ours.adapter.flat, theirs.adapter.flat) < 1e-5
        assert moved(engine, ours).exp_avg is None
        assert torch.equal(step(engine, moved(engine, ours), 9).adapter.flat, step(engine, ours, 9).adapter.flat)

        stored, snapshot = b"".join(RunState(ours).stream()), Snapshot(0, RunState(ours))
        gradient = torch.ones(size).index_fill_(0, torch.tensor([size - 1]), 1e30)  # In the second rank's range.
        with pytest.raises(NonFiniteError, match="overflows"):
            engine.optim_step(replace(ours, gradient=gradient, disposable=True), AdamSettings(1e-3))
        pieces = snapshot.stream()
        begun = [next(pieces) for _ in range(3)]
        snapshot.detach()
        assert b"".join([*begun, *pieces]) == stored


def test_a_replica_frees_what_rank_0_has_dropped(load, model):
    with load(model) as engine:
        run(engine, job := sft_job(random_run(engine), GROUPS))
        state = engine.optim_step(job.run.state, ADAM)[0]
        [(remote, name, _)] = state.spread.others
        assert remote._adapters and len(remote.ask("read", name=name, moment=0, start=0, stop=3).result(60)) == 3
        del job, state
        gc.collect()
        remote.ask("hold", name=0, moments=torch.zeros(1)).result(60)  # After all that was sent before.
        assert not remote._adapters
        assert name in map(int, remote.ask("read", name=name, moment=0, start=0, stop=3).exception(60).args)


@either_base
def test_samples_spread_stream_and_cancel(load, sharded, model):
    def jobs(engine):
        options = {"scored_prompt_tokens": 5, "top_sample_logprobs": 2, "stop_tokens": frozenset({7})}
        return [sample_job(tokens(30, n), 3, random_run(engine), seed=n, **options) for n in range(4)]

    single = one_rank(model)
    expected = run(single, *jobs(single))
    with load(model, sharded) as engine:
        own, streamed, passes = jobs(engine), [], count_passes(engine)
        own[1].on_tokens = streamed.extend
        for ours, theirs in zip(run(engine, *own), expected, strict=True):
            assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-5)
            for first, second in zip(ours.completions, theirs.completions, strict=True):
                assert np.array_equal(first.tokens, second.tokens) and np.array_equal(
                    first.top.tokens, second.top.tokens
                )
        assert sum(passes) <= 2 * (30 + 3 * 8)
        assert [each.token for each in streamed if each.sample == 2] == list(expected[1].completions[2].tokens)
        assert [run(engine, job).cached_tokens for job in jobs(engine)] == [24] * 4, "each finds its prompt again"

        endless = sample_job(tokens(9), 100, max_tokens=200)
        endless.on_tokens = lambda _: endless.future.cancel()
        on_the_second_rank(engine, endless)
        engine.drain()
        assert endless.future.cancelled() and (engine.kv_use.active, engine.kv_use.limit) == (0, 2 * 4096)


@either_base
def test_replicas_use_the_same_kernels_whatever_their_checks_and_timings_say(load, sharded, model):
    with load(model, sharded, contested=True) as engine:
        here = run(engine, sample_job(tokens(9), seed=1, version="here"))
        there = finish(engine, on_the_second_rank(engine, sample_job(tokens(9), seed=1, version="there")))
        assert np.array_equal(there.completions[0].logprobs, here.completions[0].logprobs)
        assert engine.kernels.active == ("timed", "off_where_slower")
        assert engine.kernels.choices.made["timed"] == "theirs"


@either_base
def test_a_paused_sample_waits_on_any_rank(load, sharded, model):
    with load(model, sharded) as engine:
        engine.pause_sampling(True)
        job = on_the_second_rank(engine, sample_job(tokens(9)))
        run(engine, sft_job(random_run(engine), GROUPS))
        assert not job.future.done()
        engine.pause_sampling(False)
        assert len(finish(engine, job).completions[0].tokens) == 8


@either_base
def test_a_constraint_holds_on_the_second_rank(load, sharded, model):
    with load(model, sharded) as engine, compiler_for(engine) as compiler:
        grammar = compiler.compile("regex", PATTERN)
        result = finish(engine, on_the_second_rank(engine, constrained(grammar, count=4, seed=1)))
        assert_match(engine, result)
        expected = run(one_rank(model), constrained(grammar, count=4, seed=1))
        assert [list(each.tokens) for each in result.completions] == [
            list(each.tokens) for each in expected.completions
        ]
        grammar.close()
        job = on_the_second_rank(engine, constrained(grammar))
        engine.drain()
        assert "its process has ended" in str(job.future.exception(0))


@pytest.mark.parametrize("layout", ["replicated", "sharded", "tensor"])
def test_weights_move_under_a_sample_on_another_rank(load, layout, model):
    def draw(engine, switch):
        first, second = (Weights(f"v{n}", random_run(engine, seed=n, size=0.1).state.adapter) for n in range(2))
        # Each token waits for a mask from rank 0, so the sample cannot end before it hears of the new weights.
        job = constrained(compiler.compile("regex", "[a-z]{30}"))
        job.moving = Moving("run", first)
        job.on_tokens = lambda events: events[0].offset + 1 >= switch and setattr(job.moving, "latest", second)
        on_the_second_rank(engine, job) if hasattr(engine, "_remotes") else engine.submit(job)
        return finish(engine, job).completions[0]

    with load(model, layout == "sharded", 2 if layout == "tensor" else 1) as engine, compiler_for(engine) as compiler:
        ours = draw(engine, 1)
        expected = draw(one_rank(model), ours.versions.count("v0"))
    assert [version for version, _ in groupby(ours.versions)] == ["v0", "v1"]
    assert ours.versions == expected.versions and ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize(("dtype", "tied"), [(torch.float32, False), (torch.bfloat16, True)])
def test_fsdp_holds_half_of_the_base_as_planned(load, dtype, tied, tmp_path):
    folder = save_tiny_model("llama", tmp_path, dtype=dtype, tie_word_embeddings=tied, **WHOLE_PANELS)
    counted = Footprint.of(outline_model(folder), 1)
    with load(folder, True) as engine:
        units = [unit.module for unit in engine.base._units.values()]
        assert len(units) == 2 + (1 if tied else 2) and all(isinstance(unit, FSDPModule) for unit in units)
        results(engine)
        held = sum(own.to_local().untyped_storage().nbytes() for unit in units for own in unit.parameters())
        assert 0.49 < held / (counted.parameters * dtype.itemsize) <= 0.5
        planned = estimate(counted, Hardware(True, 4, 1 << 30, started=True), Work(), 2, True)
        assert planned.loading == engine.model.weight_bytes
        with pytest.raises(RuntimeError, match="not lending"):
            engine.model.stock.lm_head.weight.sum()


def test_a_gpu_keeps_room_for_a_gather(load, model, monkeypatch):
    monkeypatch.setattr(engine_module, "measure", lambda _: SimpleNamespace(total=1 << 30, idle=lambda: 1 << 29))
    with load(model, True) as engine:
        shards = [
            sum(own.to_local().nbytes for own in unit.module.parameters()) for unit in engine.base._units.values()
        ]
        assert engine._pool._memory.idle() == (1 << 29) - 2 * 2 * max(shards)


@pytest.mark.parametrize("gathers", [0, 2, 5], ids=["first", "forward", "backward"])
def test_a_pass_without_room_for_a_gather_is_tried_again(load, model, gathers):
    expected = results(one_rank(model))
    with load(model, True) as engine:
        lora_run = random_run(engine, 2, seed=2)
        engine.base.require_room = Mock(side_effect=chain([None] * gathers, [torch.OutOfMemoryError()], repeat(None)))
        run(engine, sft_job(lora_run, GROUPS))
        assert engine.base.require_room.call_count > gathers + 1
        assert relative_error(lora_run.state.gradient, expected[1][0]) < 1e-5
        engine.base.require_room = Mock(side_effect=torch.OutOfMemoryError)
        with pytest.raises(torch.OutOfMemoryError):
            engine.place(lambda: torch.zeros(1), 4)


def test_a_sharded_base_in_bfloat16(load, tmp_path):
    """Its check at load widens every operation, and gathers weights while it does."""
    folder = FAMILIES["qwen3_moe"].save(tmp_path)
    with load(folder, False, dtype="bfloat16") as engine:
        run(engine, expected := sft_job(random_run(engine), GROUPS))
    with load(folder, True, dtype="bfloat16") as engine:
        run(engine, ours := sft_job(random_run(engine), GROUPS))
        assert engine.fallback_reason is None and engine.model.routing.recorded
    assert relative_error(ours.run.state.gradient, expected.run.state.gradient) < 2e-2
