"""The choice between a kernel and torch's own operation."""

import pytest
import torch

from benchmarks.gpu.parity import expert_layer
from tests.support.models import tiny_model
from tinsmith_worker.engine import Engine, EngineConfig, EngineError
from tinsmith_worker.engine.attention.hook import LayerRules
from tinsmith_worker.engine.kernels.cuda import parity
from tinsmith_worker.engine.kernels.cuda.choice import Choices
from tinsmith_worker.engine.kernels.cuda.experts import LIBRARY_ROWS, library_experts
from tinsmith_worker.engine.kernels.cuda.flex_attention import FlexTreeAttention
from tinsmith_worker.engine.kernels.cuda.lora import GroupedLora

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has these kernels only for a GPU")


def choose(times, recorded=None, timed=True, broken=()):
    """The chosen name, and the names that were timed."""
    choices, asked = Choices({"kernel": recorded} if recorded else {}, timed), []

    def check(name):
        if name in broken:
            raise EngineError(f"{name} is broken")

    chosen = choices.choose("kernel", {name: name for name in times}, check, lambda n: asked.append(n) or times[n])
    assert choices.made == {"kernel": chosen}
    return chosen, asked


@pytest.mark.parametrize(("theirs", "chosen"), [(2.0, "ours"), (0.95, "ours"), (0.8, "theirs")])
def test_another_candidate_must_be_clearly_faster(theirs, chosen):
    assert choose({"ours": 1.0, "theirs": theirs}) == (chosen, ["ours", "theirs"])


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("recorded", ["ours", "theirs"])
def test_a_recorded_choice_is_repeated_without_a_timing(recorded, timed):
    assert choose({"ours": 1.0, "theirs": 1.0} | {recorded: 9.0}, recorded, timed) == (recorded, [])


def test_without_a_timing_or_a_rival_the_first_is_taken():
    assert choose({"ours": 1.0, "theirs": 0.1}, timed=False) == choose({"ours": 1.0}, "gone") == ("ours", [])


@pytest.mark.parametrize("recorded", [None, "theirs"])
def test_a_candidate_that_fails_its_check_is_never_chosen(recorded):
    assert choose({"ours": 1.0, "theirs": 0.1}, recorded, broken={"theirs"})[0] == "ours"
    with pytest.raises(EngineError, match="ours is broken"):
        choose({"ours": 1.0, "theirs": 0.1}, recorded, broken={"ours", "theirs"})


@pytest.mark.parametrize(("fitting", "chosen"), [({}, "ours"), ({"theirs": 9.0}, "theirs")])
def test_a_timing_that_runs_out_of_memory_leaves_the_kernel_on(fitting, chosen):
    def time(name):
        if name not in fitting:
            raise torch.OutOfMemoryError
        return fitting[name]

    assert Choices({}, True).choose("kernel", {"ours": "ours", "theirs": "theirs"}, lambda _: None, time) == chosen


@on_a_gpu
@pytest.mark.parametrize("window", [None, 200])
def test_flex_attention_agrees_with_the_reference(device, window):
    shape = parity.AttentionShape(4, 2, 64, 64, LayerRules(0.1, window, None, None))
    assert parity.check_tree_attention(FlexTreeAttention, shape, parity.Inputs(device, torch.bfloat16)) < 0.02


@on_a_gpu
def test_grouped_mm_agrees_with_the_reference(device):
    make = parity.Inputs(device, torch.bfloat16)
    assert parity.check_experts(library_experts, GroupedLora, expert_layer(make), make, LIBRARY_ROWS) < 0.02


@pytest.mark.parametrize("choice", ["triton", "cublas"])
@pytest.mark.slow
def test_an_engine_repeats_the_choices_of_its_kind_of_device(device, choice, monkeypatch):
    for check in ("lora", "joint_linear"):  # They are slow in the interpreter, and other tests run them.
        monkeypatch.setattr(parity, f"check_{check}", lambda *_: 0.0)
    model, name = tiny_model("qwen3", num_hidden_layers=1), EngineConfig(str(device)).device_name()
    recorded = {name: {"joint_linear": choice}, "another device": {"joint_linear": "cublas"}}
    config = EngineConfig(str(device), "float32", kv_cache_tokens=256, kernel_choices=recorded)
    kernels = Engine(model.to(device), None, config, ["grouped_lora", "joint_linear"]).kernels
    assert kernels.choices.made == {"joint_linear": choice}
    assert ("joint_linear" in kernels.active) == (choice == "triton")
