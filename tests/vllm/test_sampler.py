"""The worker's side of the protocol, against a stand-in that misbehaves as it is told."""

import asyncio
import gc
import logging
import os
import shutil
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path

import pytest
import torch

from tests.support.engines import random_run, sample_job, tokens
from tests.support.families import FAMILIES
from tests.support.models import CONTEXT, save_tiny_model, tiny_model
from tests.support.vllm_stand_in import StandIn
from tinsmith.errors import BadRequestError, InternalServerError
from tinsmith_store.process.settings import VllmSettings
from tinsmith_store.tables import Model
from tinsmith_worker.base_model import describe_anatomy
from tinsmith_worker.engine import Engine, EngineConfig, Moving, Weights
from tinsmith_worker.engine_thread import EngineThread
from tinsmith_worker.identity.parts import Files, identify
from tinsmith_worker.sampling.vllm import adapters, client, server
from tinsmith_worker.sampling.vllm.base import Base
from tinsmith_worker.sampling.vllm.client import VllmError
from tinsmith_worker.sampling.vllm.sampler import VllmSampler

PROMPT, KEY = tokens(10), "a-key"


def asynchronous(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def loaded(folder, dtype=None):
    """An engine on its thread, and the row that its worker would publish."""
    thread, files = EngineThread(), Files.read(folder, None)
    thread.engine, thread._loaded = Engine.load(folder, EngineConfig("cpu", dtype, kv_cache_tokens=2048)), True
    identity = identify(files, files.digest(None), thread.engine.tokenizer, None)
    return thread, Model(name=folder, identity=identity, anatomy=describe_anatomy(thread.engine, files.config))


@pytest.fixture(scope="module")
def worker(model):
    return loaded(model)


@pytest.fixture
def engine(worker):
    return worker[0].engine


@pytest.fixture
def vllm(model, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr(server, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(adapters, "SETTLE_SECONDS", 0.05)
    with StandIn(model, key=KEY) as vllm:
        yield vllm


@pytest.fixture
def pointed(worker, vllm, tmp_path):
    @asynccontextmanager
    async def pointed(worker=worker, vllm=vllm, **settings):
        settings = {f"vllm_{name}": value for name, value in settings.items()}
        sampler = VllmSampler(VllmSettings(vllm_url=vllm.url, vllm_folder=str(tmp_path), **settings), *worker, 1)
        try:
            await sampler.start()
            yield sampler
        finally:
            await sampler.close()

    return pointed


def job_for(engine, seed=0, spec=None, **options):
    return sample_job(
        PROMPT, lora_run=random_run(engine, seed=seed, **{"train_unembed": False} | (spec or {})), **options
    )


def again(job):
    return replace(job, future=type(job.future)())


def drawn(result):
    return [completion.tokens.tolist() for completion in result.completions]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def other_weights(vllm):
    vllm.model.get_decoder().norm.weight.data *= 1.02


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (other_weights, "logprobs for the base model differ"),
        (lambda vllm: vars(vllm).update(processed=False), "--logprobs-mode processed_logprobs"),
        (lambda vllm: vars(vllm).update(key="another"), "VLLM_API_KEY"),
        (lambda vllm: vars(vllm).update(name="org/other", root="org/other"), "it serves org/other"),
        (lambda vllm: vars(vllm).update(skips=["lora_B"]), "does not apply an adapter on .*q_proj"),
        (lambda vllm: vars(vllm).update(max_rank=1), "greater than max_lora_rank"),
        (lambda vllm: vllm.__exit__(), "Cannot connect"),
    ],
)
@asynchronous
async def test_a_server_that_is_of_no_use_is_turned_down_at_the_start(pointed, vllm, spoil, named):
    spoil(vllm)
    with pytest.raises(VllmError, match=named):
        async with pointed(wait_seconds=0.1):
            pass
    assert not vllm.adapters


@asynchronous
async def test_a_servers_files_must_have_the_identity_where_the_worker_can_read_them(pointed, vllm, model, tmp_path):
    vllm.name, vllm.root = "renamed", str(shutil.copytree(model, tmp_path / "copy"))
    async with pointed():
        pass
    tuned = tiny_model("llama")
    tuned.get_input_embeddings().weight.data[200] += 0.1
    tuned.save_pretrained(vllm.root)
    with pytest.raises(VllmError, match="its weights differ"):
        async with pointed():
            pass


@pytest.mark.parametrize("layers", ["k_proj", "layers.1.mlp.down_proj"])
@asynchronous
async def test_adapters_on_layers_that_it_skips_go_to_the_engine(pointed, vllm, engine, layers, caplog):
    vllm.skips.append(layers)
    caplog.set_level(logging.INFO)
    async with pointed() as sampler:
        spared = {"train_attn" if layers == "k_proj" else "train_mlp": False}
        jobs = job_for(engine, version="whole"), job_for(engine, spec=spared)
        assert [(await sampler.submit(job)).engine for job in jobs] == ["", "vllm"]
        assert (sampler.served, sampler.unserved) == (1, 1)
    [told] = [message for message in caplog.messages if message.startswith("the engine takes")]
    assert layers.rpartition(".")[2] in told


@asynchronous
async def test_a_server_that_takes_adapters_on_the_unembedding_is_asked_for_no_prompts_logprobs(pointed, vllm, engine):
    vllm.skips = []
    async with pointed() as sampler:
        options = [
            {},
            {"temperature": 0.5, "processed_logprobs": True},
            {"temperature": 0.5},
            {"scored_prompt_tokens": 3},
        ]
        results = [
            await sampler.submit(job_for(engine, spec={"train_unembed": True}, version="u", **each)) for each in options
        ]
    assert [result.engine for result in results] == ["vllm", "vllm", "", ""]
    assert not any(request.get("echo") for request in vllm.requests)


@asynchronous
async def test_whatever_else_it_cannot_serve_goes_to_the_engine_or_is_refused_by_name(pointed, vllm, engine):
    vllm.context, vllm.max_logprobs = CONTEXT // 2, 20
    moving = Moving("run", Weights("moving", random_run(engine, train_unembed=False).state.adapter))
    cases = {
        "include_score": job_for(engine, spec={"scalar_head": True}, version="head", score=True),
        f"context of {CONTEXT // 2}": sample_job(tokens(CONTEXT // 2), version=""),
        "greater than max allowed: 20": sample_job(PROMPT, version="", top_sample_logprobs=21),
        "streams raw logprobs": replace(sample_job(PROMPT, version="", temperature=0.5), on_tokens=lambda _: None),
        "frequency_penalty": replace(sample_job(PROMPT, frequency_penalty=1), moving=moving),
    }
    async with pointed() as sampler, pointed(fallback="none") as only:
        for named, job in cases.items():
            with pytest.raises(BadRequestError, match=named):
                await only.submit(again(job))
            assert (await sampler.submit(job)).engine == ""


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
@asynchronous
async def test_experts_and_the_names_of_a_multimodal_checkpoint_are_written_as_peft_reads_them(
    pointed, family, tmp_path
):
    worker = loaded(folder := FAMILIES[family].save(tmp_path / "model"))
    with StandIn(folder) as vllm:
        async with pointed(worker, vllm, fallback="none") as sampler:
            job = job_for(worker[0].engine, temperature=0)
            assert any(site.experts for site in job.adapter.layout.sites)
            theirs, ours = await sampler.submit(job), await worker[0].submit(again(job))
    assert theirs.completions[0].logprobs == pytest.approx(ours.completions[0].logprobs, abs=1e-4)


@pytest.mark.slow
@asynchronous
async def test_draws_that_need_their_experts_go_to_the_engine_unless_routing_is_free(pointed, tmp_path):
    worker = loaded(folder := save_tiny_model("qwen3_moe", tmp_path / "model"), "bfloat16")
    with StandIn(folder) as vllm:
        async with pointed(worker, vllm) as strict, pointed(worker, vllm, routing="free") as free:
            replayed = await strict.submit(sample_job(PROMPT))
            assert replayed.engine == "" and replayed.prompt_experts is not None
            assert (await strict.submit(sample_job(PROMPT, record_draws=False))).engine == "vllm"
            assert (await free.submit(sample_job(PROMPT))).engine == "vllm"


@asynchronous
async def test_the_servers_own_defaults_and_end_tokens_change_nothing(pointed, vllm, worker):
    job = sample_job(PROMPT, version="", temperature=0, max_tokens=20)
    ours = drawn(await worker[0].submit(again(job)))
    vllm.defaults = {
        "top_k": 2,
        "temperature": 0.1,
        "repetition_penalty": 2,
        "max_tokens": 7,
        "stop_token_ids": [ours[0][2]],
    }
    async with pointed(fallback="none") as sampler:
        assert drawn(await sampler.submit(job)) == ours


@asynchronous
async def test_two_workers_share_a_server_and_a_versions_name_may_mean_other_weights(pointed, vllm, worker, engine):
    async with pointed() as first, pointed() as second:
        for seed, sampler in enumerate([first, first, second]):
            job = job_for(engine, seed, version="run:v1", tenant="../a tenant", temperature=0)
            theirs, ours = await sampler.submit(job), await worker[0].submit(replace(again(job), version=f"own-{seed}"))
            assert theirs.completions[0].logprobs == pytest.approx(ours.completions[0].logprobs, abs=1e-4)
        assert not any(text in str([vllm.requests, *vllm.adapters.values()]) for text in ("run:v1", "a tenant"))


@asynchronous
async def test_adapters_are_unloaded_when_idle_or_dropped_and_never_while_in_use(
    pointed, vllm, engine, tmp_path, monkeypatch
):
    def folders():
        return {path.name for path in tmp_path.glob("*/*")}

    async with pointed() as sampler:
        kept, names = job_for(engine), []
        for job in (kept, job_for(engine, 1)):
            await sampler.submit(job)
            names.append(vllm.requests[-1]["model"])
        del job
        gc.collect()
        await until(lambda: names[1] not in {*vllm.adapters, *folders()})
        assert names[0] in vllm.adapters.keys() & folders()

        monkeypatch.setattr(adapters, "IDLE_SECONDS", 0)
        vllm.on_token = lambda request, _: (time.sleep(0.01), vllm.adapters[request["model"]])
        assert (await sampler.submit(replace(again(kept), count=4))).engine == "vllm"
        await until(lambda: len(vllm.adapters) == len(folders()) == 1)
    assert not vllm.adapters and not list(tmp_path.iterdir())


@asynchronous
async def test_jobs_that_look_at_the_server_together_do_not_unload_an_adapter_twice(pointed, vllm, monkeypatch):
    async with pointed() as sampler:
        monkeypatch.setattr(adapters, "IDLE_SECONDS", 0)
        await asyncio.gather(*((checked := sampler.server).look() for _ in range(4)))
        await until(lambda: len(vllm.adapters) == 1)
        assert sampler.server is checked


@asynchronous
async def test_a_worker_that_leaves_keeps_the_files_until_its_samples_have_stopped(pointed, vllm, engine, monkeypatch):
    monkeypatch.setattr(adapters, "SETTLE_SECONDS", 0.5)
    async with pointed() as sampler:
        running = asyncio.create_task(sampler.submit(job_for(engine, max_tokens=200)))
        await until(lambda: vllm.running)
        folder = Path(vllm.adapters[vllm.requests[-1]["model"]][0])
        closing = asyncio.create_task(sampler.close())
        await until(lambda: not vllm.running and not vllm.adapters)
        await asyncio.sleep(0.1)
        assert folder.exists()
        await closing
        assert not folder.exists()
        running.cancel()


@asynchronous
async def test_what_a_dead_worker_has_left_is_cleared(pointed, vllm, tmp_path):
    for name, age in ("dead", 2 * adapters.ABANDONED_SECONDS), ("alive", 5):
        (folder := tmp_path / f"{adapters.PREFIX}{name}" / name).mkdir(parents=True)
        os.utime(folder.parent, (time.time() - age,) * 2)
        vllm.adapters[name] = str(folder), vllm.model
    vllm.adapters["foreign"] = "/elsewhere/foreign", vllm.model
    async with pointed():
        pass
    assert set(vllm.adapters) == {"alive", "foreign"} and [path.name for path in tmp_path.glob("*/*")] == ["alive"]


@asynchronous
async def test_a_stream_waits_for_a_restart_and_begins_again_with_the_same_tokens(pointed, vllm, engine):
    async with pointed() as sampler:
        job, events = job_for(engine, max_tokens=150), []
        [expected] = drawn(await sampler.submit(again(job)))
        running = asyncio.create_task(sampler.submit(replace(job, on_tokens=events.extend)))
        await until(lambda: events)
        await asyncio.to_thread(vllm.__exit__)
        await until(lambda: sampler.server is None)
        assert not running.done()
        vllm.__enter__()
        assert drawn(await running) == [expected]
    assert len(events) > 150 and all(event.token == expected[event.offset] for event in events)


@asynchronous
async def test_a_server_that_restarts_unseen_with_another_model_is_not_used(pointed, vllm):
    async with pointed(fallback="none") as sampler:
        vllm.__exit__()  # This blocks the loop, so the worker never finds the port closed.
        other_weights(vllm)
        vllm.__enter__()
        with pytest.raises(InternalServerError, match="failed its check after a restart"):
            await sampler.submit(sample_job(PROMPT))


@asynchronous
async def test_the_engine_takes_over_from_a_server_that_stays_down_until_it_is_back(pointed, vllm):
    async with pointed(wait_seconds=0.2) as sampler:
        vllm.__exit__()
        assert (await sampler.submit(sample_job(PROMPT, version=""))).engine == ""
        vllm.__enter__()
        await until(lambda: sampler.server)
        assert (await sampler.submit(sample_job(PROMPT, version=""))).engine == "vllm"


@asynchronous
async def test_a_request_that_always_breaks_it_is_given_up(pointed, vllm):
    def fail(request, offset):
        if request["max_tokens"] == 9 and offset == 2:
            raise RuntimeError("EngineCore encountered an issue.")

    async with pointed(fallback="none") as sampler:
        vllm.on_token = fail
        with pytest.raises(InternalServerError, match="failed 3 times"):
            await sampler.submit(sample_job(PROMPT, max_tokens=9))
        assert (await sampler.submit(sample_job(PROMPT))).engine == "vllm"


@asynchronous
async def test_a_request_that_kills_it_fails_no_other_tenants(pointed, vllm):
    def kill(request, offset):
        if request["max_tokens"] == 9 and offset == 2:
            vllm.adapters = {}
            raise RuntimeError("EngineCore encountered an issue.")

    async with pointed(fallback="none") as sampler:
        jobs = sample_job(PROMPT, tenant="good", max_tokens=100), sample_job(PROMPT, tenant="bad", max_tokens=9)
        expected, vllm.on_token = drawn(await sampler.submit(again(jobs[0]))), kill
        good, bad = await asyncio.gather(*map(sampler.submit, jobs), return_exceptions=True)
    assert "failed 3 times" in str(bad) and not isinstance(good, Exception) and drawn(good) == expected


@pytest.mark.parametrize("route", ["/v1/load_lora_adapter", "/v1/completions"])
@asynchronous
async def test_an_engine_that_freezes_behind_a_healthy_api_counts_as_dead(pointed, vllm, engine, monkeypatch, route):
    async with pointed(fallback="none") as sampler:
        monkeypatch.setattr(client, "SILENCE_SECONDS", 0.3)
        await asyncio.sleep(0.4)
        assert sampler.server, "an idle server has nothing to say"
        vllm.frozen, running = route, asyncio.create_task(sampler.submit(job_for(engine)))
        await until(lambda: sampler.server is None)
        monkeypatch.setattr(client, "SILENCE_SECONDS", 30)
        vllm.frozen = None
        assert (await running).engine == "vllm"


@pytest.mark.parametrize("route", ["/v1/load_lora_adapter", "/v1/completions"])
@asynchronous
async def test_an_engine_that_freezes_in_the_check_is_turned_down(pointed, vllm, monkeypatch, route):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 1)
    vllm.frozen = route
    with pytest.raises(VllmError, match="has computed nothing"):
        async with asyncio.timeout(30), pointed():
            pass


def test_samples_end_by_the_engines_own_tokens_and_text(worker, engine):
    base = Base.of(engine, worker[1])
    assert base.eos is engine.eos and base.decode == engine.decode


@asynchronous
async def test_an_end_token_outside_the_vocabulary_is_not_sent(pointed, tmp_path):
    worker = loaded(folder := save_tiny_model("llama", tmp_path / "model", eos_token_id=[2, 50256]))
    with StandIn(folder) as vllm:
        async with pointed(worker, vllm) as sampler:
            assert (await sampler.submit(sample_job(PROMPT, stop_at_eos=True))).engine == "vllm"


@asynchronous
async def test_a_nan_from_its_cache_is_no_fault_of_the_request(pointed, vllm):
    async with pointed(fallback="none") as sampler:
        expected, before = drawn(await sampler.submit(sample_job(PROMPT))), sampler.server
        vllm.adapters[vllm.requests[-1]["model"]][1].get_decoder().norm.weight.data.fill_(torch.nan)
        assert drawn(await sampler.submit(sample_job(PROMPT))) == expected
        assert sampler.server is not before
