"""The cases on which every kernel is compared with its reference implementation, here and in the tests."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import GptOssConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine.attention.hook import LayerRules
from tinsmith_worker.engine.kernels.cuda import parity
from tinsmith_worker.engine.kernels.cuda.adamw import fused_update
from tinsmith_worker.engine.kernels.cuda.experts import grouped_experts
from tinsmith_worker.engine.kernels.cuda.gate import fused_gate
from tinsmith_worker.engine.kernels.cuda.linear import JointLinear
from tinsmith_worker.engine.kernels.cuda.lora import FEW_ROWS, GroupedLora
from tinsmith_worker.engine.kernels.cuda.norms import fused_norm
from tinsmith_worker.engine.kernels.cuda.nucleus import fused_nucleus
from tinsmith_worker.engine.kernels.cuda.paged_attention import PagedAttention
from tinsmith_worker.engine.kernels.cuda.parity import AttentionShape, Inputs
from tinsmith_worker.engine.kernels.cuda.rotary import fused_rotation
from tinsmith_worker.engine.kernels.cuda.scan_parity import ScanShape, check_state_step
from tinsmith_worker.engine.kernels.cuda.scans import scan_one_token
from tinsmith_worker.engine.kernels.cuda.tree_attention import FusedTreeAttention
from tinsmith_worker.engine.layers.frozen import FrozenWeight
from tinsmith_worker.engine.lora.experts import LoraExperts
from tinsmith_worker.engine.lora.linear import LoraLinear
from tinsmith_worker.engine.lora.routes import Router
from tinsmith_worker.engine.recurrent.chunked import Scans

# No size is a multiple of a block, and the head comes after a site that some adapters lack.
SITES = [Site("attn", "attn", 40, 150), Site("mlp", "mlp", 270, 24), Site("head", "unembed", 24, 33)]


def plain_shape(make: Inputs) -> AttentionShape:
    return AttentionShape(2, 2, 16, 16, LayerRules(None, None, None, None))


def odd_shape(make: Inputs) -> AttentionShape:
    """Three heads to a group, odd and unequal head sizes, a window, a cap on scores and sinks."""
    return AttentionShape(3, 1, 24, 10, LayerRules(0.3, 19, 3.0, make.normal(3) + 2))


def tree(shape: Callable[[Inputs], AttentionShape], make: Inputs) -> float:
    return parity.check_tree_attention(FusedTreeAttention, shape(make), make)


def paged(shape: Callable[[Inputs], AttentionShape], make: Inputs) -> float:
    return parity.check_paged_attention(PagedAttention.of, shape(make), make)


def lora(rows: int, make: Inputs) -> float:
    return parity.check_lora(GroupedLora, SITES, make, rows)


def siblings(make: Inputs, inputs: int, *sizes: int) -> list[LoraLinear]:
    """Linear layers that share one input. The second has a bias."""
    router = Router()
    weights = [
        FrozenWeight(make.normal(n, inputs) / 16, make.normal(n) if i == 1 else None) for i, n in enumerate(sizes)
    ]
    return [LoraLinear(str(number), weight, router) for number, weight in enumerate(weights)]


def joint_linear(rows: int, sizes: tuple[int, ...], make: Inputs) -> float:
    return parity.check_joint_linear(JointLinear, GroupedLora, siblings(make, *sizes), make, rows)


def expert_layer(make: Inputs, hidden: int = 72, intermediate: int = 40) -> LoraExperts:
    """With biases, and weights that are stored transposed."""
    stock = GptOssExperts(GptOssConfig(hidden_size=hidden, intermediate_size=intermediate, num_local_experts=4))
    for parameter in stock.parameters():
        parameter.data = make.normal(*parameter.shape) / 8
    return LoraExperts("experts", stock, Router())


def experts(make: Inputs) -> float:
    return parity.check_experts(grouped_experts, GroupedLora, expert_layer(make), make)


def state_step(delta_rule: bool, make: Inputs) -> float:
    return check_state_step(Scans(decode=scan_one_token), ScanShape(4, 2, 200, 40, delta_rule), make)


def rms_norm(kind: Any, make: Inputs) -> float:
    stock = kind(40).requires_grad_(False)
    stock.weight.data = make.normal(40)
    fused = fused_norm(stock)
    assert fused is not None
    return parity.check_norm(fused, stock, make)


def rotary(make: Inputs) -> float:
    shape = odd_shape(make)
    fused = fused_rotation(apply_rotary_pos_emb, shape.k_size)
    assert fused is not None
    return parity.check_rotation(fused, apply_rotary_pos_emb, shape, make)


CASES: dict[str, Callable[[Inputs], float]] = {
    "rms_norm": partial(rms_norm, Qwen3RMSNorm),
    "rms_norm shifted": partial(rms_norm, Gemma3RMSNorm),
    "mlp_gate": partial(parity.check_gate, fused_gate),
    "rotary": rotary,
    "tree_attention plain": partial(tree, plain_shape),
    "tree_attention odd": partial(tree, odd_shape),
    "paged_attention plain": partial(paged, plain_shape),
    "paged_attention odd": partial(paged, odd_shape),
    "grouped_lora few rows": partial(lora, 40),
    "grouped_lora many rows": partial(lora, FEW_ROWS + 8),
    "joint_linear one": partial(joint_linear, 40, (40, 70)),
    "joint_linear three": partial(joint_linear, 23, (150, 70, 24, 33)),
    "grouped_experts": experts,
    "state_step delta rule": partial(state_step, True),
    "state_step Mamba-2": partial(state_step, False),
    "nucleus": partial(parity.check_nucleus, fused_nucleus, 5003),
    "adamw": partial(parity.check_adamw, fused_update),
}
"""Each returns its relative error, and raises if that is over the limit."""
