"""A snapshot keeps its weights, an in-flight sampler takes those that are published, and neither changes the run."""

import tinsmith
from tests.support.services import ADAM, batch, close, probe, probe_sampler, train

SHORT = tinsmith.SamplingParams(max_tokens=4)


def test_each_sampler_keeps_the_weights_of_its_place_in_the_order(new_run):
    reference = new_run()
    expected = [probe(train(reference, [step])) for step in range(24)]
    trainer, samplers = new_run(), []
    for step in range(24):  # More than the worker keeps in memory.
        trainer.forward_backward(batch(step), "cross_entropy")
        trainer.optim_step(ADAM)
        samplers.append(trainer.save_weights_and_get_sampling_client())
    samplers[-1].result()
    assert close([probe_sampler(sampler) for sampler in samplers], expected)
    assert len({sampler.weight_version for sampler in samplers}) == 24


def test_sampling_does_not_change_the_run(new_run):
    trainer = new_run()
    for step in range(3):
        trainer.forward_backward(batch(step), "cross_entropy")
        trainer.save_weights_and_get_sampling_client().sample([1, 2, 3], 4, SHORT).result()
        trainer.optim_step(ADAM)
    assert probe(trainer) == probe(train(new_run(), range(3)))


def test_every_sample_says_which_weights_made_it(client, model, new_run):
    trainer = new_run()
    samplers = [
        trainer.save_weights_and_get_sampling_client(),
        trainer.save_weights_and_get_sampling_client("named"),
        client.create_sampling_client(base_model=model),
    ]
    for sampler in samplers:
        response = sampler.sample([1, 2, 3], 2, SHORT).result()
        assert {response.weight_version, *(s.weight_version for s in response.sequences)} == {sampler.weight_version}
        assert all(s.token_versions == [sampler.weight_version] * len(s.tokens) for s in response.sequences)
    assert len({sampler.weight_version for sampler in samplers}) == 3


def test_an_inflight_sampler_has_the_weights_that_were_published_last_and_no_others(new_run):
    trainer, other = train(new_run(), [0]), train(new_run(), [5])
    inflight, snapshot = (trainer.save_weights_and_get_sampling_client(kind=kind) for kind in ("inflight", "snapshot"))
    first = published = probe(trainer)
    for step in (1, 2):
        train(trainer, [step]).save_weights_and_get_sampling_client().result()
        other.save_weights_and_get_sampling_client(kind="inflight").result()
        assert close(probe_sampler(inflight), published)
        version = trainer.save_weights_and_get_sampling_client(kind="inflight").weight_version
        assert not close(probe_sampler(inflight), published)
        assert close(probe_sampler(inflight), published := probe(trainer))
        [sample] = inflight.sample([1, 2, 3], 1, SHORT).result().sequences
        assert sample.token_versions == [version] * len(sample.tokens)
    assert close(probe_sampler(snapshot), first)


def test_an_inflight_sample_moves_on_while_it_is_drawn(new_run):
    trainer = train(new_run(), [0])
    sampler = trainer.save_weights_and_get_sampling_client(kind="inflight")
    scorers = {sampler.weight_version: trainer.save_weights_and_get_sampling_client()}
    for _ in range(20):  # A request may end between two publications.
        request = sampler.sample([1, 2, 3], 2, tinsmith.SamplingParams(max_tokens=200, stop=[]))
        while not request.done():
            version = train(trainer, [1]).save_weights_and_get_sampling_client(kind="inflight").weight_version
            scorers[version] = trainer.save_weights_and_get_sampling_client()
        if len(set((sample := request.result().sequences[0]).token_versions)) > 1:
            break
    versions = sample.token_versions
    assert len(set(versions)) > 1 and len(versions) == 200 and versions == sorted(versions, key=list(scorers).index)
    kept = versions.count(versions[0])
    scored = scorers[versions[0]].compute_logprobs([1, 2, 3, *sample.tokens]).result()[3:]
    assert close(sample.logprobs[:kept], scored[:kept]) and not close(sample.logprobs[kept:], scored[kept:])


def test_a_named_sampler_keeps_its_weights_when_the_name_is_reused_at_once(new_run):
    reference, trainer, samplers = new_run(), new_run(), []
    with trainer._writer._lock:  # Holds the sender back, so that all calls leave in one bundle.
        for step in range(5):
            trainer.forward_backward(batch(step), "cross_entropy")
            trainer.optim_step(ADAM)
            samplers.append(trainer.save_weights_and_get_sampling_client("latest"))
    assert close([probe_sampler(sampler) for sampler in samplers], [probe(train(reference, [n])) for n in range(5)])


def test_a_sampler_outlives_the_replacement_and_deletion_of_its_checkpoint(client, new_run):
    trainer = train(new_run(), [0])
    path, old_weights = trainer.save_weights_for_sampler("latest").result().path, probe(trainer)
    old = client.create_sampling_client(path)
    train(trainer, [1]).save_weights_for_sampler("latest", overwrite=True).result()
    new = client.create_sampling_client(path)
    client.create_rest_client().delete_checkpoint_from_tinker_path(path).result()
    assert close(probe_sampler(old), old_weights)
    assert close(probe_sampler(new), probe(trainer))
    assert not close(old_weights, probe(trainer))
