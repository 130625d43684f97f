"""Adapters for checkpoints as they are published: inside a wrapper, with experts, and in other people's tools."""

import grpc
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from sqlalchemy import update

from tests.support.adapters import Converter, gap, load, save_peft_adapter, stock_logprobs, with_adapter
from tests.support.engines import random_run
from tests.support.families import FAMILIES
from tests.support.manual import samples
from tests.support.needs import lacking, slow
from tests.support.services import Service, probe, train
from tests.support.tinker_client import tinker_environment
from tinsmith.errors import BadRequestError
from tinsmith.v1.checkpoints_pb2 import ExportCheckpointRequest
from tinsmith_service.core.catalog.anatomy import Naming
from tinsmith_service.core.exchange.to_peft import NOT_FOR_PEFT, WEIGHTS
from tinsmith_store.tables import Model
from tinsmith_worker.engine import Adapter, LoraSpec, Run, TrainState
from tinsmith_worker.engine.lora.adapter import Layout


def saved_in_float32(name, folder):
    """The cookbook merges at the checkpoint's own precision."""
    FAMILIES[name].save(folder)
    file = folder / "model.safetensors"
    save_file({key: each.float() for key, each in load_file(file).items()}, file, {"format": "pt"})
    return str(folder)


def load_own(name, folder):
    return FAMILIES[name].stock.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.fixture
def cookbook():
    try:
        from tinker_cookbook import weights
    except ModuleNotFoundError:
        lacking("tinker-cookbook is not installed")
    return weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "mistral", "qwen3_5", "qwen3_5_moe", "qwen3_moe"])
