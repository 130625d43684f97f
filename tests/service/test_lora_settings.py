"""What a new run trains by default, and which settings its model refuses."""

import pytest
import safetensors.numpy

from tests.support.families import FAMILIES
from tests.support.services import Service, close, probe, train
from tinsmith.errors import BadRequestError
from tinsmith.protocol.adapter_files import Site
from tinsmith.v1.runs_pb2 import LoraConfig
from tinsmith_service.core.catalog.anatomy import Anatomy, Naming
from tinsmith_service.core.training.lora import fit_lora
from tinsmith_store.tables import Run

MIXER, MLP, HEAD = Site("q", "attn", 4, 4), Site("up", "mlp", 4, 4), Site("head", "unembed", 4, 9)
EXPERTS, ROUTER = Site("experts", "mlp", 4, 4, (8,)), Site("router", "router", 4, 8, in_new_runs=False)
SITES = {
    "dense": [MIXER, MLP, HEAD],
    "tied": [MIXER, MLP, HEAD],
    "moe": [MIXER, EXPERTS, ROUTER, HEAD],
    "mamba": [MIXER, HEAD],
    "odd experts": [MIXER, ROUTER, HEAD],
    "odd head": [MIXER, MLP],
}


def fitted(kind, **given):
    sites = {site.name: site for site in SITES[kind]}
    return fit_lora(LoraConfig(**given), Anatomy("m", "type", sites, {}, kind == "tied", Naming()))


@pytest.mark.parametrize(
    ("kind", "given", "parts", "expert_rank"),
    [
        ("dense", {}, "attn mlp unembed", 0),
        ("tied", {}, "attn mlp", 0),
        ("tied", {"train_unembed": True}, "attn mlp unembed", 0),
        ("tied", {"train_attn": False, "train_mlp": False}, "unembed", 0),
        ("moe", {}, "attn mlp unembed", 4),
        ("moe", {"rank": 4}, "attn mlp unembed", 1),
        ("moe", {"expert_rank": 32}, "attn mlp unembed", 32),
        ("moe", {"train_mlp": False}, "attn unembed", 0),
        ("mamba", {}, "attn unembed", 0),
        ("odd head", {}, "attn mlp", 0),
    ],
)
def test_defaults_follow_the_model(kind, given, parts, expert_rank):
    lora = fitted(kind, **given)
    assert [part for part in ("attn", "mlp", "unembed") if lora[f"train_{part}"]] == parts.split()
    assert lora["expert_rank"] == expert_rank


@pytest.mark.parametrize(
    ("kind", "given", "words"),
    [
        ("mamba", {"train_mlp": True}, "no MLP layer .*; set train_mlp to false"),
        ("mamba", {"train_attn": False}, "no MLP layer"),
        ("odd experts", {}, "no MLP layer"),
        ("odd head", {"train_unembed": True}, "no unembedding layer"),
        ("moe", {"expert_rank": 0}, "no MLP layer .* expert_rank of 0"),
        ("moe", {"rank": 4, "expert_rank": 5}, "expert_rank is 5; .* at most 4"),
        ("moe", {"expert_rank": -1}, "expert_rank is -1"),
        ("moe", {"expert_rank": 2, "train_mlp": False}, "expert_rank is 2, but train_mlp is false"),
        ("dense", {"expert_rank": 2}, "expert_rank is 2, but m .* has no experts"),
    ],
)
def test_what_the_model_cannot_train_is_refused(kind, given, words):
    with pytest.raises(BadRequestError, match=words):
        fitted(kind, **given)


@pytest.mark.parametrize("asked", [None, True])
def test_a_tied_unembedding_is_trained_only_on_request(client, model, asked, tmp_path):
    rest, trainer = client.create_rest_client(), client.create_lora_training_client(model, 2, train_unembed=asked)
    path = trainer.save_state("new").result().path
    assert rest.get_weights_info_by_tinker_path(path).result().train_unembed == bool(asked)
    assert any("lm_head" in name for name in exported(rest, path, tmp_path / "adapter")) == bool(asked)


def exported(rest, path, folder):
    rest.export_checkpoint(path, folder).result()
    return safetensors.numpy.load_file(folder / "adapter_model.safetensors")


@pytest.mark.slow
def test_a_worker_gives_experts_the_rank_that_their_run_was_stored_with(tmp_path):
    model = FAMILIES["qwen3_moe"].save(tmp_path / "model")
    with Service(model, tmp_path / "home") as service, service.client() as client:
        rest = client.create_rest_client()

        def rank_of(trainer):
            path = trainer.save_state("state").result().path
            weights = exported(rest, path, tmp_path / trainer.model_id)
            [folded] = {len(matrix) for name, matrix in weights.items() if "experts" in name and "lora_A" in name}
            assert rest.get_weights_info_by_tinker_path(path).result().expert_rank == folded // 8
            return folded // 8

        with service.worker_frozen():
            default, full, earlier = (
                client.create_lora_training_client(model, 16, 0, expert_rank=r) for r in (None, 16, 1)
            )
            with service.store.db.write() as session:
                run = session.get(Run, earlier.model_id)
                run.lora = {name: value for name, value in run.lora.items() if name != "expert_rank"}
        assert [rank_of(train(trainer, [0])) for trainer in (default, full, earlier)] == [2, 16, 16]
        assert close(probe(earlier), probe(full)) and not close(probe(default), probe(full))
