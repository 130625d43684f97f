"""The SDK's calls against a running service, beyond what the promises cover."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tinsmith
from tests.support.engines import tokens
from tests.support.models import CONTEXT, EOS, VOCAB, byte_tokenizer, tiny_model
from tests.support.services import ADAM, batch, close, probe, probe_sampler, train, wait_for
from tinsmith import SamplingParams
from tinsmith._transport import writer


def test_a_custom_loss_gives_the_gradient_of_the_builtin_that_it_imitates(new_run):
    custom, builtin = train(new_run(), [0]), train(new_run(), [0])
    prompt = tokens(9)
    samples = new_run().save_weights_and_get_sampling_client().sample(prompt, 4, SamplingParams(max_tokens=6, seed=0))
    data = tinsmith.datums_from_samples(prompt, samples.result(), [1, -1, 2, -0.5])

    def importance_sampling(data, logprobs):
        terms = [
            (lp - d.loss_fn_inputs["logprobs"].to_torch()).exp() * d.loss_fn_inputs["advantages"].to_torch()
            for d, lp in zip(data, logprobs, strict=True)
        ]
        return -torch.cat(terms).sum(), {"datums": len(data)}

    ours, step = custom.forward_backward_custom(data, importance_sampling), custom.optim_step(ADAM)
    theirs = builtin.forward_backward(data, "importance_sampling").result()
    assert step.result().grad_norm == pytest.approx(builtin.optim_step(ADAM).result().grad_norm, rel=1e-5)
    assert close(probe(custom), probe(builtin))
    assert ours.result().metrics["loss:sum"] == pytest.approx(theirs.metrics["loss:sum"], rel=1e-5)
    assert ours.result().metrics["datums"] == 4
    assert ours.result().loss_fn_outputs == theirs.loss_fn_outputs


@pytest.mark.parametrize(
    ("loss_fn", "words"),
    [
        (lambda data, logprobs: logprobs[0].sum(), r"return \(loss, metrics\)"),
        (lambda data, logprobs: (logprobs[0].sum().detach(), {}), "depends on the logprobs"),
        (lambda data, logprobs: (logprobs[0].sum().log(), {}), "loss of nan"),
        ("cross_entropy", "must be a function"),
    ],
)
def test_a_bad_custom_loss_is_named(new_run, loss_fn, words):
    with pytest.raises(tinsmith.BadRequestError, match=words):
        new_run().forward_backward_custom(batch(0), loss_fn).result()


def test_means_over_chunks_are_weighted_by_tokens(new_run):
    def datum(length, logprob):
        rows = {"target_tokens": [5] * length, "logprobs": [logprob] * length, "advantages": [1] * length}
        return tinsmith.Datum([5] * length, rows)

    data = [datum(1, -1.0)] * 1024 + [datum(40, -9.0)] * 5
    output = new_run().forward(data, "ppo").result()
    pairs = zip(data, output.loss_fn_outputs, strict=True)
    gaps = np.abs(
        np.concatenate([o["logprobs"].to_numpy() - d.loss_fn_inputs["logprobs"].to_numpy() for d, o in pairs])
    )
    assert output.metrics["sampler_gap:mean"] == pytest.approx(gaps.mean(), rel=1e-5)
    assert output.metrics["sampler_gap:max"] == pytest.approx(gaps.max(), rel=1e-5)


def test_a_batch_larger_than_any_message(new_run):
    targets = np.arange(100 * 2000).reshape(100, 2000) % VOCAB
    data = [tinsmith.Datum(tokens(100), {"target_tokens": targets, "weights": np.ones(targets.shape)})] * 30
    output = new_run().forward(data, "cross_entropy").result()
    assert output.metrics["loss_tokens:sum"] == 30 * targets.size
    assert [row["logprobs"].shape for row in output.loss_fn_outputs] == [[100, 2000]] * 30


def test_prompt_logprobs_equal_those_of_transformers(base):
    prompt = tokens(12)
    rows = tiny_model("llama")(torch.tensor(prompt[None])).logits[0].log_softmax(-1).detach()
    expected = rows[np.arange(11), prompt[1:]]
    response = base.sample(prompt, 2, SamplingParams(max_tokens=1), True, topk_prompt_logprobs=2).result()
    for logprobs in (response.prompt_logprobs, base.compute_logprobs(torch.tensor(prompt)).result()):
        assert logprobs[0] is None
        assert close(logprobs[1:], expected)
    assert response.topk_prompt_logprobs[0] is None
    assert [[token for token, _ in row] for row in response.topk_prompt_logprobs[1:]] == rows[:11].topk(
        2
    ).indices.tolist()
    last = base.compute_logprobs(prompt, prompt_logprobs_last_n=3).result()
    assert last[:9] == [None] * 9
    assert close(last[9:], expected[8:])
    assert base.compute_logprobs([1]).result() == [None]
    assert len(base.compute_logprobs(tokens(CONTEXT)).result()) == CONTEXT


def test_stop_rules(base):
    def draw(**params):
        return base.sample([1, 2], 12, SamplingParams(seed=0, **params)).result().sequences

    free = draw(stop=[])
    assert {(len(s.tokens), s.stop_reason) for s in free} == {(CONTEXT - 2, "length")}
    letter = byte_tokenizer().convert_tokens_to_ids("e")
    for stop, ends in [(None, {EOS}), ([letter, 7], {EOS, letter, 7}), ("e", {EOS, letter}), (["e"], {EOS, letter})]:
        seen = set()
        for whole, cut in zip(free, draw(stop=stop), strict=True):
            end = next((index + 1 for index, token in enumerate(whole.tokens) if token in ends), None)
            assert (cut.tokens, cut.stop_reason) == (whole.tokens[:end], "stop" if end else "length")
            seen.add(cut.tokens[-1])
        assert seen >= ends


def test_truncation_to_one_token_is_greedy(base):
    replies = [
        base.sample([1, 2], 1, SamplingParams(max_tokens=8, **params)).result().sequences[0].tokens
        for params in ({"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6})
    ]
    expected = tiny_model("llama").generate(torch.tensor([[1, 2]]), max_new_tokens=8, do_sample=False)
    assert replies == [expected[0, 2:].tolist()] * 3


def test_many_requests_from_many_threads_each_get_their_own_answer(base):
    def ask(thread):
        futures = [base.sample([1], 1, SamplingParams(max_tokens=1 + (thread + n) % 5, stop=[])) for n in range(125)]
        return [len(future.result().sequences[0].tokens) for future in futures]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [[1 + (thread + n) % 5 for n in range(125)] for thread in range(8)]


def test_everything_can_be_awaited(client, model, new_run):
    async def loop():
        trainer = await client.create_lora_training_client(model, rank=4, seed=0)
        gradient = trainer.forward_backward(batch(0), "cross_entropy")
        waiter = asyncio.ensure_future(gradient)
        await asyncio.sleep(0)
        waiter.cancel()  # Giving up the wait does not cancel the work.
        await (await trainer.optim_step_async(adam_params=ADAM)).result_async()
        sampler = await trainer.save_weights_and_get_sampling_client_async()
        params = SamplingParams(max_tokens=2, stop=[])
        responses = await asyncio.gather(sampler.sample([1], 2, params), sampler.sample_async([1], 3, params))
        assert [len(response.sequences) for response in responses] == [2, 3]
        assert (await gradient).metrics["loss:sum"] > 0
        return trainer

    assert probe(asyncio.run(loop()).result()) == probe(train(new_run(), [0]))


def test_the_tokenizer_comes_from_the_service(base, new_run):
    chat = [{"role": "user", "content": "héllo"}]
    for source in (base, new_run()):
        assert tinsmith.chat_prompt(source.get_tokenizer(), chat) == tinsmith.chat_prompt(byte_tokenizer(), chat)


def test_threads_share_one_tokenizer_that_loads_no_torch(service, model):
    script = (
        "import sys, tinsmith, concurrent.futures\n"
        "sampler = tinsmith.ServiceClient().create_sampling_client(base_model=sys.argv[1])\n"
        "[tokenizer] = set(concurrent.futures.ThreadPoolExecutor(4).map(lambda _: sampler.get_tokenizer(), range(4)))\n"
        "tinsmith.chat_prompt(tokenizer, [{'role': 'user', 'content': tokenizer.decode([70, 71])}])\n"
        "assert 'torch' not in sys.modules\n"
    )
    environment = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
    subprocess.run([sys.executable, "-c", script, model], env=environment, check=True)


def test_listing_and_deleting(service, model):
    with service.tenant("librarian") as client:
        rest = client.create_rest_client()
        first, second = (client.create_lora_training_client(model, rank, user_metadata={"n": "<b>"}) for rank in (2, 3))
        state = first.save_state("a", user_metadata={"step": "0"}).result().path
        light = first.save_weights_for_sampler("a").result().path
        other = second.save_state("a").result().path
        assert (state, light) == tuple(
            f"tinsmith://{first.model_id}/{kind}/a" for kind in ("weights", "sampler_weights")
        )
        with pytest.raises(tinsmith.ConflictError, match="overwrite=True"):
            first.save_state("a").result()

        page = rest.list_training_runs(limit=1, offset=1).result()
        [run] = page.training_runs
        assert (run.training_run_id, run.lora_rank, run.user_metadata) == (first.model_id, 2, {"n": "<b>"})
        assert (run.model_owner, run.base_model, page.cursor.total_count) == ("librarian", model, 2)
        assert (run.last_checkpoint.user_metadata, run.last_sampler_checkpoint.path) == ({"step": "0"}, light)
        listed = rest.list_checkpoints(first.model_id).result().checkpoints
        assert [(c.tinker_path, c.checkpoint_type) for c in listed] == [(light, "sampler"), (state, "training")]

        rest.delete_checkpoint(first.model_id, listed[1].checkpoint_id).result()
        unnamed = first.save_weights_and_get_sampling_client().result()
        rest.delete_training_run(first.model_id).result()
        assert [c.path for c in rest.list_user_checkpoints().result().checkpoints] == [other, light]
        assert len(client.create_sampling_client(light).compute_logprobs([1, 2]).result()) == 2
        gone = [
            rest.get_training_run(first.model_id),
            rest.delete_checkpoint_from_tinker_path(state),
            first.zero_grad(),
            unnamed.compute_logprobs([1, 2]),
        ]
        for future in gone:
            with pytest.raises(tinsmith.NotFoundError):
                future.result()
        rest.delete_training_run(second.model_id, delete_checkpoints=True).result()
        assert [c.path for c in rest.list_user_checkpoints().result().checkpoints] == [light]
        assert rest.list_training_runs().result().training_runs == []
        rest.delete_training_run(first.model_id, delete_checkpoints=True).result()
        assert rest.list_user_checkpoints().result().checkpoints == []


def test_a_checkpoint_expires(client, new_run):
    trainer, rest = new_run(), client.create_rest_client()
    trainer.save_state("kept", ttl_seconds=3600)
    trainer.save_state("brief", ttl_seconds=1).result()
    wait_for(lambda: len(rest.list_checkpoints(trainer.model_id).result().checkpoints) == 1)
    [kept] = rest.list_checkpoints(trainer.model_id).result().checkpoints
    assert (kept.expires_at - kept.time).total_seconds() == pytest.approx(3600)


def test_a_new_process_reattaches_and_its_last_unawaited_calls_arrive(service, client, new_run):
    trainer = new_run()
    trainer.forward_backward(batch(0), "cross_entropy").result()
    script = (
        "import sys, tinsmith\n"
        "trainer = tinsmith.ServiceClient().attach_training_client(sys.argv[1])\n"
        "trainer.optim_step(tinsmith.AdamParams(learning_rate=1e-2, eps=1e-8))\n"
        "for _ in range(300): trainer.zero_grad()\n"  # More than one bundle.
        "trainer.save_state('last')\n"
        "import threading; threading.Thread.start = None\n"  # Python 3.12 starts no thread at exit.
    )
    environment = os.environ | {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}
    subprocess.run([sys.executable, "-c", script, trainer.model_id], env=environment, check=True)
    assert probe(client.attach_training_client(trainer.model_id)) == probe(train(new_run(), [0]))
    assert client.create_rest_client().get_training_run(trainer.model_id).result().last_checkpoint is not None


def test_tinkers_other_ways_in_and_out(service, new_run, monkeypatch):
    trainer = train(new_run(), [0])
    rest = tinsmith.RestClient(base_url=service.url, api_key=service.key)
    assert asyncio.run(rest.get_training_run(trainer.model_id).coroutine()).lora_rank == 4
    pickled = pickle.dumps(trainer.save_weights_and_get_sampling_client())
    assert service.key.encode() not in pickled
    monkeypatch.setenv("TINSMITH_API_KEY", service.key)
    assert close(probe_sampler(pickle.loads(pickled)), probe(trainer))
    assert service.client().close("success").result() is None


def test_capabilities(client, model):
    assert client.get_server_capabilities().supported_models == [tinsmith.SupportedModel(model, CONTEXT, VOCAB, True)]


@pytest.mark.parametrize("url", ["http://127.0.0.1:8700", "127.0.0.1:8701", "grpc://", "grpc://127.0.0.1:port"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(tinsmith.BadRequestError, match="grpc://HOST:PORT"):
        tinsmith.ServiceClient(base_url=url, api_key="tml-key")


@pytest.mark.parametrize("key", [None, "sk-123", "tml-two words", "tml-a\r\nx: y", "tml-é"])
def test_a_missing_or_malformed_key_is_refused(service, key):
    with pytest.raises(tinsmith.AuthenticationError, match=r"TINSMITH_API_KEY|tml-"):
        tinsmith.ServiceClient(base_url=service.url, api_key=key)


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"grpc://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(tinsmith.APIConnectionError, match=url):
            tinsmith.ServiceClient(base_url=url, api_key="tml-key", retry_seconds=0.3).get_server_capabilities()


def test_polls_grow_longer_while_nothing_ends_and_start_short_again(service, new_run, monkeypatch):
    waits = []
    monkeypatch.setattr(writer, "poll_seconds", lambda waited: waits.append(waited) or 0.02)
    trainer = new_run()
    with service.worker_frozen():
        future = trainer.zero_grad()
        wait_for(lambda: waits and waits[-1] > 1)
    future.result()
    trainer.zero_grad().result()
    assert waits[-1] < max(waits)
    monkeypatch.undo()
    assert [writer.poll_seconds(waited) for waited in (0, 8, 600)] == [2, 8, 50]
