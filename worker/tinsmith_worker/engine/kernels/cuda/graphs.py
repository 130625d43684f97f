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
from ...lora.routes import LoopedUpdates, Updates
from ...model.backends import PackedBackend, row_routes, take_drawn
from ...out_of_memory import is_out_of_memory
from ...recurrent.chunked import Batch, BatchedRecurrence
from ...upload import overwrite, room_for, upload
from .lora import FixedUpdates, GroupedLora, Tables, rank_width, tile_rows
from .paged_attention import PagedAttention
from .resident_slots import ResidentSlots, Rows

Step = Callable[[], Tensor]
MAX_ROWS = 512
MAX_PREFILL_READS = 1 << 19
"""In a graph, each row of a prefill reads its keys by itself. Beyond this many keys, an eager pass is faster."""
HOST_READS = frozenset(
    {"item", "tolist", "numpy", "cpu", "equal", "__bool__", "__int__", "__float__", "__index__"}
    | {"nonzero", "argwhere", "bincount", "unique", "unique_consecutive", "masked_select"}
)


def bucket(rows: int, prefills: bool = False) -> int:
    """The size of the graph that takes this many rows. Prefills vary more, and must not each cost a capture."""
    step = 128 if prefills else 32
    return 1 << (rows - 1).bit_length() if rows <= step else -(-rows // step) * step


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
        self.start_over()

    def start_over(self) -> None:
        """Later graphs get new memory. The stream stays, since cuBLAS keeps a workspace for each that it has seen."""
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
    prepare: Callable[[Tensor | None], None]
    """Completes the tables in the buffer, given the drawn tokens. It is not captured, since its addresses change."""
    replay: Step


class DecodeGraphs:
    """A graph for each bucket of rows and each `rank_width`, captured when first needed."""

    def __init__(self, backend: PackedBackend, lora: GroupedLora, on_failure: Callable[[Exception], None]) -> None:
        self._backend, self._lora, self._on_failure = backend, lora, on_failure
        self._recorder = Recorder(lora.device)
        self.clear()

    def clear(self) -> None:
        self._cache: weakref.ref[KvCache] | None = None
        self._slots: list[ResidentSlots] = []
        self.replays: dict[tuple[int, int], _Graph] = {}

    @torch.inference_mode()
    def __call__(self, spans: Sequence[Span], cache: KvCache) -> Tensor | None:
        """The features of all rows of the spans, or None if they must run without a graph."""
        rows = Rows(spans)
        size, reads = bucket(rows.count, rows.count > len(spans)), (rows.counts - 1) @ rows.ends
        if size > MAX_ROWS or reads > MAX_PREFILL_READS or (states := self._state_tables(rows, size)) is None:
            return None
        if self._cache is None or self._cache() is not cache:
            self._start_over(cache)
        adapters = [span.adapter for span in spans]
        routes = row_routes(adapters if rows.count == len(spans) else [adapters[i] for i in rows.owners])
        inputs = np.zeros((2, size), dtype=np.int64)
        inputs[:, : rows.count] = rows.take([span.tokens for span in spans]), rows.positions
        arrays = [states, inputs, self._lora.tiles(routes, size, lines=size)]
        arrays += self._slots[0].tables(rows, [span.slots for span in spans], size)
        if cache.sliding:
            windows = [span.slots if span.window_slots is None else span.window_slots for span in spans]
            arrays += self._slots[1].tables(rows, windows, size)
        if (key := (size, rank_width(routes))) not in self.replays:
            try:
                self.replays[key] = self._capture(arrays, cache, *key)
            except Exception as error:
                if is_out_of_memory(error):
                    self.clear()  # A pool that a failed capture used may not be used again.
                    raise
                self._on_failure(error)
                return None
        graph = self.replays[key]
        overwrite(graph.buffer, arrays)  # No table varies in size, so each keeps the address that it had at capture.
        graph.prepare(cache.drawn_R)
        return graph.replay()[: rows.count].clone()

    def _start_over(self, cache: KvCache) -> None:
        """Discard all graphs, since they hold the addresses of the old cache."""
        self.clear()
        if self._lora.device.type == "cuda":
            gc.collect()  # Collect now: freeing an old engine's graph during a capture would break the capture.
        self._recorder.start_over()
        self._slots = [ResidentSlots(name, self._lora.device) for name in ("resident slots", "resident window")]
        self._cache = weakref.ref(cache)
        cache.on_free.append(self.clear)

    def _state_tables(self, rows: Rows, size: int) -> np.ndarray | None:
        """The four tables of a `Batch`, or None if a row goes on from a state that another row of the step leaves."""
        spans, states = rows.spans, np.full((4, size), [[0], [1], [EMPTY_STATE], [DISCARDED_STATE]])
        states[0] = np.arange(size)
        if self._backend.recurrent:
            if rows.count > len(spans):
                return None
            sources = [span.states[0][1] if span.states else EMPTY_STATE for span in spans]
            targets = [span.states[1][1] if span.states else DISCARDED_STATE for span in spans]
            if {source for source, target in zip(sources, targets, strict=True) if source != target} & set(targets):
                return None
            states[2:, : len(spans)] = sources, targets
        return states

    def _capture(self, arrays: Sequence[np.ndarray], cache: KvCache, rows: int, width: int) -> _Graph:
        buffer = torch.empty(room_for(arrays), dtype=torch.int64, device=self._lora.device)
        states, (tokens, positions), tiles, *paged = upload(arrays, buffer.device, buffer)
        kinds = list(zip(self._slots, paged[::3], paged[1::3], paged[2::3], strict=False))
        attention: Attention = PagedAttention(cache, paged[0], paged[1], self._slots[0].anchor)
        if cache.sliding:
            attention = ByWindow(attention, PagedAttention(cache.sliding, paged[3], paged[4], self._slots[1].anchor))
        batches = [Batch(states[0, :, None], *states[1:])] if self._backend.recurrent else []
        recurrence = BatchedRecurrence(self._backend.scans, batches, cache) if batches else None
        lanes = min(rows, max(8, rows // tile_rows(rows)))
        updates: Updates = FixedUpdates(self._lora, Tables(tiles, lanes, width)) if width else LoopedUpdates(())

        def prepare(drawn_R: Tensor | None) -> None:
            for slots, targets, _, places in kinds:
                slots.store(targets, places)
            if drawn_R is not None:
                take_drawn(drawn_R, tokens, batches)

        def step() -> Tensor:
            backend = self._backend
            with backend.latents.compressed(attention) as compressed, backend.routing.recording(cache, paged[0]):
                return backend.forward(tokens, positions, updates, compressed, recurrence)

        prepare(cache.drawn_R)
        states[3].fill_(DISCARDED_STATE)  # The run before the capture must not advance any state.
        return _Graph(buffer, prepare, self._recorder.record(step))
