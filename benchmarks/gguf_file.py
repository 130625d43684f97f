"""Writes a base model in float32 for llama.cpp to time."""

from pathlib import Path

from safetensors.torch import save_file

from tinsmith._gguf import GgufExport
from tinsmith.v1.text_pb2 import ChatFormat

NO_LAYERS = {
    "task_type": "CAUSAL_LM",
    "r": 1,
    "lora_alpha": 1,
    "target_modules": [],
    "auto_mapping": {"base_model_class": "AutoModelForCausalLM"},
}


def write_gguf(name: str, path: Path) -> None:
    """The export of an adapter that changes nothing."""
    save_file({}, weights := path.with_suffix(".safetensors"))
    GgufExport(name, None, ChatFormat()).write(
        NO_LAYERS | {"base_model_name_or_path": name}, weights, path, "float32", {}
    )
