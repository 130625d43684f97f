"""What each layer keeps while it samples, read from the shapes of a model without weights."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from tinsmith.protocol.adapter_files import Site

from ..engine.attention.latent import latent_width
from ..engine.config import CacheShape
from ..engine.layers.rebind import names_used

FLOAT32_BYTES = 4


def cache_shape(outline: Any, sites: Mapping[str, Site], item_bytes: int) -> CacheShape:
    """`sites` have the sizes that one rank sees. Latents and recurrent states are whole on every rank."""
    config, inside = outline.config.get_text_config(), set(outline.get_decoder().modules())
    window = getattr(config, "sliding_window", None) or 0
    window *= window < (getattr(config, "max_position_embeddings", None) or window + 1)
    kinds = getattr(config, "layer_types", None)
    full = sliding = state = 0
    for name, module in outline.named_modules():
        layer: Any = module
        if module not in inside:
            continue
        if _is_attention(module):
            width = latent_width(module) or _kv_width(name, module, sites, config)
            if window and (not kinds or kinds[layer.layer_idx] == "sliding_attention"):
                sliding += width
            else:
                full += width
        elif isinstance(module, nn.Conv1d):
            state += module.in_channels * (module.kernel_size[0] - 1) * item_bytes
        else:
            state += scan_state(module) * FLOAT32_BYTES
    if not (full or sliding or state):  # Older model code has attention of its own.
        full = config.num_hidden_layers * _stated_width(config)
    return CacheShape(full * item_bytes, window * bool(sliding), sliding * item_bytes, state)


def scan_state(layer: Any) -> int:
    """The values in one sequence's state of a Gated DeltaNet or a Mamba, and zero for any other module."""
    if hasattr(layer, "num_v_heads"):
        return int(layer.num_v_heads * layer.head_k_dim * layer.head_v_dim)
    return int(getattr(layer, "ssm_state_size", 0) * getattr(layer, "intermediate_size", 0))


def _is_attention(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_used(module)


def _kv_width(name: str, layer: Any, sites: Mapping[str, Site], config: Any) -> int:
    if keys := sites.get(f"{name}.k_proj"):
        return keys.outputs + sites.get(f"{name}.v_proj", keys).outputs
    # The projections are fused, or the layer reads another's keys and values, of which it caches its own copy.
    if (output := sites.get(f"{name}.o_proj")) and hasattr(layer, "num_key_value_groups"):
        return int(2 * max(output.inputs // layer.num_key_value_groups, getattr(layer, "head_dim", 0)))
    return _stated_width(config)


def _stated_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * (getattr(config, "num_key_value_heads", None) or heads) * size)
