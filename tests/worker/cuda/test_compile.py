"""The kernels compile for an H100, with the arguments that their callers really pass. This needs no GPU.

`python -m tests.worker.cuda.test_compile` compiles a wider set, and shows each kernel's shared memory, registers and
spills.
"""

import math
import re
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.gpu.parity import CASES, expert_layer, siblings
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import EngineError, LoraSpec
from tinsmith_worker.engine.attention.cached_attention import KvCache, Span
from tinsmith_worker.engine.attention.hook import LayerRules
from tinsmith_worker.engine.attention.tree import pack
from tinsmith_worker.engine.kernels.cuda import experts, tiles
from tinsmith_worker.engine.kernels.cuda.adamw import fused_update
from tinsmith_worker.engine.kernels.cuda.experts import grouped_experts
from tinsmith_worker.engine.kernels.cuda.gate import fused_gate
from tinsmith_worker.engine.kernels.cuda.linear import JointLinear
from tinsmith_worker.engine.kernels.cuda.lora import GroupedLora
from tinsmith_worker.engine.kernels.cuda.norms import FusedNorm
from tinsmith_worker.engine.kernels.cuda.nucleus import fused_nucleus
from tinsmith_worker.engine.kernels.cuda.paged_attention import PagedAttention
from tinsmith_worker.engine.kernels.cuda.parity import AttentionShape, Inputs
from tinsmith_worker.engine.kernels.cuda.rotary import fused_rotation
from tinsmith_worker.engine.kernels.cuda.tree_attention import FusedTreeAttention
from tinsmith_worker.engine.lora.optimizer import Factors
from tinsmith_worker.engine.lora.routes import Route

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET replaces the compiler")

H100 = GPUTarget("cuda", 90, 32)
SHARED_BYTES, HOPPER_SHARED_BYTES = 99 * 1024, 227 * 1024
"""What a block may use on the smallest GPUs with bfloat16, and on an H100."""
CPU = torch.device("cpu")
QWEN3_8B = AttentionShape(32, 8, 128, 128, LayerRules(None, None, None, None))


@contextmanager
def launches(grids=None):
    """Collects, in place of running them, the distinct kernels that Triton would compile."""
    backend, found, grids = make_backend(H100), {}, [] if grids is None else grids

    def collect(kernel, *args, grid, warmup, **kwargs):
        assert all(type(size) is int and size > 0 for size in grid)
        bound, specialised, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **kwargs
        )
        options, *described = kernel._pack_args(backend, kwargs, bound, specialised, rest)
        found[kernel.__name__, str(specialised)] = ASTSource(kernel, *described), vars(options)
        grids.append((kernel.__name__, grid))

    with patch.object(JITFunction, "run", collect):
        yield found


def compiled(found):
    return (triton.compile(source, H100, options) for source, options in found.values())


def train(shape, make, length=100):
    q, k, v = (x.requires_grad_() for x in make.qkv(length, shape))
    out = FusedTreeAttention(pack([[np.arange(length)]]), CPU)(None, q, k, v, shape.rules)
    out.backward(out)


def sample(shape, make, *lengths):
    spans = [Span(np.arange(length), 0, 1, None, np.arange(length)) for length in lengths]
    PagedAttention.of(KvCache(128), spans, CPU)(None, *make.qkv(sum(lengths), shape), shape.rules)


def adapt(make, rows, inputs=4096, outputs=12288, rank=16):
    sites = [Site("site", "mlp", inputs, outputs)]
    adapter = make.adapter(LoraSpec(rank), sites, 1)
    update = GroupedLora(sites, CPU)([Route(0, rows, adapter, adapter.zeros_like())]).at("site", rows)
    x, y = (torch.empty(rows, size, dtype=make.dtype) for size in (inputs, outputs))
    saved = update.forward(x, y)
    update.backward(x, saved, y, x)


@torch.no_grad()
def project(make, rows, inputs=4096, sizes=(4096, 1024, 1024), rank=16):
    layers = siblings(make, inputs, *sizes)
    sites = [Site(layer.site, "attn", inputs, size) for layer, size in zip(layers, sizes, strict=True)]
    lora = GroupedLora(sites, CPU)
    with layers[0].router.use(lora([Route(0, rows, make.adapter(LoraSpec(rank), sites, 1))])):
        JointLinear(layers, lora).forward(0, make.normal(rows, inputs))


def normalize_and_gate(make, rows, size=4096):
    x = FusedNorm(make.normal(size), 1e-6, 0.0)(make.normal(rows, size).requires_grad_())
    fused_gate(x, x).backward(x)


def rotate(shape, make, length=100):
    q, k, _ = (x[None].transpose(1, 2).requires_grad_() for x in make.qkv(length, shape))
    return fused_rotation(apply_rotary_pos_emb, shape.k_size)(q, k, *make.normal(2, 1, length, shape.k_size))


def mix(make, rows, hidden=2048, intermediate=768, rank=2):
    layer = expert_layer(make, hidden, intermediate)
    adapter, chosen = (
        make.adapter(LoraSpec(rank, expert_rank=rank), layer.sites, 1),
        torch.zeros(rows, 2, dtype=torch.int64),
    )
    with layer.router.use(GroupedLora(layer.sites, CPU)([Route(0, rows, adapter, adapter.zeros_like())])):
        for trains in (False, True):
            with torch.set_grad_enabled(trains):
                y = grouped_experts(layer, make.normal(rows, hidden).requires_grad_(), chosen, make.normal(rows, 2))
    y.backward(y)


