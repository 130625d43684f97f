"""Compiles the C files beside it for this machine."""

import ctypes
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..errors import EngineError

SOURCES = sorted(map(str, Path(__file__).parent.glob("*.c")))
FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"]
FLAGS += ["-Wl,-Bsymbolic"]  # Another library in the process may export the same plain names.
ARGUMENT_COUNTS = {
    "forward": 9,
    "backward": 5,
    "adapters_backward": 11,
    "attend": 1,
    "tree_forward": 1,
    "tree_backward": 1,
    "normalize": 8,
    "rotate": 9,
}


@dataclass(frozen=True)
class Library:
    """Every argument is an address or a number. Nothing checks them, so callers check their tensors."""

    functions: ctypes.CDLL
    lanes: int
    """Floats in a vector register."""


def require_floats(x: Tensor, width: int) -> int:
    """Returns the number of rows."""
    if x.shape[-1] != width or x.dtype is not torch.float32 or not x.is_cpu or not x.is_contiguous():
        raise ValueError(f"expected whole float32 rows of {width} on the CPU, and got {x.dtype} {tuple(x.shape)}")
    return x.numel() // width


@cache
def build(compiler: str, lanes: int) -> Library:
    """It shares torch's threads, because the OpenMP runtime that it asks for is loaded already."""
    with tempfile.TemporaryDirectory() as folder:
        output = str(Path(folder) / "products.so")
        command = [*shlex.split(compiler), *FLAGS, f"-DLANES={lanes}", *SOURCES, "-lm", "-o", output]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        if result.returncode:
            raise EngineError(f"{compiler} ended with code {result.returncode}: {result.stderr.strip()[:500]}")
        functions = ctypes.CDLL(output)
    for name, count in ARGUMENT_COUNTS.items():
        function = getattr(functions, name)
        function.argtypes, function.restype = [ctypes.c_int64] * count, None
    return Library(functions, lanes)
