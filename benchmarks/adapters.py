"""The adapter that Tinsmith gives a benchmark's run, so that PEFT can be given the same one."""

from tinsmith_worker.engine import LoraSpec
from tinsmith_worker.engine.lora.adapter import Layout
from tinsmith_worker.engine.lora.sites import find_sites
from tinsmith_worker.engine.model.loading import outline_model

from .work import ALPHA, RANK, Lora


def lora_of(model: str) -> Lora:
    layout = Layout(LoraSpec(RANK, ALPHA, train_unembed=False), find_sites(outline_model(model)))
    # TRL loads a multimodal checkpoint without its wrapper, so names start at the decoder's layers.
    ranks = {site.name[site.name.index("layers.") :]: layout.shapes[f"{site.name}.lora_A"][-2] for site in layout.sites}
    return Lora(ranks, layout.size)
