"""Doctor checks for the device and the base models."""

import json
import shutil
from pathlib import Path

from .finding import Problem

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def device(name: str | None) -> str:
    import torch

    from ..engine.config import EngineConfig, total_memory
    from ..engine.kernels.cpu.library import compiler

    config = EngineConfig(device=name)
    try:
        chosen = config.pick_device()
        square = torch.ones(8, 8, device=chosen, dtype=config.pick_dtype())
        (square @ square).sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch asserts that it was built for the device.
        fix = "choose another --device, or install a build of torch and a driver that fit this one"
        raise Problem(f"torch {torch.__version__} cannot compute on {name or 'the GPU'}: {error}", fix) from None
    if name is None and chosen.type == "cpu" and shutil.which("nvidia-smi"):
        fix = "install a CUDA build of torch that fits the driver in nvidia-smi, or choose --device cpu"
        raise Problem(f"NVIDIA's driver is installed, but torch {torch.__version__} finds no GPU", fix)
    about = torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else f"{torch.get_num_threads()} threads"
    slower = "; with GCC installed it would be faster" if chosen.type == "cpu" and not shutil.which(compiler()) else ""
    return f"{chosen} ({about}, {total_memory(chosen) / 2**30:.0f} GiB), torch {torch.__version__}{slower}"


def model(name: str) -> str:
    """Check that a base model can be read. Only its config is downloaded."""
    from transformers.utils.hub import has_file

    from ..engine.errors import EngineError
    from ..engine.model.loading import outline_model

    local = Path(name).is_dir()
    if not local and name.startswith(("/", ".", "~")):
        raise Problem(f"there is no folder {name}", "correct --model")
    try:
        kind = outline_model(name).config.model_type
        has_weights = any(has_file(name, file) for file in _WEIGHTS)
    except Exception as error:  # The errors of transformers and of the hub client share no base class.
        if isinstance(error, EngineError) and error.__cause__ is None:  # It was found, and refused.
            raise Problem(f"{name}: {error}", "choose another --model") from None
        reach = "check the name and the way to the hub; a gated model needs its licence accepted and HF_TOKEN set"
        own = "give a folder written by save_pretrained, of a kind that transformers knows without remote code"
        raise Problem(f"{name}: {error}", own if local else reach) from None
    if not has_weights:
        raise Problem(f"{name} has no weights in safetensors", "load it with transformers and save_pretrained it")
    if local:
        _read_headers(Path(name))
    return f"{name} ({kind}) can be read from {'its folder' if local else 'the hub or its cache'}"


def _read_headers(folder: Path) -> None:
    from safetensors import SafetensorError, safe_open

    single, index = (folder / file for file in _WEIGHTS)
    file = single if single.exists() else index
    try:
        shards = {single.name} if file == single else set(json.loads(index.read_bytes())["weight_map"].values())
        for shard in sorted(shards):
            safe_open(file := folder / shard, "pt")
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Problem(f"cannot read {file}: {error}", "download it again; in a Git clone, run git lfs pull") from None
