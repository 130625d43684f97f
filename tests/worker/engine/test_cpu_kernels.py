"""The compiled kernels against their reference implementations. The oracle tests run whole models through them."""

import ctypes
import dataclasses
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.engines import random_run, run, sample_job, sft_job, tiny_engine, tokens
from tests.support.models import tiny_model
from tests.support.oracle import relative_error
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import Adapter, Engine, EngineConfig, EngineError, LoraSpec
from tinsmith_worker.engine.kernels.cpu.activations import Activation, fuse_activations
from tinsmith_worker.engine.kernels.cpu.grouped import GroupedLora
from tinsmith_worker.engine.kernels.cpu.install import check
from tinsmith_worker.engine.kernels.cpu.library import ARGUMENT_COUNTS, build
from tinsmith_worker.engine.kernels.cpu.matmul import matmul
from tinsmith_worker.engine.kernels.cpu.panels import PanelWeight
from tinsmith_worker.engine.kernels.cpu.rows import rotate
from tinsmith_worker.engine.layers.frozen import FrozenEmbedding
from tinsmith_worker.engine.layers.rotation import rotation_by
from tinsmith_worker.engine.layers.softmaxes import Softmaxes
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.expert_products import ExpertProducts
from tinsmith_worker.engine.lora.linear import lora_linear
from tinsmith_worker.engine.lora.routes import LoopedUpdates, merge_routes
from tinsmith_worker.engine.model.operators import Operators
from tinsmith_worker.engine.recurrent.chunked import Scans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems may lack GCC")
LANES = [8, *(pytest.param(lanes, marks=pytest.mark.slow) for lanes in (4, 16))]
sizes = st.sampled_from([1, 3, 15, 16, 17, 32, 100, 255, 256, 257, 600])


@pytest.fixture(scope="module", params=LANES, ids="{} lanes".format)
def library(request):
    return build("gcc", request.param)


def test_the_kernels_pass_their_check(library):
    check(library)


@settings(max_examples=60)
@given(rows=sizes | st.just(0), inputs=sizes, outputs=sizes, narrow=st.booleans())
def test_products_and_lookups_equal_torchs(library, rows, inputs, outputs, narrow):
    torch.manual_seed(0)
    matrix, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    matrix = matrix.bfloat16().float() if narrow else matrix
    weight = PanelWeight(library, matrix, bias)
    x, dy = torch.randn(inputs, rows).T, torch.randn(rows, outputs)
    torch.testing.assert_close(weight.forward(x), x @ matrix.T + bias, atol=2e-4, rtol=0)
    torch.testing.assert_close(weight.backward(dy), dy @ matrix, atol=2e-4, rtol=0)
    assert torch.equal(weight.matrix, matrix)
    assert torch.equal(FrozenEmbedding(weight)(torch.tensor([[outputs - 1, 0]])), matrix[None, [-1, 0]])


@pytest.mark.slow
def test_products_prefetch_nothing_but_their_weight(tmp_path):
    """A stray prefetch changes no result, but on an unmapped page it makes a product over ten times slower."""
    (header := tmp_path / "watch.h").write_text(
        "__attribute__((weak)) struct { long start, end, inside, outside; } watched;\n"
        "#define INSIDE(at) (watched.start <= (long)(at) && (long)(at) < watched.end)\n"
        "#define __builtin_prefetch(at, ...) (*(INSIDE(at) ? &watched.inside : &watched.outside) = 1)\n"
    )
    library = build(f"gcc -include {header}", 8)
    watched = (ctypes.c_long * 4).in_dll(library.functions, "watched")
    for matrix in (torch.randn(300, 300), torch.ones(600, 100)):
        weight = PanelWeight(library, matrix, None)
        start = weight._panels.data_ptr()
        for product, width in [(weight.forward, weight.inputs), (weight.backward, weight.outputs)]:
            watched[:] = start, start + weight._panels.nbytes, 0, 0
            product(torch.randn(7, width))
            assert watched[2:] == [1, 0]


def test_a_rows_result_does_not_depend_on_its_batch(library):
    torch.manual_seed(0)
    weight, x = PanelWeight(library, torch.randn(300, 300), None), torch.randn(100, 300)
    for product in (weight.forward, weight.backward):
        assert all(torch.equal(product(x[-rows:]), product(x)[-rows:]) for rows in range(1, 9))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(1, 110), st.sampled_from([None, 1, 16, 17, 260]), st.booleans()), min_size=1, max_size=4
    )
)
def test_grouped_adapters_equal_the_loop(library, spans):
    torch.manual_seed(0)
    sites = [Site("attn", "attn", 20, 33), Site("mlp", "mlp", 259, 16)]
    layouts = [rank and Layout(LoraSpec(rank, train_attn=attn), sites) for _, rank, attn in spans]
    adapters = [layout and Adapter(layout, torch.randn(layout.size)) for layout in layouts]
    routes = merge_routes([(span[0], adapter) for span, adapter in zip(spans, adapters, strict=True)])
    for site in sites:
        x, dy = torch.randn(routes[-1].end, site.inputs), torch.randn(routes[-1].end, site.outputs)
        weight, results = PanelWeight(library, torch.randn(site.outputs, site.inputs), None), []
        x.requires_grad_()
        for prepare in (GroupedLora(library, sites), LoopedUpdates):
            own = [dataclasses.replace(r, gradient=r.adapter and r.adapter.zeros_like()) for r in routes]
            y = lora_linear(x, weight, prepare(own).at(site.name, len(x)))
            results.append([y, *torch.autograd.grad(y, x, dy), *(r.gradient.flat + 1 for r in own if r.gradient)])
        assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("name", ["silu", "gelu_pytorch_tanh", "gelu_new"])
