"""Decode steps replayed as CUDA graphs: one launch in place of one for every operation of every layer.

All that differs between steps lies in one buffer of tables, which is rewritten before each replay.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...attention.cached_attention import DISCARDED_STATE, EMPTY_STATE, ByWindow, KvCache, Span
from ...attention.hook import Attention
from ...errors import EngineError
from ...lora.routes import LoopedUpdates, Updates, merge_routes
from ...model.backends import PackedBackend
from ...out_of_memory import is_out_of_memory
from ...recurrent.chunked import Batch, BatchedRecurrence
from ...recurrent.segments import span_segments, waves
from ...upload import room_for, upload
from .lora import FixedUpdates, GroupedLora, Tables, rank_width, tile_rows
from .paged_attention import PagedAttention, span_tables

Step = Callable[[], Tensor]
MAX_ROWS = 512
FIRST_ROOM = 1 << 20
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


class DecodeGraphs:
    """A graph for each bucket of rows and each `rank_width`, captured when first needed."""

    def __init__(self, backend: PackedBackend, lora: GroupedLora, on_failure: Callable[[Exception], None]) -> None:
        self._backend, self._lora, self._on_failure = backend, lora, on_failure
        self.clear()

    def clear(self) -> None:
        self._cache: weakref.ref[KvCache] | None = None
        self._buffer = torch.empty(0)
        self.replays: dict[tuple[int, int], Step] = {}

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], cache: KvCache) -> Tensor | None:
        """The features of spans of one row each, or None if the step must run without a graph."""
        if (rows := bucket(len(spans))) > MAX_ROWS:
            return None
        states = np.tile([[1], [EMPTY_STATE], [DISCARDED_STATE]], rows)
        if self._backend.recurrent:
            if len(waves(segments := span_segments(spans))) > 1:
                return None
            states[:, : len(spans)] = np.array(segments).T[1:]
        routes = merge_routes([(1, span.adapter) for span in spans])
        inputs = np.zeros((2, rows), dtype=np.int64)
        inputs[:, : len(spans)] = [span.tokens[-1] for span in spans], [span.start for span in spans]
        # Only the last table, the slots, varies in size, so every table keeps the address that it had at capture.
        arrays = [states, inputs, self._lora.tiles(routes, rows, lines=rows), *_attention_tables(spans, cache, rows)]
        if self._cache is None or self._cache() is not cache or room_for(arrays) > len(self._buffer):
            self._start_over(cache, max(FIRST_ROOM, 2 * room_for(arrays)))
        if (key := (rows, rank_width(routes))) not in self.replays:
            # The run before the capture must not advance any state.
            tables = upload(
                [np.r_[states[:2], [[DISCARDED_STATE] * rows]], *arrays[1:]], self._lora.device, self._buffer
            )
            try:
                self.replays[key] = self._recorder.record(self._step(tables, cache, *key))
            except Exception as error:
                if is_out_of_memory(error):
                    self.clear()  # A pool that a failed capture used may not be used again.
                    raise
                self._on_failure(error)
                return None
        upload(arrays, self._lora.device, self._buffer)
        return self.replays[key]()[: len(spans)].clone()

    def _start_over(self, cache: KvCache, room: int) -> None:
        """Discard all graphs, since they hold the addresses of the old cache and buffer."""
        self.replays, self._cache = {}, weakref.ref(cache)
        cache.on_free = [self.clear]
        if self._lora.device.type == "cuda":
            gc.collect()  # Collect now: freeing an old engine's graph during a capture would break the capture.
        self._recorder = Recorder(self._lora.device)
        self._buffer = torch.empty(room, dtype=torch.int64, device=self._lora.device)

    def _step(self, tables: Sequence[Tensor], cache: KvCache, rows: int, width: int) -> Step:
        states, inputs, tiles, targets, lines, *window, slots = tables
        attention: Attention = PagedAttention(cache, targets, lines, slots)
        if cache.sliding:
            attention = ByWindow(attention, PagedAttention(cache.sliding, window[0], window[1], slots))
        batch = Batch(torch.arange(rows, device=states.device)[:, None], *states)
        recurrence = BatchedRecurrence(self._backend.scans, [batch], cache) if self._backend.recurrent else None
        lanes = min(rows, max(8, rows // tile_rows(rows)))
        updates: Updates = FixedUpdates(self._lora, Tables(tiles, lanes, width)) if width else LoopedUpdates(())

        def step() -> Tensor:
            with self._backend.latents.compressed(attention) as compressed:
                return self._backend.forward(inputs[0], inputs[1], updates, compressed, recurrence)

        return step


def _attention_tables(spans: Sequence[Span], cache: KvCache, rows: int) -> list[np.ndarray]:
    """`span_tables`. The sliding layers have targets and lines of their own, and their slots follow the others."""
    targets, lines, slots = span_tables(spans, rows)
    if not cache.sliding:
        return [targets, lines, slots]
    window_targets, window_lines, window_slots = span_tables([span.in_window() for span in spans], rows)
    window_lines[:, 3] += len(slots)
    return [targets, lines, window_targets, window_lines, np.concatenate([slots, window_slots])]
