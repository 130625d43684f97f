"""Blocks of experts against transformers' own, with the adapters merged into their weights."""

import copy
import importlib
from dataclasses import dataclass

import pytest
import torch
import transformers as hf

from tests.support.oracle import relative_error
from tinsmith_worker.engine import Adapter, LoraSpec
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.experts import ExpertProducts, LoraExperts, route_sparsely
from tinsmith_worker.engine.lora.routes import Route, Router
from tinsmith_worker.engine.lora.stacks import expert_sites, is_expert_stack, stack_layout, stored_stack

HIDDEN, WIDTH, EXPERTS = 40, 22, 6
SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
BLOCKS = {
    "qwen3_moe": ("Qwen3MoeConfig", "Qwen3MoeSparseMoeBlock", "num_experts"),
    "gpt_oss": ("GptOssConfig", "GptOssMLP", "num_local_experts"),  # Transposed, interleaved and with biases.
    "nemotron_h": ("NemotronHConfig", "NemotronHMoE", "n_routed_experts"),  # No gate.
    "llama4": ("Llama4TextConfig", "Llama4TextMoe", "num_local_experts"),  # Weighs the inputs.
    "muse_spark": ("MuseSparkTextConfig", "MuseSparkExperts", "num_local_experts"),  # A norm after each expert.
}


class Routed(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts, self.router = experts, torch.nn.Linear(HIDDEN, EXPERTS)

    def forward(self, x):
        weights, chosen = self.router(x[0]).softmax(-1).topk(2)
        return self.experts(x[0], chosen, weights)


def stock_block(family, experts=EXPERTS):
    config_name, block_name, count_name = BLOCKS[family]
    if not hasattr(hf, config_name):
        pytest.skip(f"this transformers has no {family}")
    config = getattr(hf, config_name)()
    config.update(SIZES | {count_name: experts, "moe_hidden_size": HIDDEN, "moe_shared_expert_intermediate_size": 8})
    config._experts_implementation = "eager"
    block = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), block_name)(config)
    block = Routed(block) if is_expert_stack(block) else block
    torch.manual_seed(0)
    for parameter in block.parameters():
        parameter.data = torch.randn(parameter.shape) / 4
    return block.requires_grad_(False)


def adapt(stock, products):
    block = copy.deepcopy(stock)
    route_sparsely(block)
    block.experts = LoraExperts("experts", block.experts, Router(), products)
    return block


def output(result):
    return (result[0] if isinstance(result, tuple) else result).reshape(-1, HIDDEN)


def random_adapter(sites, rank):
    layout = Layout(LoraSpec(rank, rank), sites)
    return Adapter(layout, torch.randn(layout.size, generator=torch.Generator().manual_seed(rank)) / 8)


def merged(stock, adapter, x):
    """The stock block on `W + B A`. The adapters here have a scale of 1."""
    weights = {}
    for site, (a, b) in adapter.matrices.items() if adapter else ():
        delta = b @ a
        weights[site] = stock.get_parameter(site) + (delta.mT if stack_layout(stock.experts).transposed else delta)
    return output(torch.func.functional_call(stock, weights, x[None]))


def shared_pass(block, adapters, ends, x, dy):
    """The result, the input's gradient and each adapter's gradient."""
    spans = zip([0, *ends[:-1]], ends, adapters, strict=True)
    routes = [Route(start, end, own, own and own.zeros_like()) for start, end, own in spans]
    with block.experts.router.use(routes):
        y = output(block(x[None]))
    return [y, *torch.autograd.grad(y, x, dy), *(route.gradient.flat for route in routes if route.gradient)]


@pytest.fixture(params=["loop"])
def products(request):
    return ExpertProducts()


def assert_agrees(stock, block):
    sites, ends = expert_sites("experts", stock.experts), [3, 10, 310]
    adapters = [random_adapter(sites, 3), None, random_adapter(sites, 17)]
    x, dy = torch.randn(ends[-1], HIDDEN, requires_grad=True), torch.randn(ends[-1], HIDDEN)
    ours = shared_pass(block, adapters, ends, x, dy)

    leaves = [own and Adapter(own.layout, own.flat.clone().requires_grad_()) for own in adapters]
    y = torch.cat([merged(stock, own, rows) for own, rows in zip(leaves, x.tensor_split(ends[:-1]), strict=True)])
    theirs = [y, *torch.autograd.grad(y, [x, *(own.flat for own in leaves if own)], dy)]
    for own, expected in zip(ours, theirs, strict=True):
        assert relative_error(own, expected) < 1e-5
    assert all(map(torch.equal, ours, shared_pass(block, adapters, ends, x, dy)))


@pytest.mark.parametrize("family", BLOCKS)
def test_runs_that_share_a_pass_match_the_stock_block(family, products):
    stock = stock_block(family)
    assert_agrees(stock, adapt(stock, products))


@dataclass
class Halved:
    """Stands for a quantized stack."""

    packed: torch.Tensor

    @property
    def shape(self):
        return self.packed.shape

    def matrices(self, experts=None):
        return (self.packed if experts is None else self.packed[experts]) * 2


def test_a_loader_can_supply_a_packed_stack(products):
    stock, packed = stock_block("gpt_oss", experts=200), stock_block("gpt_oss", experts=200)
    for projection in stack_layout(packed.experts).projections:
        stack = Halved(stored_stack(packed.experts, projection) / 2)
        delattr(packed.experts, projection)
        setattr(packed.experts, projection, stack)
    assert_agrees(stock, adapt(packed, products))
