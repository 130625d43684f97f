"""The kernels for MLA's compressed cache."""

import pytest
import torch

from tests.worker.cuda.test_compile import CPU, SHARED_BYTES, compiled, launches, sample
from tests.worker.engine.test_latent import MODELS, assert_compressed, assert_samples_match
from tinsmith.protocol.adapter_files import Site
from tinsmith_worker.engine import Engine, EngineConfig, LoraSpec
from tinsmith_worker.engine.attention.hook import LayerRules
from tinsmith_worker.engine.attention.latent import Half
from tinsmith_worker.engine.kernels.cuda.latent import LatentInputs, add_grouped_adapters
from tinsmith_worker.engine.kernels.cuda.lora import GroupedLora
from tinsmith_worker.engine.kernels.cuda.paged_attention import PagedAttention
from tinsmith_worker.engine.kernels.cuda.parity import AttentionShape, check_paged_attention
from tinsmith_worker.engine.lora.routes import Route

pytestmark = [] if torch.cuda.is_available() else pytest.mark.slow


def test_it_compiles_for_an_h100_at_deepseek_v3s_sizes_and_fits_shared_memory():
    make, site = LatentInputs(CPU, torch.bfloat16), Site("kv_b_proj", "attn", 512, 128 * 256)
    updates = GroupedLora([site], CPU)([Route(0, 4, make.adapter(LoraSpec(32), [site], 1))])
    with launches() as found:
        for lengths in ([1], [1, 100]):
            sample(AttentionShape(128, 1, 576, 576, LayerRules(0.1, None, None, None)), make, *lengths)
        heads, latents = make.normal(4, 128, 128), make.normal(4, 128, 512)
        add_grouped_adapters(updates, Half(site.name, slice(0, 128), 256, True), heads, latents)
        add_grouped_adapters(updates, Half(site.name, slice(128, 256), 256, False), latents, heads)
    assert {name for name, _ in found} == {"write_cache", "read_latents", "join_parts", "adapt_heads"}
    for kernel in compiled(found):
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name


def test_groups_of_heads_with_a_window_and_sinks_agree_with_the_reference(device):
    make = LatentInputs(device, torch.float32)
    shape = AttentionShape(18, 1, 40, 40, LayerRules(0.3, 19, None, make.normal(18) + 2))
    assert check_paged_attention(PagedAttention.of, shape, make) < 1e-5


def test_samples_from_graphs_match(device):
    def model():
        return MODELS["deepseek_v2"].model(num_hidden_layers=1)  # The interpreter is slow.

    kernels = ("paged_attention", "grouped_lora", "decode_graphs")
    config = EngineConfig(device=str(device), dtype="float32", kv_cache_tokens=256)
    engine = Engine(model().to(device), None, config, kernels)
    assert_samples_match(engine, model)
    assert_compressed(engine)
    assert engine.kernels.active == kernels
    assert engine._sampler._backend.replay.replays
