"""The check at load in bfloat16: it passes what is right whatever the seed, and catches what is wrong."""

import copy
import logging
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.families import FAMILIES
from tests.support.models import SMOL, VOCAB, byte_tokenizer, pieces_tokenizer, tiny_model
from tests.support.needs import slow
from tests.support.probes import FAULTS, checked_with_probe, deep_undamped_model, scores_are_scaled_by
from tests.support.ranks import gloo_ranks
from tinsmith_worker.engine import Engine, EngineConfig, EngineError, check
from tinsmith_worker.engine.model.backends import PackedBackend
from tinsmith_worker.engine.model.loading import load_model, load_tokenizer
from tinsmith_worker.engine.probe import widened as widening
from tinsmith_worker.engine.probe.passes import Probe
from tinsmith_worker.engine.probe.text import PROSE, passages
from tinsmith_worker.engine.probe.widened import widened

BFLOAT16 = EngineConfig(device="cpu", dtype="bfloat16", kv_cache_tokens=512)
FAST = [name for name, family in FAMILIES.items() if family.path == "fast" and family.available]
QUICK = ["llama3", "qwen3_next"]


def loaded(name, folder):
    name = SMOL if name == "smol" else FAMILIES[name].save(folder)
    return load_model(name, BFLOAT16), load_tokenizer(name)


def assert_fully_checked(reason, caplog):
    """A warning would say that a part of the check was left out."""
    assert reason is None
    assert not [each for each in caplog.records if each.name.startswith("tinsmith") and each.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", [*QUICK, *slow(*(name for name in FAST if name not in QUICK))])
def test_every_family_stays_on_the_fast_path(name, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(check, "Probe", partial(Probe, seed=FAST.index(name)))
    assert_fully_checked(Engine(*loaded(name, tmp_path), BFLOAT16).fallback_reason, caplog)


@pytest.mark.slow
def test_a_deep_model_with_undamped_weights_stays_on_the_fast_path(caplog):
    assert_fully_checked(Engine(deep_undamped_model(), None, BFLOAT16).fallback_reason, caplog)


@pytest.mark.parametrize("kind", ["int4", *slow("int8")])
def test_a_quantized_model_stays_on_the_fast_path(kind, tmp_path, caplog):
    pytest.importorskip("bitsandbytes")
    config = EngineConfig(device="cpu", dtype="bfloat16", kv_cache_tokens=512, quantize=kind)
    assert_fully_checked(Engine.load(FAMILIES["gpt_oss"].save(tmp_path), config).fallback_reason, caplog)


@pytest.mark.slow
def test_sharded_models_stay_on_the_fast_path(tmp_path, caplog):
    with gloo_ranks(2) as load:
        for name in ("llama3", "gpt_oss", "qwen3_next"):
            with load(FAMILIES[name].save(tmp_path / name), dtype="bfloat16") as engine:
                assert_fully_checked(engine.fallback_reason, caplog)


@pytest.mark.parametrize("name", ["qwen3_moe", *slow("smol", "gemma3", "deepseek_v3", "gpt_oss", "falcon_h1")])
def test_the_probe_of_a_kernel_catches_a_wrong_mask_position_or_scale(name, tmp_path, caplog):
    checked, probe = checked_with_probe(*loaded(name, tmp_path))
    assert_fully_checked(checked.fallback_reason, caplog)
    for fault, plant in FAULTS.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(EngineError, match="logits differ"):
            plant(checked.backend, patch)
            if fault.startswith("decode"):
                probe.check_decoding(checked.backend)
            else:
                probe.check_packing(checked.model, checked.backend)


def fallback_reason_with(plant, model, monkeypatch):
    def faulty(*arguments):
        plant(backend := PackedBackend(*arguments), monkeypatch)
        return backend

    monkeypatch.setattr(check, "PackedBackend", faulty)
    return Engine(*model, BFLOAT16).fallback_reason


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["llama3", *slow("qwen3_5_moe", "qwen3_next")])
def test_a_fault_sends_a_model_to_the_plain_path(name, fault, tmp_path, monkeypatch):
    """The two hybrids have so much noise that most faults show only in float32."""
    assert "logits differ" in fallback_reason_with(FAULTS[fault], loaded(name, tmp_path), monkeypatch)


def test_a_fault_that_is_within_the_noise_is_caught_in_float32(tmp_path, monkeypatch):
    checked, probe = checked_with_probe(*loaded("gemma3", tmp_path))
    (plant := scores_are_scaled_by(1.03))(checked.backend, monkeypatch)
    probe.check_packing(checked.model, checked.backend)
    assert "logits differ" in fallback_reason_with(plant, loaded("gemma3", tmp_path), monkeypatch)


def test_logits_that_are_not_finite_in_one_row_fail_a_model_with_experts(tmp_path, monkeypatch):
    checked, probe = checked_with_probe(*loaded("mixtral", tmp_path))
    logits = checked.backend.logits
    monkeypatch.setattr(checked.backend, "logits", lambda *own: logits(*own).index_fill(0, torch.tensor(3), torch.nan))
    with pytest.raises(EngineError, match="by nan"):
        probe.check_packing(checked.model, checked.backend)


def test_a_model_that_insists_on_bfloat16_is_checked_against_its_own_logits(monkeypatch, caplog):
    def insisting():
        def insist(_, inputs):
            assert inputs[0].dtype is torch.bfloat16

        model = tiny_model("llama").bfloat16()
        model.model.norm.register_forward_pre_hook(insist)
        return model, None

    assert Engine(*insisting(), BFLOAT16).fallback_reason is None
    assert "no float32 reference" in caplog.text
    assert "logits differ" in fallback_reason_with(FAULTS["mask"], insisting(), monkeypatch)


class LargestWidening(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.name().startswith(("aten::to.", "aten::_to_copy")) and args[0].dtype is torch.bfloat16:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("name", ["qwen2_5", "gpt_oss", "llama4", "granite4"])
def test_a_widened_model_gives_the_logits_of_a_float32_copy_without_making_one(name, monkeypatch):
    monkeypatch.setattr(widening, "PIECE", 1024)
    narrow, tokens = FAMILIES[name].model().bfloat16(), torch.tensor([[5, 7]])
    wide, largest = copy.deepcopy(narrow).float(), LargestWidening()
    with largest, widened():
        logits = narrow(input_ids=tokens, use_cache=False).logits
    torch.testing.assert_close(logits, wide(input_ids=tokens, use_cache=False).logits, rtol=0, atol=1e-5)
    assert 0 < largest.size <= widening.PIECE
    assert {weight.dtype for weight in narrow.parameters()} == {torch.bfloat16}


def test_passages_are_prose_and_begin_as_the_tokenizer_begins_a_text():
    chosen = [byte_tokenizer().decode(tokens) for tokens in passages(byte_tokenizer(), VOCAB, 7, 12, seed=0)]
    assert len(set(chosen)) == 7 and all(text in PROSE for text in chosen)
    pieces = pieces_tokenizer()
    assert set(passages(pieces, len(pieces), 7, 12, seed=0)[:, 0]) == {pieces.bos_token_id}


def test_a_tokenizer_that_does_not_fit_the_model_gives_way_to_random_tokens():
    np.testing.assert_array_equal(passages(byte_tokenizer(), 50, 7, 12, seed=0), passages(None, 50, 7, 12, seed=0))
