"""Loading a state with its optimizer continues as if never stopped."""

import pytest

import tinsmith
from tests.support.services import ADAM, batch, close, probe, train
from tinsmith_store.tables import Checkpoint


def test_with_the_optimizer_it_is_bit_for_bit_and_without_it_is_not(client, new_run):
    original = train(new_run(rank=3, alpha=6, train_mlp=False), range(5))
    path, saved = original.save_state("five").result().path, probe(original)
    resumed = client.create_training_client_from_state_with_optimizer(path)
    fresh = client.create_training_client_from_state(path.replace("tinsmith://", "tinker://"))
    assert probe(resumed) == probe(fresh) == saved
    assert resumed.get_info().lora_rank == 3
    expected = probe(train(original, range(5, 10)))
    assert probe(train(resumed, range(5, 10))) == expected
    assert not close(probe(train(fresh, range(5, 10))), expected)


def test_a_pending_gradient_and_a_failure_mark_are_part_of_the_state(client, new_run):
    original = train(new_run(), [0])
    original.forward_backward(batch(1), "cross_entropy")
    pending = original.save_state("pending").result().path
    with pytest.raises(tinsmith.BadRequestError):
        original.forward_backward([], "cross_entropy").result()
    marked = original.save_state("marked").result().path

    resumed = client.create_training_client_from_state_with_optimizer(pending)
    resumed.optim_step(ADAM)
    assert probe(resumed) == probe(train(new_run(), [0, 1]))
    with pytest.raises(tinsmith.RequestFailedError, match="data is empty"):
        client.create_training_client_from_state_with_optimizer(marked).optim_step(ADAM).result()
    with pytest.raises(tinsmith.RequestFailedError, match="no forward_backward"):
        client.create_training_client_from_state(marked).optim_step(ADAM).result()


def test_a_run_does_not_need_its_checkpoint_to_stay(client, new_run):
    original = train(new_run(), [0])
    expected = probe(original)
    resumed = client.create_training_client_from_state(original.save_state("brief").result().path)
    client.create_rest_client().delete_training_run(original.model_id, delete_checkpoints=True).result()
    assert probe(resumed) == expected


def test_a_damaged_checkpoint_is_reported_and_never_loaded(service, client, new_run):
    original = train(new_run(), [0])
    path = original.save_state("rotten").result().path
    with service.store.db.read() as session:
        key = session.get(Checkpoint, (original.model_id, "weights", "rotten")).blob
    service.overwrite_blob(key, service.store.blobs.get(key)[:-4] + b"oops")
    with pytest.raises(tinsmith.InternalServerError, match="is damaged"):
        probe(client.create_training_client_from_state(path))
    with pytest.raises(tinsmith.InternalServerError, match="is damaged"):
        client.create_sampling_client(path).compute_logprobs([1, 2]).result()
