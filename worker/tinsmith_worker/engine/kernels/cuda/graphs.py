"""Decode steps replayed as CUDA graphs: one launch in place of one for every operation of every layer.

All that differs between steps lies in the graph's buffer of tables, which is rewritten before each replay, and in the
lists of slots that those point to.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...attention.cached_attention import DISCARDED_STATE, EMPTY_STATE, ByWindow, KvCache, Span
from ...attention.hook import Attention
from ...errors import EngineError
from ...lora.routes import LoopedUpdates, Updates, merge_routes
from ...model.backends import PackedBackend, take_drawn
from ...out_of_memory import is_out_of_memory
from ...recurrent.chunked import Batch, BatchedRecurrence
from ...upload import room_for, upload
from .lora import FixedUpdates, GroupedLora, Tables, rank_width, tile_rows
from .paged_attention import PagedAttention
from .resident_slots import ResidentSlots

Step = Callable[[], Tensor]
MAX_ROWS = 512
HOST_READS = frozenset(
    {"item", "tolist", "numpy", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__"}
    | {"nonzero", "argwhere", "bincount", "unique", "unique_consecutive", "masked_select"}
)


def bucket(rows: int) -> int:
    """The size of the graph that takes this many rows."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


class NoHostReads(TorchFunctionMode):
    """Raises on any call that would sync with the device. Such a call would break a capture halfway, less cleanly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in HOST_READS or (name == "where" and len(args) == 1 and not kwargs):
            raise EngineError(f"the model's forward pass waits for the device, in {name}")
        return func(*args, **(kwargs or {}))


class Recorder:
    """Captures graphs that share their working memory, so a replay may overwrite the output of any other."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None

    def record(self, step: Step) -> Step:
        """Without CUDA the result runs the step again, on the same buffers that a graph would read."""
        if self._stream is None:
            with NoHostReads():
                step()
            return step
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            # This warm-up run compiles kernels and allocates cuBLAS's workspace for this stream.
            with torch.cuda.stream(self._stream), NoHostReads():
                step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream if the capture fails. "thread_local" lets other threads keep copying.
        with torch.cuda.stream(self._stream), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class _Graph(NamedTuple):
    buffer: Tensor
    replay: Step


class DecodeGraphs:
    """A graph for each bucket of rows and each `rank_width`, captured when first needed."""

    def __init__(self, backend: PackedBackend, lora: GroupedLora, on_failure: Callable[[Exception], None]) -> None:
        self._backend, self._lora, self._on_failure = backend, lora, on_failure
        self.clear()

    def clear(self) -> None:
        self._cache: weakref.ref[KvCache] | None = None
        self._slots: list[ResidentSlots] = []
        self.replays: dict[tuple[int, int], _Graph] = {}

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], cache: KvCache) -> Tensor | None:
        """The features of spans of one row each, or None if the step must run without a graph."""
        if (rows := bucket(len(spans))) > MAX_ROWS or (states := self._state_tables(spans, rows)) is None:
            return None
        if self._cache is None or self._cache() is not cache:
            self._start_over(cache)
        routes = merge_routes([(1, span.adapter) for span in spans])
        inputs = np.zeros((2, rows), dtype=np.int64)
        inputs[:, : len(spans)] = [span.tokens.item(-1) for span in spans], [span.start for span in spans]
        arrays = [states, inputs, self._lora.tiles(routes, rows, lines=rows)]
        arrays += self._slots[0].tables(spans, [span.slots for span in spans], rows)
        if cache.sliding:
            windows = [span.slots if span.window_slots is None else span.window_slots for span in spans]
            arrays += self._slots[1].tables(spans, windows, rows)
        if (key := (rows, rank_width(routes))) not in self.replays:
            try:
                self.replays[key] = self._capture(arrays, cache, *key)
            except Exception as error:
                if is_out_of_memory(error):
                    self.clear()  # A pool that a failed capture used may not be used again.
                    raise
                self._on_failure(error)
                return None
        self._send(arrays, self.replays[key].buffer, cache)
        return self.replays[key].replay()[: len(spans)].clone()

    def _start_over(self, cache: KvCache) -> None:
        """Discard all graphs, since they hold the addresses of the old cache."""
        self.clear()
        if self._lora.device.type == "cuda":
            gc.collect()  # Collect now: freeing an old engine's graph during a capture would break the capture.
        self._recorder = Recorder(self._lora.device)
        self._slots = [ResidentSlots(name, self._lora.device) for name in ("resident slots", "resident window")]
        self._cache, cache.on_free = weakref.ref(cache), [self.clear]

    def _state_tables(self, spans: Sequence[Span], rows: int) -> np.ndarray | None:
        """The four tables of a `Batch`, or None if a row goes on from a state that another row of the step leaves."""
        states = np.tile([[0], [1], [EMPTY_STATE], [DISCARDED_STATE]], rows)
        states[0] = np.arange(rows)
        if self._backend.recurrent:
            sources = [span.states[0][1] if span.states else EMPTY_STATE for span in spans]
            targets = [span.states[1][1] if span.states else DISCARDED_STATE for span in spans]
            if {source for source, target in zip(sources, targets, strict=True) if source != target} & set(targets):
                return None
            states[2:, : len(spans)] = sources, targets
        return states

    def _send(self, arrays: Sequence[np.ndarray], buffer: Tensor, cache: KvCache) -> list[Tensor]:
        """No table varies in size, so each keeps the address that it had at capture."""
        tables = upload(arrays, buffer.device, buffer)
        if cache.drawn_R is not None:
            take_drawn(cache.drawn_R, tables[1][0], [_batch(tables[0])] if self._backend.recurrent else [])
        return tables

    def _capture(self, arrays: Sequence[np.ndarray], cache: KvCache, rows: int, width: int) -> _Graph:
        buffer = torch.empty(room_for(arrays), dtype=torch.int64, device=self._lora.device)
        states, inputs, tiles, targets, lines, *window = self._send(arrays, buffer, cache)
        attention: Attention = PagedAttention(cache, targets, lines, self._slots[0].anchor)
        if cache.sliding:
            attention = ByWindow(attention, PagedAttention(cache.sliding, window[0], window[1], self._slots[1].anchor))
        batch = _batch(states)
        batch.targets_B.fill_(DISCARDED_STATE)  # The run before the capture must not advance any state.
        recurrence = BatchedRecurrence(self._backend.scans, [batch], cache) if self._backend.recurrent else None
        lanes = min(rows, max(8, rows // tile_rows(rows)))
        updates: Updates = FixedUpdates(self._lora, Tables(tiles, lanes, width)) if width else LoopedUpdates(())

        def step() -> Tensor:
            with self._backend.latents.compressed(attention) as compressed:
                return self._backend.forward(inputs[0], inputs[1], updates, compressed, recurrence)

        return _Graph(buffer, self._recorder.record(step))


def _batch(states: Tensor) -> Batch:
    return Batch(states[0, :, None], *states[1:])
