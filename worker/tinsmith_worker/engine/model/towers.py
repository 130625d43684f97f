"""Makes a multimodal model a text model, under the names that its own class gives to its modules."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def drop_towers(model: Any) -> None:
    """Set the towers and their projectors to None, so that their weights are never read."""
    if model.config.get_text_config() is model.config:
        return
    dropped = _unused(model, "", {model.get_decoder(), model.get_output_embeddings()})
    for name in dropped:
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, None)
    inside = tuple(f"{name}." for name in dropped)
    model.all_tied_weights_keys = {k: v for k, v in model.all_tied_weights_keys.items() if not k.startswith(inside)}
    # Otherwise the loader warns of each of their weights.
    unread = {rf"(^|\.){re.escape(name.rpartition('.')[2])}\." for name in dropped}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *unread}


def _unused(module: nn.Module, prefix: str, text: set[nn.Module]) -> list[str]:
    names = []
    for name, child in () if module in text else module.named_children():
        if text & {*child.modules()}:
            names += _unused(child, f"{prefix}{name}.", text)
        elif list(child.parameters()) and not _embeds_tokens(child):
            names.append(prefix + name)
    return names


def _embeds_tokens(module: nn.Module) -> bool:
    """Gemma 3n keeps the last tokens of its vocabulary in its projectors, and calls them for text too."""
    return not isinstance(module, PreTrainedModel) and any(isinstance(own, nn.Embedding) for own in module.children())