def test_an_activation_equals_the_stock_one_wherever_an_element_lies(library, name):
    def results(function, x):
        y = function(x := x.clone().requires_grad_())
        return torch.stack([y.detach(), *torch.autograd.grad(y.sum(), x)])

    fuse_activations(library, fused := ACT2FN[name])
    x = torch.cat([torch.linspace(-9, 9, 95), torch.tensor([-1e9, -100, 100, 1e9])])
    assert isinstance(fused.forward, Activation) and fused(torch.tensor([torch.nan])).isnan()
    torch.testing.assert_close(results(fused, x), results(ACT2FN[name], x.double()).float(), rtol=3e-6, atol=2e-7)
    assert torch.equal(results(fused, x), results(fused, x[:, None])[..., 0])


@settings(max_examples=40)
@given(st.sampled_from([((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (3,))]), sizes, sizes, sizes, st.booleans())
def test_matmul_equals_torchs(library, batches, rows, depth, columns, turned):
    torch.manual_seed(0)
    left, right = torch.randn(*batches[0], depth, rows).mT, torch.randn(*batches[1], depth, 2 * columns)[..., ::2]
    sides = [(side.mT.contiguous().mT if turned else side).requires_grad_() for side in (left, right)]
    ours, expected = matmul(library, *sides), torch.matmul(*sides)
    dy = torch.randn_like(expected)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, sides, dy)] for y in (ours, expected)), atol=5e-4, rtol=0)


def test_unusual_calls_of_a_rotation_go_to_the_stock_function(library):
    def stock(q, k=None, cos=None, sin=None):
        return "alone" if k is None else apply_rotary_pos_emb(q, k, cos, sin)

    fused = rotation_by(partial(rotate, library), stock, 8)
    q, (cos, sin) = torch.randn(2, 3, 5, 8), torch.randn(2, 2, 5, 8)
    assert fused(q, cos=cos, sin=sin) == fused(q, None, cos, sin) == "alone"
    for batch in (1, 2):
        arguments = q[:batch], q[:batch, :1], cos[:batch], sin[:batch]
        torch.testing.assert_close(fused(*arguments), stock(*arguments))


def test_tensors_that_would_be_read_out_of_bounds_are_refused(library):
    weight = PanelWeight(library, torch.randn(20, 8), None)
    for x in (torch.ones(2, 7), torch.ones(2, 8).bfloat16(), torch.ones(8, 2)):
        with pytest.raises(ValueError, match="float32 rows of 8"):
            weight.forward(x)
    for index in (-1, 20):  # Row 20 is padding.
        with pytest.raises(IndexError):
            FrozenEmbedding(weight)(torch.tensor([index]))


def test_a_model_published_in_bfloat16_is_held_once_in_half_the_bytes():
    stock = tiny_model("llama").bfloat16().float()
    matrices = sum(p.nbytes for p in stock.parameters() if p.dim() == 2)
    engine = Engine(stock, None, EngineConfig(device="cpu"))
    run(engine, sft_job(random_run(engine), [tokens(9)]), sample_job(tokens(5)))
    weights = {value for m in stock.modules() for value in vars(m).values() if isinstance(value, PanelWeight)}
    held = sum(value.nbytes for weight in weights for value in vars(weight).values() if torch.is_tensor(value))
    assert matrices / 2 <= held < 0.65 * matrices  # Rows are padded to two vectors, which shows in so small a model.
    assert all(p.dim() == 1 for p in stock.parameters())


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_the_references_take_over(compiler, monkeypatch, caplog):
    def results():
        engine = tiny_engine()
        lora_run = random_run(engine)
        _, sampled = run(engine, sft_job(lora_run, [tokens(20)]), sample_job(tokens(5), 1, lora_run))
        return engine.model.operators, lora_run.state.gradient, sampled.completions[0].logprobs

    fast = results()
    monkeypatch.setenv("CC", compiler)
    plain = results()
    assert fast[0].why_plain is None
    assert (type(plain[0].experts), type(plain[0].recurrence)) == (ExpertProducts, Scans)
    assert plain[0] == Operators(experts=plain[0].experts, recurrence=plain[0].recurrence, softmaxes=ANY, why_plain=ANY)
    assert type(plain[0].softmaxes) is Softmaxes
    assert "the CPU kernels are off" in caplog.text
    assert compiler in caplog.text
    assert relative_error(fast[1], plain[1]) < 1e-5
    np.testing.assert_allclose(fast[2], plain[2], atol=1e-5)


FAULTS = {
    "products": {"backward": lambda *_: None},
    "adapters": {"forward": lambda *arguments: build("gcc", 8).functions.forward(*arguments[:5], 0, 0, 0, 0)},
    "trees": {"attend_backward": lambda _: None},
    "experts": {"grouped_outer": lambda *_: None},
    "recurrence": {"convolve_backward": lambda *_: None},
    "rows": {"rotate": lambda *_: None},
    "activations": {"activate": lambda *_: None},
    "matmul": {"batched_product": lambda *_: None},
    "softmax": {"to_probabilities": lambda *_: None},
    "nucleus": {"keep_nucleus": lambda *_: None},
}


@pytest.mark.parametrize("part", FAULTS)
def test_the_check_catches_a_kernel_that_skips_its_work(part):
    library = build("gcc", 8)
    functions = {name: getattr(library.functions, name) for name in ARGUMENT_COUNTS}
    with pytest.raises(EngineError, match=f"{part}: results differ"):
        check(dataclasses.replace(library, functions=SimpleNamespace(**functions | FAULTS[part])))
