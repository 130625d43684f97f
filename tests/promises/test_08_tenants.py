"""No tenant can read, name, slow without bound or corrupt another's work."""

import grpc
import pytest

import tinsmith
from tests.support.engines import tokens
from tests.support.services import ADAM, batch, probe, sft_datum, train, wait_for
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.tables import Run


@pytest.fixture
def tenants(service, request):
    with (
        service.tenant(f"a-{request.node.originalname}") as first,
        service.tenant(f"b-{request.node.originalname}") as second,
    ):
        yield first, second


def test_own_run_does_not_unlock_another_tenants_results(service, model, new_run, tenants):
    other = train(tenants[0].create_lora_training_client(model, rank=4), [0]).model_id
    with service.raw() as call, pytest.raises(grpc.RpcError, match="has no operation"):
        call("WaitOperations", pb.WaitOperationsRequest(run_id=new_run().model_id, operation_ids=[f"{other}:1:1"]))


def test_lists_show_one_tenant_and_members_cannot_make_keys(model, tenants):
    trainer = tenants[0].create_lora_training_client(model, rank=4)
    trainer.save_state("mine").result()
    mine, theirs = (tenant.create_rest_client() for tenant in tenants)
    assert [run.training_run_id for run in mine.list_training_runs().result().training_runs] == [trainer.model_id]
    assert len(mine.list_user_checkpoints().result().checkpoints) == 1
    assert theirs.list_training_runs().result().training_runs == []
    assert theirs.list_user_checkpoints().result().checkpoints == []
    with pytest.raises(tinsmith.PermissionDeniedError):
        theirs.create_api_key("admin").result()


def test_the_prefix_cache_tells_nothing_of_another_tenants_prompts(model, tenants):
    first, second = (tenant.create_sampling_client(base_model=model) for tenant in tenants)
    hits = [
        sampler.sample(tokens(30), 1, tinsmith.SamplingParams(max_tokens=1)).result().prompt_cache_hit_tokens
        for sampler in (first, first, second)
    ]
    assert hits == [0, 29, 0]


def test_one_tenants_nan_fails_that_tenant_alone(service, model, new_run, tenants):
    good, bad = (tenant.create_lora_training_client(model, rank=4, seed=0) for tenant in tenants)
    bad.forward_backward(batch(0), "cross_entropy")
    bad.optim_step(tinsmith.AdamParams(learning_rate=1e37)).result()  # Finite weights that give NaN logits.
    for step in range(5):
        with service.worker_frozen():  # So that both tenants' work is waiting when the worker looks.
            failing = [bad.forward_backward(batch(step), "cross_entropy")]
            fine = good.forward_backward(batch(step), "cross_entropy")
            wait_for(lambda futures=(*failing, fine): all("worker" in future.waiting_for for future in futures))
        failing.append(bad.save_weights_and_get_sampling_client().sample([1, 2], 2, tinsmith.SamplingParams()))
        good.optim_step(ADAM).result()
        for future in failing:
            with pytest.raises(tinsmith.RequestFailedError, match="not finite"):
                future.result()
    assert probe(good) == probe(train(new_run(), range(5)))


def test_one_tenants_nan_does_not_stay_in_the_cache_for_another(model, tenants):
    good = tenants[0].create_sampling_client(base_model=model)
    bad = tenants[1].create_lora_training_client(model, rank=4, seed=0)
    bad.forward_backward(batch(0), "cross_entropy")
    bad.optim_step(tinsmith.AdamParams(learning_rate=1e37))
    poisoned = bad.save_weights_and_get_sampling_client().result()
    params = tinsmith.SamplingParams(max_tokens=12, seed=0, stop=[])
    for seed in range(3):
        futures = [sampler.sample(tokens(20, seed), 4, params) for sampler in (poisoned, good, poisoned)]
        assert all("not finite" in str(future.future().exception()) for future in futures[::2])
        for sequence in futures[1].result().sequences:
            expected = good.compute_logprobs([*tokens(20, seed), *sequence.tokens]).result()[20:]
            assert sequence.logprobs == expected


def test_a_flood_does_not_hold_up_another_tenant(model, tenants):
    flooder, small = (tenant.create_lora_training_client(model, rank=4) for tenant in tenants)
    data = [sft_datum(tokens(250, seed)) for seed in range(500)]
    flood = [flooder.save_weights_and_get_sampling_client().sample([1], 3000, tinsmith.SamplingParams(stop=[]))]
    flood += [flooder.forward_backward(data, "cross_entropy") for _ in range(8)]
    wait_for(lambda: "comes before" in flood[-1].waiting_for)
    sampler = train(small, range(3)).save_weights_and_get_sampling_client()
    assert len(sampler.sample([1], 4, tinsmith.SamplingParams(max_tokens=8)).result().sequences) == 4
    assert not flood[0].done()
    assert not flood[-1].done()

    tenants[0].create_rest_client().delete_training_run(flooder.model_id).result()
    with pytest.raises(tinsmith.NotFoundError, match="was deleted"):
        flood[-1].result()
    tenants[0].close()
    with pytest.raises(tinsmith.APIConnectionError, match="closed"):
        flood[0].result()


@pytest.mark.parametrize("suspect", [0, 1], ids=["the one that waits", "its neighbour"])
def test_a_run_that_waits_for_storage_holds_up_no_other_even_under_suspicion(service, model, tenants, suspect):
    runs = [train(tenant.create_lora_training_client(model, rank=4), [0]) for tenant in tenants]
    with service.store.db.write() as session:
        run = session.get(Run, runs[suspect].model_id)
        run.deaths, run.fence = 1, run.fence + 1
    with service.fault("full-disk"):
        save = runs[0].save_state("patient")
        wait_for(lambda: "No space left" in save.waiting_for)
        sampler = train(runs[1], [1]).save_weights_and_get_sampling_client()
        assert sampler.compute_logprobs([1, 2]).result()
        assert not save.done()
    save.result()
