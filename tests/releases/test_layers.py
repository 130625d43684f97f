"""A release's runs keep their layers and ranks, whichever a new run would get."""

import tarfile
from functools import cache

import pytest
import safetensors.torch
import torch

from tests.releases import layers
from tests.releases.history import HERE, RELEASES, recorded
from tests.releases.test_stored import assert_as_recorded
from tests.support.engines import decode_state, encode_state
from tinsmith_worker.engine import LoraSpec

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", layers.RUNS)]
load = cache(layers.load)


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    with tarfile.open(HERE / request.param / "layers/files.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("layers"), filter="data")
    yield folder, recorded(request.param, "layers")
    load.cache_clear()


def test_a_journal_without_a_snapshot_replays_to_the_same_results(stored, name):
    folder, record = stored[0], stored[1][name]
    _, begun = layers.begin(load(folder / record["model"]), LoraSpec.from_stored(record["lora"]))
    assert_as_recorded(begun, record["begun"])


def test_a_state_opens_whole_and_goes_on_as_it_did(stored, name):
    folder, record = stored[0], stored[1][name]
    engine, data = load(folder / record["model"]), (folder / f"{name}.state").read_bytes()
    state, _ = decode_state(data, engine.sites, engine.model.device)
    again = encode_state(state, {})
    torch.testing.assert_close(safetensors.torch.load(again), safetensors.torch.load(data), rtol=0, atol=0)
    state, _ = decode_state(again, engine.sites, engine.model.device)
    assert_as_recorded(layers.go_on(engine, state), record["went_on"])


def test_a_scalar_head_joins_a_state_without_changing_its_layers(stored, name):
    folder, record = stored[0], stored[1][name]
    engine = load(folder / record["model"])
    state, _ = decode_state((folder / f"{name}.state").read_bytes(), engine.sites, engine.model.device)
    headed = engine.conform(state, LoraSpec(2, 4, scalar_head=True)).adapter
    torch.testing.assert_close(headed.matrices, state.adapter.matrices, rtol=0, atol=0)
    assert headed.head.tolist() == [0] * 16
