"""Copies a pass's index arrays to the device, and its results back, without blocking the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(arrays: Sequence[np.ndarray], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """Upload the arrays as int64 tensors in a single copy.

    With `into`, the results are views of that buffer, at offsets that depend only on the arrays' sizes.
    """
    sent = _staged(arrays, device).to(device, non_blocking=True) if into is None else overwrite(into, arrays)
    starts = _starts(arrays)
    return [sent[start : start + array.size].view(array.shape) for start, array in zip(starts, arrays, strict=False)]


def overwrite(buffer: Tensor, arrays: Sequence[np.ndarray]) -> Tensor:
    """`upload` into a buffer, for a caller that has the views already or needs none."""
    host = _staged(arrays, buffer.device)
    return buffer[: len(host)].copy_(host, non_blocking=True)


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """One array, in its own dtype."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Download:
    """Starts copying tensors to the host. Reading them waits for those copies, and for no later work."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies, self._done = tensors, None
        if tensors[0].is_cuda:
            self._copies = [
                torch.empty(own.shape, dtype=own.dtype, device="cpu", pin_memory=True).copy_(own, non_blocking=True)
                for own in tensors
            ]
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def read(self) -> list[np.ndarray]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


def room_for(arrays: Sequence[np.ndarray]) -> int:
    return _starts(arrays)[-1]


def _staged(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    starts = _starts(arrays)
    # torch does not reuse a pinned block until the copies from it are done.
    host = torch.empty(starts[-1], dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    staged = host.numpy()
    for start, array in zip(starts, arrays, strict=False):
        staged[start : start + array.size] = array.ravel()
    return host


def _starts(arrays: Sequence[np.ndarray]) -> list[int]:
    # Align every array to 16 bytes, since Triton recompiles a kernel for each alignment of its pointers.
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + array.size + array.size % 2)
    return starts