def optimize(make):
    fused_update(*make.float32(4, 4096), Factors(*[0.5] * 8))


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100_and_fits_shared_memory():
    make = Inputs(CPU, torch.bfloat16)
    with launches() as found:
        train(QWEN3_8B, make)
        sample(QWEN3_8B, make, 1)
        adapt(make, 300, outputs=1024)
        rotate(QWEN3_8B, make)
        optimize(make)
        fused_nucleus(make.float32(2, 151936), 0.9)
        project(make, 32)
        normalize_and_gate(make, 100)
        mix(make, 4, 256, 128)
    one_each = {name: entry for (name, _), entry in found.items()}
    assert len(one_each) == 21
    for kernel in compiled(one_each):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name


@pytest.mark.slow
def test_the_experts_kernels_fit_shared_memory_at_a_high_rank():
    with launches() as found:
        mix(Inputs(CPU, torch.bfloat16), 300, 256, 256, rank=128)
    assert max(kernel.metadata.shared for kernel in compiled(found)) <= SHARED_BYTES


@pytest.fixture
def hopper(monkeypatch):
    for module in (tiles, experts):
        monkeypatch.setattr(module, "is_hopper", lambda device: True)


@pytest.mark.slow
@pytest.mark.parametrize("size", tiles.HOPPER)
def test_attention_uses_wgmma_on_an_h100(hopper, size):
    shape, make = AttentionShape(16, 4, size, size, LayerRules(None, 1024, None, None)), Inputs(CPU, torch.bfloat16)
    with launches() as found:
        train(shape, make)
        sample(shape, make, 100)
    kernels = list(compiled(found))
    assert max(kernel.metadata.shared for kernel in kernels) <= HOPPER_SHARED_BYTES
    without = {kernel.name for kernel in kernels if "wgmma" not in kernel.asm["ptx"]}
    assert without == {"write_cache"} | ({"tree_backward_keys"} if size == 512 else set())


@pytest.mark.slow
def test_the_large_tiles_of_experts_fit_an_h100(hopper):
    with launches() as found:
        mix(Inputs(CPU, torch.bfloat16), 300, 256, 256)
    assert SHARED_BYTES < max(kernel.metadata.shared for kernel in compiled(found)) <= HOPPER_SHARED_BYTES


@pytest.mark.slow
def test_the_unembeddings_adapter_fills_an_h100_and_is_read_16_bytes_at_a_time():
    with launches(grids := []) as found:
        adapt(Inputs(CPU, torch.bfloat16), 1024, outputs=151936)
    assert math.prod([grid for name, grid in grids if name == "shrink"][-1]) >= 128
    for kernel in compiled({key: entry for key, entry in found.items() if key[0] != "add_gradient"}):
        # Adapters are the only float32 tensors that are fetched ahead, and 4 of their values make 16 bytes.
        assert re.search(r"async_copy_global_to_local.*contiguity = 4 .*!tt.ptr<f32>", kernel.asm["ttgir"]), kernel.name


def test_a_new_batch_size_compiles_nothing():
    make = Inputs(CPU, torch.bfloat16)

    def work(extra):
        train(QWEN3_8B, make, 1 + extra)
        rotate(QWEN3_8B, make, 1 + extra)
        normalize_and_gate(make, 1 + extra)
        for rows in (1 + extra % 32, 33 + extra % 32):
            project(make, rows, 256, (256, 64), rank=1 + extra)
        for lengths in ([1], [1] * (9 + extra), [1, 2 + extra]):
            sample(QWEN3_8B, make, *lengths)
        for rows in (1 + extra, 257 + extra):
            adapt(make, rows, 256, 256, rank=1 + extra % 16)

    with launches() as found:
        work(0)
        known = set(found)
        for extra in (1, 15, 32):
            work(extra)
    assert set(found) == known


def report(title, found):
    print(title)
    for kernel in compiled(found):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        print(f"  {kernel.name:22} shared {kernel.metadata.shared:6}  registers {registers:>3}  spilled {spilled:>4}")
        assert kernel.metadata.shared <= SHARED_BYTES


if __name__ == "__main__":
    for dtype in (torch.bfloat16, torch.float32):
        make = Inputs(CPU, dtype)
        with launches() as found:
            for case in CASES.values():
                with suppress(EngineError):  # No kernel ran, so nothing agrees.
                    case(make)
        report(f"{dtype}, the parity cases", found)
        with launches() as found:
            mix(make, 4)
            mix(make, 300)
            mix(make, 300, rank=128)
        report(f"{dtype}, experts", found)
        with launches() as found:
            for rows in (32, 64):
                project(make, rows)
                project(make, rows, 12288, (4096,))
            for size in (128, 4096):
                normalize_and_gate(make, 100, size)
        report(f"{dtype}, joint layers, norms and the gate", found)
        shapes = {
            "Qwen3-8B": QWEN3_8B,
            "size 256, window, cap": AttentionShape(16, 8, 256, 256, LayerRules(None, 4096, 50.0, None)),
            "size 64, window, sinks": AttentionShape(64, 8, 64, 64, LayerRules(None, 128, None, make.normal(64))),
        }
        for name, shape in shapes.items():
            with launches() as found:
                train(shape, make)
                sample(shape, make, 1)
                sample(shape, make, 1, 100)
                sum(x.sum() for x in rotate(shape, make)).backward()
            report(f"{dtype}, attention, {name}", found)
        for rows, rank in [(32, 16), (300, 16), (300, 128)]:
            with launches() as found:
                for sizes in [(4096, 1024), (4096, 4096), (4096, 12288), (12288, 4096), (4096, 151936)]:
                    adapt(make, rows, *sizes, rank)
            report(f"{dtype}, LoRA at Qwen3-8B's sites, {rows} rows, rank {rank}", found)
