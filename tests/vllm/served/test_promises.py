"""The promises about sampling, with vLLM as the only sampler. Those that do not bend are the engine's own tests."""

import json
import re

import httpx
import numpy as np
import psutil
import pytest

import tinsmith
from tests.promises.test_05_frozen_samplers import (  # noqa: F401
    test_a_named_sampler_keeps_its_weights_when_the_name_is_reused_at_once,
    test_a_sampler_outlives_the_replacement_and_deletion_of_its_checkpoint,
    test_each_sampler_keeps_the_weights_of_its_place_in_the_order,
    test_every_sample_says_which_weights_made_it,
    test_sampling_does_not_change_the_run,
)
from tests.promises.test_06_agreement import (  # noqa: F401
    test_processed_logprobs_are_those_after_truncation,
    test_processed_logprobs_pair_with_the_loss_temperature,
    test_raw_logprobs_give_ratio_one_at_any_temperature,
    test_stale_samples_show_in_the_metrics,
)
from tests.promises.test_08_tenants import tenants, test_one_tenants_nan_fails_that_tenant_alone  # noqa: F401
from tests.support.engines import run, sample_job, tokens
from tests.support.models import CONTEXT, EOS, byte_tokenizer
from tests.support.services import ADAM, batch, probe, probe_sampler, sft_datum, train, wait_for
from tests.support.vllm import MAX_RANK, have_ended
from tinsmith_worker.engine import Engine, EngineConfig

pytestmark = pytest.mark.slow

Params = tinsmith.SamplingParams
PROMPT = tokens(10)
LONG = Params(max_tokens=200, seed=3, stop=[])
STEERING = {
    "logit_bias": {5: 4.0, 9: -3.0},
    "repetition_penalty": 1.4,
    "frequency_penalty": 0.6,
    "presence_penalty": 0.3,
}


@pytest.fixture(scope="module")
def engine(model):
    return Engine.load(model, EngineConfig("cpu", kv_cache_tokens=1024))


@pytest.fixture
def base(client, model):
    return client.create_sampling_client(base_model=model)


def drawn(future):
    return [tuple(sequence.tokens) for sequence in future.result().sequences]