def test_a_default_run_merges_rightly_in_peft_and_the_cookbook(name, cookbook, tmp_path, monkeypatch):
    base = saved_in_float32(name, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    with Service(base, tmp_path / "home") as service, service.client() as client:
        trainer = train(client.create_lora_training_client(base), [1])
        path, ours = trainer.save_state("s").result().path, probe(trainer)
        client.create_rest_client().export_checkpoint(path, "adapter").result()
        for variable, value in tinker_environment(service).items():
            monkeypatch.setenv(variable, value)
        # Without a URL, Tinker's SDK would keep its connection to an earlier test's service.
        tinker_path = path.replace("tinsmith://", "tinker://")
        cookbook.download(tinker_path=tinker_path, output_dir="download", base_url=service.http_url)
        imported = client.create_rest_client().import_adapter("download").result().path
        assert probe(client.create_training_client_from_state(imported)) == ours
        exec(samples("checkpoints.md", "python", service), manual := {})
    assert gap(stock_logprobs(load_own(name, base)), ours) > 0.1
    assert type(manual["base"]) is FAMILIES[name].stock
    assert gap(stock_logprobs(manual["model"]), ours) < 1e-4
    assert gap(stock_logprobs(manual["model"].merge_and_unload()), ours) < 1e-4
    cookbook.build_hf_model(base_model=base, adapter_path="download", output_path="built")
    assert gap(stock_logprobs(load_own(name, "built")), ours) < 1e-4
    if name in ("qwen3", "mistral", "qwen3_moe"):
        cookbook.build_lora_adapter(base_model=base, adapter_path="download", output_path="served")
        served = PeftModel.from_pretrained(load_own(name, base), "served")
        assert gap(stock_logprobs(served), ours) < 1e-4
    if name in ("qwen3", "mistral"):
        assert (tmp_path / "download" / WEIGHTS).read_bytes() == (tmp_path / "adapter" / WEIGHTS).read_bytes()


@pytest.mark.parametrize("name", ["gpt_oss", *slow("nemotron_h_moe", "deepseek_v3", "kimi_k2_5", "qwen3_vl_moe")])
def test_tinkers_layout_of_experts(name, cookbook, tmp_path):
    converter = Converter(saved_in_float32(name, tmp_path / "base"))
    lora_run = random_run(converter.engine, expert_rank=2)
    adapter = converter.export(lora_run, tmp_path / "adapter", tinker=True)
    cookbook.build_hf_model(
        base_model=str(converter.base), adapter_path=str(adapter), output_path=str(tmp_path / "built")
    )
    assert gap(stock_logprobs(load_own(name, tmp_path / "built")), converter.logprobs(lora_run)) < 1e-4
    assert torch.equal(converter.imported(adapter).state.adapter.flat, lora_run.state.adapter.flat)
    with pytest.raises(ValueError, match=NOT_FOR_PEFT):
        with_adapter(FAMILIES[name].model(), adapter)

    tensors = load_file(adapter / WEIGHTS)
    down = next(key for key in tensors if key.endswith("w2.lora_B.weight"))
    for changed, why in [(tensors[down][:1], "that all experts share"), (tensors[down] + 1, "past its rank of 2")]:
        save_file(tensors | {down: changed}, adapter / WEIGHTS)
        with pytest.raises(BadRequestError, match=why):
            converter.imported(adapter)
    if up := next((key for key in tensors if key.endswith("w3.lora_A.weight")), None):
        save_file(tensors | {up: tensors[up] + 1}, adapter / WEIGHTS)
        with pytest.raises(BadRequestError, match="must share one A"):
            converter.imported(adapter)
        save_file({key: each for key, each in tensors.items() if ".w3." not in key}, adapter / WEIGHTS)
        with pytest.raises(BadRequestError, match=r"its w3\.lora_A is missing"):
            converter.imported(adapter)


@pytest.mark.parametrize("name", slow("qwen3_5_moe", "nemotron_h_moe", "llama4"))
def test_experts_keep_their_own_rank(name, tmp_path):
    converter = Converter(FAMILIES[name].save(tmp_path / "base"))
    for expert_rank in (2, 0):
        lora_run = random_run(converter.engine, rank=6, alpha=10, expert_rank=expert_rank)
        adapted = with_adapter(FAMILIES[name].model(), converter.export(lora_run, tmp_path / f"ours-{expert_rank}"))
        assert gap(stock_logprobs(adapted), converter.logprobs(lora_run)) < 1e-4
        adapted.save_pretrained(folder := tmp_path / f"theirs-{expert_rank}")
        back = converter.imported(folder).state.adapter
        assert back.layout.spec == lora_run.state.adapter.layout.spec
        assert torch.equal(back.flat, lora_run.state.adapter.flat)


@pytest.mark.slow
def test_an_adapter_on_a_router_still_goes_out_and_in(tmp_path):
    converter = Converter(FAMILIES["gemma4_moe"].save(tmp_path / "base"))
    layout = Layout(LoraSpec.from_stored({"rank": 2, "train_unembed": False}), converter.engine.sites)
    assert any(site.part == "router" for site in layout.sites)
    flat = 0.03 * torch.randn(layout.size, generator=torch.Generator().manual_seed(0))
    ours = converter.logprobs(lora_run := Run(TrainState(Adapter(layout, flat)), ""))
    adapter = converter.export(lora_run, tmp_path / "adapter")
    assert gap(stock_logprobs(with_adapter(FAMILIES["gemma4_moe"].model(), adapter)), ours) < 1e-4
    assert gap(stock_logprobs(load(converter.merge(adapter, tmp_path / "merged"))), ours) < 1e-4
    assert gap(converter.logprobs(converter.imported(adapter)), ours) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", *slow("ministral3")])
def test_an_import_takes_the_names_of_the_wrapper_or_of_the_text_model(name, tmp_path):
    converter, folder = Converter(FAMILIES[name].save(tmp_path / "base")), tmp_path / "adapter"
    options = {"target_modules": r".*language_model.*\.(q|up)_proj|lm_head", "rank_pattern": {"up_proj": 2}}
    theirs = stock_logprobs(save_peft_adapter(FAMILIES[name].model(), folder, **options))
    tensors = load_file(folder / WEIGHTS)
    for decoder in ("model.language_model.", "model.", "language_model.model."):
        save_file({key.replace("model.language_model.", decoder): t for key, t in tensors.items()}, folder / WEIGHTS)
        assert gap(converter.logprobs(converter.imported(folder)), theirs) < 1e-4

    tower = "base_model.model.model.visual.blocks.0.attn.q_proj"
    tensors[f"{tower}.lora_A.weight"] = torch.ones(4, 16)
    save_file(tensors | {f"{tower}.lora_B.weight": torch.zeros(16, 4)}, folder / WEIGHTS)
    assert gap(converter.logprobs(converter.imported(folder)), theirs) < 1e-4
    save_file(tensors | {f"{tower}.lora_B.weight": torch.ones(16, 4)}, folder / WEIGHTS)
    with pytest.raises(BadRequestError, match=r"visual.*no layer of the text model"):
        converter.imported(folder)


@pytest.mark.parametrize(
    ("model_type", "known"),
    [("llama", True), ("gemma3", True), ("gemma3_text", True), ("qwen3_5_text", False), ("llama4_text", False)],
)
def test_the_first_anatomy_does_not_tell_of_a_wrapper(model_type, known):
    naming = Naming.of(Model(anatomy={"version": 1, "model_type": model_type, "conv1d": False}))
    assert (not naming.unknown) == known


@pytest.mark.slow
def test_a_wrappers_checkpoint_is_not_exported_until_a_worker_has_told_of_the_wrapper(model, tmp_path):
    base, home = FAMILIES["qwen3_5"].save(tmp_path / "base"), tmp_path / "home"
    with Service(base, home) as service, service.client() as client:
        trainer = train(client.create_lora_training_client(base, rank=2), [1])
        path, ours = trainer.save_state("s").result().path, probe(trainer)
        with service.store.db.write() as session:
            first = {"version": 1, "model_type": "qwen3_5_text", "conv1d": False}
            session.execute(update(Model).values(anatomy=first))
        with service.raw() as call, pytest.raises(grpc.RpcError, match="waiting for a worker of this release"):
            list(call("ExportCheckpoint", ExportCheckpointRequest(path=path)))
    with Service(model, home) as service, service.client() as client:
        refused = client.create_rest_client().export_checkpoint(path, tmp_path / "adapter")
        with pytest.raises(BadRequestError, match="serve it once"):
            refused.result()
    with Service(base, home) as service, service.client() as client:
        adapter = client.create_rest_client().export_checkpoint(path, tmp_path / "adapter").result()
    assert gap(stock_logprobs(with_adapter(FAMILIES["qwen3_5"].model(), adapter)), ours) < 1e-4
