"""Whether a server has the worker's model, and computes it and its adapters as the engine does.

vLLM skips the layers of an adapter that it does not know, without an error. So each kind of layer is tried alone.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tinsmith.protocol.adapter_files import Site

from ...engine import Adapter, EngineError, SamplingOptions
from ...identity.parts import Files, differing_settings
from .adapters import Adapters
from .base import Base
from .client import Card, UnservedError
from .completions import Completions
from .probes import Probe, Probes

DRAWN_TOKENS = 12


class Verdict(NamedTuple):
    unserved_sites: dict[str, str]
    scores_prompts: bool
    gap: float
    """With an adapter on all sites that are served."""


async def find_base(cards: Sequence[Card], base: Base) -> Card:
    """If the worker can read the server's files, they must have the identity. Otherwise the name must agree."""
    offered = [card for card in cards if card.context_length]
    if not offered:
        raise UnservedError("it lists no base model")
    if Path(root := offered[0].root).is_absolute() and Path(root, "config.json").exists():
        if differing := await asyncio.to_thread(_differences, root, base):
            raise UnservedError(f"its model in {root} is not {base.name} as the service knows it: {differing}")
    elif base.name not in (root, *(card.name for card in offered)):
        raise UnservedError(f"it serves {offered[0].name}, and the worker {base.name}")
    return offered[0]


def _differences(folder: str, base: Base) -> str:
    # A hub model's folder is named after its commit.
    commit = name if (name := Path(folder).name) in base.identity["revisions"] else None
    try:
        files = Files.read(folder, commit)
        if files.digest(base.identity) != base.identity["weights"]:
            return "its weights differ"
    except (OSError, EngineError) as error:
        return str(error)
    return differing_settings(base.identity["config"], files.config)


class Check:
    def __init__(self, probes: Probes, completions: Completions, adapters: Adapters) -> None:
        self._probes, self._completions, self._adapters = probes, completions, adapters

    async def run(self, all_sites: Sequence[Site]) -> Verdict:
        """Raises `UnservedError` if the server is of no use."""
        await self._require_processed()
        await self._compare(self._probes.blank, "the base model")
        unserved = {site.name: f"an adapter on {_kind(site)} has not been checked" for site in all_sites}
        kinds: dict[str, list[Site]] = defaultdict(list)
        for site in self._probes.sites:
            kinds[_kind(site)].append(site)
            del unserved[site.name]
        for kind, own in kinds.items():
            try:
                await self._compare(await self._probes.on(own), "such an adapter")
            except UnservedError as error:
                advice = "; create the run with train_unembed=False" if own[0].part == "unembed" else f": {error}"
                unserved |= {site.name: f"it does not apply an adapter on {kind}{advice}" for site in own}
        if not (served := [site for site in all_sites if site.name not in unserved]):
            raise UnservedError(unserved[self._probes.sites[0].name])

        probe = await self._probes.on(served)
        gap = await self._compare(probe, "an adapter on all layers")
        # To a prompt's rows it applies the unembeddings' adapters of other requests, or none, or it dies.
        scores_prompts = not any(site.part == "unembed" for site in served)
        await self._compare_drawing(probe.adapter, scores_prompts)
        return Verdict(unserved, scores_prompts, gap)

    async def _require_processed(self) -> None:
        options = SamplingOptions(1, top_k=1, processed_logprobs=True, top_sample_logprobs=8)
        async with self._adapters.named(None) as name:
            [row] = await self._completions.draw(name, self._probes.tokens, options)
        if min(row.top.values()) > -np.inf or not np.isclose(np.exp(list(row.top.values())).sum(), 1, atol=1e-3):
            raise UnservedError("it must be started with --logprobs-mode processed_logprobs")

    async def _compare(self, probe: Probe, what: str) -> float:
        probes, theirs_PK = self._probes, []
        async with self._adapters.named(probe.adapter) as name:
            for row, candidates_K in zip(probes.rows_P, probes.candidates_PK, strict=True):
                theirs_PK.append(await self._completions.weigh(name, probes.tokens[: row + 1], candidates_K.tolist()))
        return self._require_close(what, theirs_PK, probe.logprobs_PK)

    async def _compare_drawing(self, adapter: Adapter, scores_prompts: bool) -> None:
        """Decoding, drawing at random and scoring a prompt each take other code than a first greedy token does."""
        prompt = self._probes.tokens
        async with self._adapters.named(adapter) as name:
            drawn = await self._completions.draw(name, prompt, SamplingOptions(DRAWN_TOKENS, stop_at_eos=False))
            tokens = np.r_[prompt, [row.token for row in drawn]]
            ours = (await self._probes.score(adapter, tokens)).prompt_logprobs
            self._require_close("the tokens that it draws", [row.logprob for row in drawn], ours[-len(drawn) :])
            if scores_prompts:
                scored = await self._completions.score(name, tokens, 0)
                self._require_close("a prompt", [row.logprob for row in scored], ours)

    def _require_close(self, what: str, theirs: ArrayLike, ours: np.ndarray) -> float:
        if not (gap := float(np.abs(np.asarray(theirs) - ours).mean())) <= self._probes.tolerance:
            raise UnservedError(
                f"its logprobs for {what} differ from the engine's by {gap:.2g}, "
                f"and --vllm-tolerance is {self._probes.tolerance:g}"
            )
        return gap


def _kind(site: Site) -> str:
    return re.sub(r"\.\d+\.", ".*.", site.name)