def trainers_logprobs(trainer, sequence):
    return np.array(
        trainer.forward([sft_datum(sequence)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].data
    )


def test_a_trained_adapters_logprobs_are_the_trainers(new_run, base, gap):
    trainer = train(new_run(rank=MAX_RANK), range(5))
    sampler = trainer.save_weights_and_get_sampling_client()
    response = sampler.sample(PROMPT, 4, Params(max_tokens=40, seed=0, stop=[])).result()
    gaps = [abs(trainers_logprobs(trainer, [*PROMPT, *s.tokens])[9:] - s.logprobs).max() for s in response.sequences]
    gaps.append(abs(np.subtract(probe_sampler(sampler), probe(trainer))).max())
    print(f"the largest gap is {max(gaps):.1e}")
    assert max(gaps) < gap and response.engine == "vllm"
    assert abs(np.subtract(probe_sampler(base), probe(trainer))).mean() > 100 * gap


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"temperature": 1.5, "top_k": 6},
        {"top_p": 0.15},
        {"min_p": 0.4},
        {"top_k": 12, "top_p": 0.5},
        {"top_k": 7, "min_p": 0.5, **STEERING},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_token_is_drawn_from_the_engines_distribution(base, engine, gap, options, mode):
    params = Params(max_tokens=1, logprobs_mode=mode, skip_draws=True, **options)
    [theirs] = base.sample(PROMPT, 1, params, topk_sample_logprobs=40).result().sequences
    job = sample_job(PROMPT, max_tokens=1, top_sample_logprobs=40, processed_logprobs=mode == "processed", **options)
    top = run(engine, job).completions[0].top
    ours = {token: logprob for token, logprob in zip(top.tokens[0], top.logprobs[0], strict=True) if logprob > -np.inf}
    assert dict(theirs.topk_logprobs[0]) == pytest.approx(ours, abs=gap)


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("options", [{}, STEERING], ids=["plain", "steered"])
def test_greedy_samples_and_prompts_are_the_engines_to_the_end_of_the_context(base, engine, gap, options, mode):
    prompt, params = tokens(CONTEXT - 20), Params(temperature=0, logprobs_mode=mode, stop=[], **options)
    theirs = base.sample(prompt, 1, params, True, 3, prompt_logprobs_last_n=7).result()
    options = options | {"temperature": 0, "processed_logprobs": mode == "processed", "top_prompt_logprobs": 3}
    ours = run(engine, sample_job(prompt, max_tokens=20, scored_prompt_tokens=7, **options))
    [sequence], [completion] = theirs.sequences, ours.completions
    assert sequence.tokens == completion.tokens.tolist() and sequence.stop_reason == "length"
    assert sequence.logprobs == pytest.approx(completion.logprobs, abs=gap)
    assert theirs.prompt_logprobs[-7:] == pytest.approx(ours.prompt_logprobs, abs=gap)
    assert [[token for token, _ in top] for top in theirs.topk_prompt_logprobs[-7:]] == ours.prompt_top.tokens.tolist()


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7, **STEERING}, {"top_k": 20, "top_p": 0.7}], ids=["steered", "cut"]
)
def test_draws_let_the_trainer_repeat_each_distribution(new_run, gap, options):
    trainer, params = train(new_run(), range(2)), Params(max_tokens=12, seed=0, stop=[], **options)
    response = trainer.save_weights_and_get_sampling_client().sample(PROMPT, 3, params).result()
    assert all(abs(np.subtract(s.drawn.logprobs, s.logprobs)).max() > 0.1 for s in response.sequences)
    data = tinsmith.datums_from_samples(PROMPT, response, [1, 0, -1])
    assert trainer.forward(data, "ppo").result().metrics["sampler_gap:max"] < gap


def test_each_sample_has_its_own_stream_and_repeats_under_load(new_run, base):
    def draw(count, seed):
        return base.sample(PROMPT, count, Params(max_tokens=12, seed=seed, stop=[]))

    six = drawn(draw(6, 5))
    assert len(set(six)) == 6 and drawn(draw(2, 5)) == six[:2]
    for seed in (6, -5, None):
        assert not set(drawn(draw(6, seed))) & set(six)
    rival = train(new_run(), [1]).save_weights_and_get_sampling_client().sample(tokens(30), 20, Params(max_tokens=12))
    assert drawn(draw(6, 5)) == six and rival.result()


def test_samples_stop_where_the_engines_would(base):
    def draw(**options):
        ascii_only = dict.fromkeys(byte_tokenizer().encode("abcdefgh"), 8.0)
        params = Params(**{"max_tokens": 30, "seed": 1, "logit_bias": ascii_only} | options)
        [sequence] = base.sample(byte_tokenizer().encode("zq"), 1, params).result().sequences
        return sequence.tokens, sequence.stop_reason

    whole, _ = draw(stop=[])
    text = byte_tokenizer().decode(whole)
    assert draw(stop=[whole[9]]) == (whole[: whole.index(whole[9]) + 1], "stop")
    assert draw(stop=[text[11:14]]) == (whole[: text.index(text[11:14]) + 3], "stop")
    assert draw(stop=[f"q{text[0]}"]) == (whole, "length"), "a stop string cannot begin in the prompt"
    assert draw(logit_bias={EOS: 100}) == ([EOS], "stop")
    assert draw(logit_bias={EOS: 100}, stop=[], max_tokens=3) == ([EOS] * 3, "length")
    assert draw(logit_bias={200: 100}, stop=list(range(1, 201))) == ([200], "stop")


