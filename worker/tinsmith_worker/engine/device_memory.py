"""How much memory a GPU has for this process, and how much of that is idle."""

from dataclasses import dataclass
from typing import Protocol

import torch

GPU_RUNTIME = 2 << 30
"""The CUDA context, workspaces and graphs, and the allocator's fragmentation."""


class DeviceMemory(Protocol):
    @property
    def total(self) -> int:
        """The same after a restart, whatever else runs on the device."""

    def idle(self) -> int:
        """The most that new tensors could take now."""


class GpuMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        fraction = torch.cuda.get_per_process_memory_fraction(device.index)
        self.total = int(torch.cuda.get_device_properties(device).total_memory * fraction)

    def idle(self) -> int:
        reserved, free = torch.cuda.memory_reserved(self._device), torch.cuda.mem_get_info(self._device)[0]
        return min(reserved + free, self.total) - torch.cuda.memory_allocated(self._device)


@dataclass(frozen=True)
class Withheld:
    """A device's memory, of which some must stay idle."""

    memory: DeviceMemory
    size_bytes: int

    @property
    def total(self) -> int:
        return self.memory.total

    def idle(self) -> int:
        return max(0, self.memory.idle() - self.size_bytes)


def measure(device: torch.device) -> DeviceMemory | None:
    """None for a CPU, where Linux promises memory that it does not have."""
    return GpuMemory(device) if device.type == "cuda" else None


def spare_bytes(total: int, weight_bytes: int) -> int:
    """What the weights and CUDA leave of a GPU. On a very full one, CUDA has to make do with less."""
    left = max(0, total - weight_bytes)
    return max(left - GPU_RUNTIME, left // 2)


def headroom(total: int) -> int:
    """The part of CUDA's own memory that it has not taken when the model is loaded."""
    return min(GPU_RUNTIME // 2, total // 32)
