"""The memory that a pass works in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinsmith.protocol.adapter_files import Site

from ..lora.stacks import chosen_experts

WIDE_COPIES, HIDDEN_COPIES = 3, 6
"""A layer holds a gate, its other half and their product, beside the residual stream and attention's inputs."""
LOGIT_COPIES = 3
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class PassShape:
    """Estimates of what a pass needs beside the activations that it keeps for a backward pass."""

    layer_token_bytes: int
    """For each token, while the pass is in one layer."""
    input_token_bytes: int
    """For each token, the inputs of all layers, from which a backward pass can recompute the rest."""
    logit_row_bytes: int

    @classmethod
    def of(cls, sites: Sequence[Site], text_config: Any, vocabulary: int, item_bytes: int) -> "PassShape":
        hidden, chosen = text_config.hidden_size, chosen_experts(text_config)
        widths = (site.outputs * (chosen if site.stack else 1) for site in sites if site.part != "unembed")
        layer = WIDE_COPIES * max(widths, default=0) + HIDDEN_COPIES * hidden
        inputs = text_config.num_hidden_layers * hidden
        return cls(layer * item_bytes, inputs * item_bytes, LOGIT_COPIES * vocabulary * FLOAT32_BYTES)