def test_usage_counts_the_tokens_that_were_returned(service, model):
    with service.tenant("counted") as tenant, service.client() as admin:
        sampler = tenant.create_sampling_client(base_model=model)
        lengths = map(len, drawn(sampler.sample(PROMPT, 4, Params(max_tokens=30, seed=0, stop=list(range(40))))))
        counted = wait_for(
            lambda: [
                u
                for u in admin.create_admin_client().get_usage().result()
                if u.tenant == "counted" and u.sampled_tokens
            ]
        )
    assert counted[0].sampled_tokens == sum(lengths) < 4 * 30


def test_the_prefix_cache_tells_nothing_of_another_tenants_prompts(model, tenants):  # noqa: F811
    first, second = (tenant.create_sampling_client(base_model=model) for tenant in tenants)
    hits = [
        s.sample(tokens(200), 1, Params(max_tokens=1)).result().prompt_cache_hit_tokens for s in (first, first, second)
    ]
    assert hits[0] == hits[2] == 0 < hits[1]


def test_weights_that_would_give_nan_are_kept_out_of_the_cache_that_tenants_share(model, tenants):  # noqa: F811
    good, params = tenants[0].create_sampling_client(base_model=model), Params(max_tokens=12, seed=0, stop=[])
    bad = tenants[1].create_lora_training_client(model, rank=4, seed=0)
    bad.forward_backward(batch(0), "cross_entropy")
    bad.optim_step(tinsmith.AdamParams(learning_rate=1e37))
    poisoned, expected = bad.save_weights_and_get_sampling_client().result(), drawn(good.sample(PROMPT, 4, params))
    for _ in range(3):
        futures = [sampler.sample(PROMPT, 4, params) for sampler in (poisoned, good, poisoned)]
        assert all("not finite" in str(future.future().exception()) for future in futures[::2])
        assert drawn(futures[1]) == expected


def test_a_flood_holds_up_no_other_tenant_and_stops_when_cancelled(service, model, tenants):  # noqa: F811
    flooder, small = (tenant.create_sampling_client(base_model=model) for tenant in tenants)
    before, flood = service.vllm_metric("generation_tokens_total"), flooder.sample([1], 3000, LONG)
    wait_for(lambda: service.vllm_metric("num_requests_running") > 20)
    assert len(small.sample([1], 2, Params(max_tokens=4)).result().sequences) == 2 and not flood.done()
    tenants[0].close()
    wait_for(lambda: service.vllm_metric("num_requests_running") == 0)
    assert service.vllm_metric("generation_tokens_total") - before < 20 * 200, "running samples were drawn to their end"


def test_tokens_are_streamed_as_they_are_drawn(service, model):
    body = {"model": model, "prompt": PROMPT.tolist(), "max_tokens": 60, "seed": 2, "logprobs": 0}
    with httpx.Client(base_url=service.http_url, headers={"Authorization": f"Bearer {service.key}"}, timeout=60) as api:
        [whole] = api.post("/v1/completions", json=body).json()["choices"]
        lines = api.post("/v1/completions", json=body | {"stream": True}).text.splitlines()
    parts = [choice for line in lines if line.startswith("data: {") for choice in json.loads(line[6:])["choices"]]
    assert len(parts) > 2 and "".join(part["text"] for part in parts) == whole["text"]


def test_running_samples_move_to_newer_weights(service, new_run, gap):
    trainer, older = new_run(), new_run()
    sampler = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    train(trainer, [0])
    future = sampler.sample(PROMPT, 8, Params(max_tokens=240, seed=0, stop=[]))
    wait_for(lambda: service.vllm_metric("num_requests_running") == 8)
    newer = trainer.save_weights_and_get_sampling_client(kind="inflight").weight_version
    for sequence in future.result().sequences:
        moved = sequence.token_versions.index(newer)
        assert sequence.token_versions == [sampler.weight_version] * moved + [newer] * (240 - moved) and moved
        before, after = (trainers_logprobs(each, [*PROMPT, *sequence.tokens])[9:] for each in (older, trainer))
        assert sequence.logprobs == pytest.approx([*before[:moved], *after[moved:]], abs=gap)


