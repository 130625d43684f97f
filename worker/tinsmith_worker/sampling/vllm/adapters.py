"""Hands adapters to vLLM as PEFT folders, and takes them back when they are idle."""

import asyncio
import json
import os
import secrets
import shutil
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinsmith.protocol.adapter_files import write_header
from tinsmith.protocol.peft_files import CONFIG, WEIGHTS, Adapted, folded, lora_config
from tinsmith.protocol.peft_names import expert_wrappers, matrix_names

from ...engine import Adapter
from ...engine_thread import EngineThread
from .base import Base
from .client import Card, Client, DivergedError, LostError, UnservedError

PREFIX = "tinsmith-adapters-"
IDLE_SECONDS, LEAVE_SECONDS = 60, 2
SETTLE_SECONDS = 2
"""vLLM may read an adapter's files again for a sample that it has not yet stopped, and dies if they are gone."""
LARGEST_UPDATE = 1e4
"""Bounds the norm of each layer's update. That is far above a trained one's, and far below where bfloat16 overflows."""
ABANDONED_SECONDS = 3600
"""A worker touches its folder every second, so one that is this old has lost its worker."""


@dataclass(eq=False)
class _Entry:
    name: str
    adapter: Callable[[], Adapter | None]
    """A weak reference, so that weights which the worker has dropped leave its device."""
    loading: asyncio.Task[None]
    used_at: float
    users: int = 0


class Adapters:
    """They are told apart by identity and get random names, which vLLM's prefix cache goes by.

    A version's name would not do: it may come to mean other weights, and other workers may load it on the same server.
    """

    def __init__(self, client: Client, parent: Path, thread: EngineThread, base: Base, blank: Adapter) -> None:
        self._client, self._thread, self._base, self._blank = client, thread, base, blank
        self._folder = parent / f"{PREFIX}{secrets.token_hex(8)}"
        self._entries: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._entries)

    @asynccontextmanager
    async def named(self, adapter: Adapter | None) -> AsyncIterator[str]:
        """The adapter's name on the server, which has it until the block ends.

        The base model gets a blank one. On a CPU, vLLM gives a request without an adapter the one in its last slot.
        """
        adapter = adapter or self._blank
        if (entry := next((each for each in self._entries if each.adapter() is adapter), None)) is None:
            name = secrets.token_hex(16)
            loading = asyncio.create_task(self._load(name, adapter))
            loading.add_done_callback(lambda task: task.cancelled() or task.exception())  # Nobody may be waiting.
            self._entries.append(entry := _Entry(name, weakref.ref(adapter), loading, time.monotonic()))
        entry.users += 1
        try:
            try:
                await asyncio.shield(entry.loading)
            except LostError:
                entry.adapter = lambda: None  # So that the next request tries again.
                raise
            try:
                yield entry.name
            finally:
                entry.used_at = time.monotonic()
        finally:
            entry.users -= 1

    async def trim(self) -> None:
        """Unload those that are idle, and sooner those that the worker itself has dropped. Calls must not overlap."""
        with suppress(OSError):
            await asyncio.to_thread(os.utime, self._folder)
        for entry in list(self._entries):
            limit = IDLE_SECONDS if entry.adapter() else SETTLE_SECONDS
            if not entry.users and entry.loading.done() and time.monotonic() - entry.used_at > limit:
                self._entries.remove(entry)
                await self._client.unload(entry.name)
                await asyncio.to_thread(shutil.rmtree, self._folder / entry.name, ignore_errors=True)

    async def clear_abandoned(self, cards: Sequence[Card]) -> None:
        """Remove what dead workers have left in the shared folder, and whatever the server still lists of it."""
        parent = self._folder.parent
        await asyncio.to_thread(_remove_abandoned, parent)
        for card in cards:
            folder = Path(card.root).parent
            if folder.parent == parent and folder.name.startswith(PREFIX) and not folder.exists():
                await self._client.unload(card.name)

    async def close(self) -> None:
        for entry in self._entries:
            entry.loading.cancel()
        try:
            with suppress(LostError, TimeoutError):
                async with asyncio.timeout(LEAVE_SECONDS):
                    for entry in self._entries:
                        await self._client.unload(entry.name)
                await asyncio.sleep(SETTLE_SECONDS)  # The server lives on, and other workers may be using it.
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _load(self, name: str, adapter: Adapter) -> None:
        folder, on_host = self._folder / name, Adapter(adapter.layout, await self._thread.call(adapter.flat.cpu))
        if not await asyncio.to_thread(_is_tame, on_host):
            raise DivergedError(
                "the adapter is so large that it could fill vLLM's cache with values that are not finite"
            )
        try:
            await asyncio.to_thread(self._folder.mkdir, 0o750, exist_ok=True)
            await asyncio.to_thread(write_adapter, folder, on_host, self._base)
        except OSError as error:
            raise UnservedError(f"the worker cannot write the adapter for it: {error.strerror}") from None
        try:
            await self._client.load(name, folder, any(site.experts for site in adapter.layout.sites))
        except UnservedError as error:
            raise UnservedError(f"it refuses the adapter: {error}".replace(str(folder), "its folder")) from None


def write_adapter(folder: Path, adapter: Adapter, base: Base) -> None:
    """The adapter must be in host memory. A scalar head is left out, since it changes no logit."""
    layout, sites, tensors = adapter.layout, [], dict[str, np.ndarray]()
    wrappers = expert_wrappers(site.name for site in layout.sites if site.experts)
    for site in layout.sites:
        a, b = (matrix.detach().numpy() for matrix in adapter.matrices[site.name])
        sites.append(Adapted(site.name, site.experts, b.shape[-1], site.inputs, site.outputs))
        names = matrix_names(base.rename(wrappers.get(site.name, site.name)))
        tensors.update(zip(names, folded(a, b, base.swapped) if site.experts else (a, b), strict=True))
    folder.mkdir()
    config = lora_config(base.name, layout.spec.rank, layout.spec.alpha, sites, base.rename, base.conv1d)
    (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")
    with (folder / WEIGHTS).open("wb") as file:
        file.write(write_header({name: tensor.shape for name, tensor in tensors.items()}, {"format": "pt"}))
        file.writelines(tensor.tobytes() for tensor in tensors.values())


def _is_tame(adapter: Adapter) -> bool:
    scale = adapter.layout.spec.scale
    with np.errstate(over="ignore", invalid="ignore"):
        for pair in adapter.matrices.values():
            # Each expert has its own. A tiny matrix counts as 1, or the other could overflow before it applies.
            a, b = (np.linalg.norm(matrix.detach().numpy(), axis=(-2, -1)).max() for matrix in pair)
            if not np.maximum(a, 1) * np.maximum(scale * b, 1) <= LARGEST_UPDATE:
                return False
    return True


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(folder)
