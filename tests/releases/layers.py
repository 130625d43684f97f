"""Runs on models whose layers releases choose or size differently, with their states and what they computed."""

import io
import json
import tarfile
import zlib
from pathlib import Path

import torch
import transformers as hf

from tests.support import engines
from tests.support.models import COMMON, CONTEXT
from tinsmith_worker import engine as library

ADAM = library.AdamSettings(3e-3, eps=1e-5)
SEED = 7
SMALL = COMMON | {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
}
ONE_LAYER = SMALL | {"num_hidden_layers": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}


def _gemma4():
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    plain = {"layer_types": ["full_attention"], "global_head_dim": 8, "hidden_size_per_layer_input": 0}
    return hf.Gemma4ForCausalLM(hf.Gemma4TextConfig(**ONE_LAYER, **experts, **plain))


def _nemotron_h():
    mamba = {"mamba_num_heads": 2, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
    experts = EXPERTS | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 8}
    return hf.NemotronHForCausalLM(hf.NemotronHConfig(**SMALL, **mamba, **experts, hybrid_override_pattern="ME*-"))


def _qwen3_5():
    delta = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
    delta |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_hidden_layers": 2}
    text = SMALL | delta | {"layer_types": ["linear_attention", "full_attention"]}
    tower = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
    tower |= {"out_hidden_size": 16, "num_position_embeddings": 4}
    return hf.Qwen3_5ForConditionalGeneration(hf.Qwen3_5Config(text_config=text, vision_config=tower))


MODELS = {
    "gemma4": _gemma4,
    "nemotron_h": _nemotron_h,
    "qwen3_5": _qwen3_5,
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**ONE_LAYER, **EXPERTS, num_experts=4)),
    "llama4": lambda: hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(**ONE_LAYER, num_local_experts=4, intermediate_size_mlp=24)
    ),
    "falcon": lambda: hf.FalconForCausalLM(
        hf.FalconConfig(**COMMON, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    ),
}
"""Gemma 4 and Falcon tie their embeddings."""
RUNS = {name: (name, {}) for name in MODELS} | {"nemotron_h without MLPs": ("nemotron_h", {"train_mlp": False})}


def load(folder):
    return library.Engine.load(str(folder), library.EngineConfig(device="cpu", kv_cache_tokens=512))


def begin(engine, spec):
    """A journal from its first operation on: two steps and a batch. Returns the state and what was computed."""
    run = _holding(engine.new_state(spec, SEED))
    initial = run.state.adapter.layout.views(run.state.adapter.flat)
    checksums = [f"{name} {list(own.shape)} {zlib.crc32(own.numpy().tobytes())}" for name, own in initial.items()]
    steps = [_batch_and_step(engine, run, number) for number in range(2)]
    engines.run(engine, engines.sft_job(run, [engines.tokens(12, 2)]))
    return run.state, {"initial": checksums, "steps": steps}


def go_on(engine, state):
    run = _holding(state)
    return [_batch_and_step(engine, run, number) for number in (3, 4)]


def _holding(state):
    return (getattr(library, "Run", None) or library.Learner)(state)


def _batch_and_step(engine, run, number):
    result = engines.run(engine, engines.sft_job(run, [engines.tokens(12, number)]))
    run.state, norm = engine.optim_step(run.state, ADAM)
    return {"logprobs": result.logprobs[0].tolist(), "norm": norm}


def write(folder):
    """Stores the models and states in `folder`, and returns the record."""
    folder.mkdir()
    work, record = Path("layers"), {}
    for name, make in MODELS.items():
        torch.manual_seed(0)
        make().bfloat16().save_pretrained(work / name)
    for name, (model, settings) in RUNS.items():
        engine = load(work / model)
        state, begun = begin(engine, library.LoraSpec(2, 4, **settings))
        (work / f"{name}.state").write_bytes(stored := engines.encode_state(state, {}))
        lora = json.loads(header_of(stored)["__metadata__"]["tinsmith"])["lora"]
        record[name] = {"model": model, "lora": lora, "begun": begun, "went_on": go_on(engine, state)}
    with tarfile.open(folder / "files.tar.xz", "w:xz") as archive:
        for path in sorted(filter(Path.is_file, work.rglob("*"))):
            entry = tarfile.TarInfo(path.relative_to(work).as_posix())
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))
    return record


def header_of(state):
    return json.loads(state[8 : 8 + int.from_bytes(state[:8], "little")])
