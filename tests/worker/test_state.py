"""A run's state on its way to host memory and to storage."""

import io
import tracemalloc
from unittest.mock import Mock

import pytest
import safetensors
import safetensors.torch
import torch

from tinsmith.protocol.adapter_files import Site
from tinsmith_store.blobs.folder import FolderBlobs
from tinsmith_worker.engine import Adapter, EngineError, LoraSpec, TrainState
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.state_format import read_state
from tinsmith_worker.runs.run_state import RunState

CPU = torch.device("cpu")
SITES = [Site("z", "attn", 3000, 5000), Site("a", "mlp", 2000, 1000, stack=(3,))]


def tensors(train):
    return [train.adapter.flat, train.gradient, train.exp_avg, train.exp_avg_sq]


@pytest.fixture
def state():
    layout = Layout(LoraSpec(64), SITES)
    weights, *others = (torch.randn(layout.size) for _ in range(4))
    return RunState(TrainState(Adapter(layout, weights), *others, step=7), "a failure")


def test_a_move_copies_every_tensor_exactly(state):
    moved = state.copy_to(CPU)
    assert (moved.failure, moved.train.step, moved.size_bytes) == ("a failure", 7, 16 * state.train.adapter.layout.size)
    for old, new in zip(tensors(state.train), tensors(moved.train), strict=True):
        assert torch.equal(old, new)
        assert old.data_ptr() != new.data_ptr()
    assert {tensor.device.type for tensor in tensors(state.copy_to(torch.device("meta")).train)} == {"meta"}


def test_storing_and_reading_make_no_copy_of_the_file(state, tmp_path):
    blobs = FolderBlobs(tmp_path)
    tracemalloc.start()  # It sees bytes and numpy arrays, and not the tensors themselves.
    try:
        with blobs.open(blobs.put("snapshot", state.stream())) as file:
            train, notes = read_state(file, SITES, CPU)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < state.size_bytes / 10
    assert all(map(torch.equal, tensors(train), tensors(state.train)))
    assert (train.step, notes) == (7, {"failure": "a failure"})


def test_the_safetensors_library_reads_our_files_and_we_read_its(state, tmp_path):
    path = tmp_path / FolderBlobs(tmp_path).put("snapshot", state.stream())
    with safetensors.safe_open(path, "pt") as file:
        metadata, stored = file.metadata(), safetensors.torch.load_file(path)
    assert torch.equal(stored["weights/a.lora_B"], state.train.adapter.matrices["a"][1])
    reordered = safetensors.torch.save(stored, metadata)
    assert all(map(torch.equal, tensors(read_state(io.BytesIO(reordered), SITES, CPU)[0]), tensors(state.train)))
    with pytest.raises(EngineError, match="does not hold"):
        read_state(io.BytesIO(reordered[:-4]), SITES, CPU)


def test_a_write_that_fails_leaves_no_file(tmp_path):
    def pieces():
        yield b"half"
        raise OSError

    blobs = FolderBlobs(tmp_path)
    with pytest.raises(OSError):
        blobs.put("snapshot", pieces())
    assert blobs.stored_keys() == set()


def test_the_engine_makes_room_for_a_state_that_is_elsewhere(state):
    engine = Mock(place=Mock(side_effect=lambda make, size_bytes: make()), spread=lambda train: train)
    engine.model.device = torch.device("meta")
    assert {tensor.device.type for tensor in tensors(state.placed(engine).train)} == {"meta"}
    assert engine.place.call_args.args[1] == state.size_bytes
