"""Blocks of experts against transformers' own, with the adapters merged into their weights."""

import copy
import importlib
import re
from collections import Counter

import pytest
import torch
import transformers as hf
from torch.profiler import ProfilerActivity, profile

from tests.support.engines import random_run, run, sample_job, sft_job, tokens
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.oracle import relative_error
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import Adapter, Engine, EngineConfig, LoraSpec
from tinsmith_worker.engine.kernels.cpu.install import choose_operators
from tinsmith_worker.engine.lora import expert_products
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.expert_products import ExpertProducts
from tinsmith_worker.engine.lora.experts import LoraExperts, route_sparsely
from tinsmith_worker.engine.lora.routes import Route, Router
from tinsmith_worker.engine.lora.stacks import expert_sites, is_expert_stack, stack_layout
from tinsmith_worker.engine.training.pass_size import default_pass_tokens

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
    layout = Layout(LoraSpec(rank, rank, expert_rank=rank), sites)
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


@pytest.fixture(params=["loop", "kernels"])
def products(request):
    if request.param == "loop":
        return ExpertProducts()
    kernels = choose_operators(torch.device("cpu"), torch.float32).experts
    assert type(kernels) is not ExpertProducts
    return kernels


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


class Packed:
    """Stands for a quantized stack."""

    def __init__(self, whole):
        self.shape, self.halves, self.unpacked = whole.shape, whole / 2, []

    def __getitem__(self, experts):
        self.unpacked.append(len(experts))
        return self.halves[experts] * 2


@pytest.mark.parametrize("experts", [20, 700])  # Fewer and more than there are pairs.
def test_a_packed_stack_is_unpacked_in_bounded_pieces(experts, products, monkeypatch):
    monkeypatch.setattr(expert_products, "UNPACKED_VALUES", 16 * HIDDEN * WIDTH)
    monkeypatch.setattr(products, "freeze", Packed)
    stock = stock_block("gpt_oss", experts)
    assert_agrees(stock, block := adapt(stock, products))
    assert [max(stack.unpacked) for stack, _ in block.experts.stacks.values()] == [8, 16]


def operations(experts):
    """The profiler also sees the operations that torch runs inside another."""
    model = tiny_model("qwen3_moe", num_experts=experts, num_local_experts=experts)
    engine = Engine(model, byte_tokenizer(), EngineConfig("cpu", kv_cache_tokens=256))
    assert {site.experts for site in engine.sites} == {0, experts}
    runs = [random_run(engine, rank, rank) for rank in (4, 16)]
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        run(engine, *(sft_job(own, [tokens(60, seed)]) for seed, own in enumerate(runs)))
        run(engine, *(sample_job(tokens(9), 2, own, str(id(own)), max_tokens=2, seed=0) for own in runs))
    return Counter(event.name for event in profiled.events() if event.name.startswith("aten::"))


def test_the_operations_do_not_grow_with_the_experts():
    few, many = operations(4), operations(64)
    assert many.total() <= few.total() * 1.01


def test_no_row_is_added_by_a_scatter(products):
    """On a GPU those use atomics, whose order differs from one pass to the next."""
    block = adapt(stock_block("gpt_oss"), products).experts
    x, weights = torch.randn(9, HIDDEN, requires_grad=True), torch.rand(9, 2, requires_grad=True)
    adapter = random_adapter(block.sites, 2)
    with profile(activities=[ProfilerActivity.CPU]) as profiled, block.router.use([Route(0, 9, adapter)]):
        block(x, torch.randint(EXPERTS, (9, 2)), weights).sum().backward()
    names = {event.name for event in profiled.events()}
    assert "aten::index_select" in names
    assert not [name for name in names if re.search("index_add|scatter_add|index_put|scatter_reduce", name)]


@pytest.mark.parametrize(
    ("gpu", "stack", "expected"), [(False, (), 512), (False, (64,), 2048), (False, (512,), 4096), (True, (512,), 8192)]
)
def test_a_sparse_model_gets_a_larger_pass_on_a_cpu(gpu, stack, expected):
    sites = [Site("site", "mlp", HIDDEN, WIDTH, stack)]
    assert default_pass_tokens(gpu, sites, hf.Qwen3MoeConfig(num_experts_per_tok=8)) == expected
