"""A sampler keeps its weights whatever the run does next, and using it never changes the run."""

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
    assert len({sampler.weight_version for sampler in samplers}) == 3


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
