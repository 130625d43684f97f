"""The default number of tokens in a pass."""

from collections.abc import Sequence
from typing import Any

from tinsmith.protocol.adapter_files import Site

from ..config import default_rows
from ..lora.stacks import chosen_experts

EXPERT_ROWS = 256
"""With fewer rows, a CPU spends much of a product on reading the expert's weights."""
MOST_TOKENS = 4096


def default_pass_tokens(gpu: bool, sites: Sequence[Site], text_config: Any) -> int:
    """Each expert gets only its share of a pass, so a sparse model needs a larger one."""
    experts = max((site.experts for site in sites), default=0)
    return max(default_rows(gpu)[0], min(EXPERT_ROWS * experts // chosen_experts(text_config), MOST_TOKENS))