@pytest.mark.parametrize(
    ("params", "more", "named"),
    [
        ({"regex": "a+"}, {}, "regex"),
        ({"temperature": 3}, {}, "temperature"),
        ({"temperature": 1e-3}, {}, "temperature"),
        ({"top_p": 0.9}, {}, "skip_draws"),
        ({"top_p": 0.9, "min_p": 0.1, "skip_draws": True}, {}, "min_p"),
        ({}, {"prompt_alt_tokens_k": 2}, "prompt_alt_tokens_k"),
        ({}, {"target_prompt_logprobs": np.ones((9, 1), int)}, "target_prompt_logprobs"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(base, params, more, named):
    with pytest.raises(tinsmith.BadRequestError, match=f"only on vLLM.*{named}"):
        base.sample(PROMPT, 1, Params(max_tokens=2, **params), **more).result()


def test_adapters_that_it_cannot_take_are_refused_and_one_with_a_head_samples(new_run, gap):
    with pytest.raises(tinsmith.BadRequestError, match="lm_head; create the run with train_unembed=False"):
        probe_sampler(new_run(train_unembed=True).save_weights_and_get_sampling_client())
    with pytest.raises(tinsmith.BadRequestError, match=f"rank {2 * MAX_RANK} is greater than max_lora_rank"):
        probe_sampler(new_run(rank=2 * MAX_RANK).save_weights_and_get_sampling_client())
    trainer = train(new_run(scalar_head=True), [0])
    assert probe_sampler(trainer.save_weights_and_get_sampling_client()) == pytest.approx(probe(trainer), abs=gap)


def test_metrics_count_what_it_serves_and_what_it_does_not(service, base):
    def gauges():
        text = httpx.get(f"{service.http_url}/metrics", headers={"Authorization": f"Bearer {service.key}"}).text
        return {name: float(value) for name, value in re.findall(r"^tinsmith_worker_vllm_(\w+){.*} (\S+)$", text, re.M)}

    base.sample(PROMPT, 1, Params(max_tokens=1)).result()
    assert base.sample(PROMPT, 1, Params(temperature=3)).future().exception()
    wait_for(lambda: len(found := gauges()) == 4 and all(found.values()), 20)


def test_only_the_workers_user_can_reach_it_and_its_key_is_on_no_command_line(service):
    processes = service.vllm_processes()
    given = processes[0].environ()
    assert service.socket().parent.stat().st_mode & 0o077 == 0 and service.ask_vllm("/v1/models").status_code == 401
    assert given["VLLM_API_KEY"] not in str([each.cmdline() for each in processes]) + service.log.read_text()
    assert given["VLLM_NO_USAGE_STATS"] == given["HF_HUB_OFFLINE"] == "1"
    listening = [c.laddr.ip for each in processes for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listening) <= {"127.0.0.1"}


@pytest.mark.parametrize("victim", ["vLLM", "the worker"])
def test_a_sample_outlives_a_death_with_the_same_tokens_and_nothing_is_left_behind(service, new_run, victim):
    trainer = new_run()
    trainer.forward_backward(batch(0), "cross_entropy")
    trainer.optim_step(ADAM)
    sampler = trainer.save_weights_and_get_sampling_client()
    expected, processes, socket = drawn(sampler.sample(PROMPT, 3, LONG)), service.vllm_processes(), service.socket()
    checks, future = service.log.read_text().count("has passed its check"), sampler.sample(PROMPT, 3, LONG)
    wait_for(lambda: service.vllm_metric("num_requests_running"))
    (processes[1] if victim == "vLLM" else service.worker()).kill()
    assert drawn(future) == expected
    assert service.log.read_text().count("has passed its check") == checks + 1
    assert have_ended(processes) and not socket.parent.exists()
