import pytest

import tinsmith
from tests.support.services import Service, batch, probe, probe_sampler, train, wait_for
from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_store.settings import Retention
from tinsmith_store.tables import Sampler


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    with Service(model, tmp_path_factory.mktemp("tidy"), "--sampler-idle-seconds=3") as service:
        yield service


def test_only_idle_unnamed_samplers_expire(service, new_run):
    trainer = new_run()
    idle, used = (trainer.save_weights_and_get_sampling_client().result() for _ in range(2))
    named = trainer.save_weights_and_get_sampling_client("named").result()

    def idle_one_is_gone():
        probe_sampler(used)
        with service.store.db.read() as session:
            return session.get(Sampler, idle.weight_version) is None

    wait_for(idle_one_is_gone)
    with pytest.raises(tinsmith.NotFoundError, match=f"{idle.weight_version}.*3 idle seconds"):
        probe_sampler(idle)
    assert probe_sampler(used) == probe_sampler(named)


def test_blobs_go_when_nothing_has_needed_them_for_a_while(service, client, new_run):
    def sweep(**retention):
        Housekeeping(service.store, Retention(**retention)).sweep()
        return service.store.blobs.stored_keys()

    before = service.store.blobs.stored_keys()
    doomed = train(new_run(), [0])
    doomed.forward(batch(0, size=300, length=80), "cross_entropy").result()  # Too large for its row, both ways.
    expected, path = probe(doomed), doomed.save_state("pinned").result().path
    heir = client.create_training_client_from_state(path)
    doomed.save_state("unneeded").result()
    made = sweep(blob_grace_seconds=0) - before
    assert sorted(key.partition("-")[0] for key in made) == ["checkpoint", "checkpoint", "request", "result"]

    client.create_rest_client().delete_training_run(doomed.model_id, delete_checkpoints=True).result()
    assert sweep() >= made
    assert len(sweep(blob_grace_seconds=0) & made) == 1
    assert probe(heir) == expected

    sweep(result_seconds=0)
    with service.raw() as call:
        request = pb.WaitOperationsRequest(run_id=heir.model_id, operation_ids=[f"{heir.model_id}:1:1"])
        assert "no longer kept" in call("WaitOperations", request).statuses[0].error.message
