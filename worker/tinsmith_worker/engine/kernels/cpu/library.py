"""Compiles the C files in this folder for this machine's CPU, and loads them."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ...errors import EngineError
from .build_cache import recall, remember

FOLDER = Path(__file__).parent
FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"]
FLAGS += ["--param=avoid-fma-max-bits=0"]  # For some CPUs, GCC would fuse products in one loop and not in another.
FLAGS += ["-Wl,-Bsymbolic"]  # Another library in the process may export the same plain names.
ARGUMENT_COUNTS = {
    "forward": 9,
    "backward": 6,
    "adapters_backward": 11,
    "stack_product": 6,
    "grouped_product": 5,
    "grouped_outer": 4,
    "attend": 1,
    "attend_backward": 1,
    "convolve": 2,
    "convolve_backward": 2,
    "scan": 2,
    "scan_backward": 4,
    "normalize": 8,
    "rotate": 9,
    "activate": 10,
    "before_attention": 8,
    "before_attention_backward": 9,
    "after_attention": 5,
    "after_attention_backward": 6,
    "batched_product": 7,
    "keep_nucleus": 7,
    "log_softmax": 5,
    "to_probabilities": 5,
    "race": 9,
}


@dataclass(frozen=True)
class Library:
    """The compiled functions. Their arguments are unchecked addresses and numbers, so callers validate tensors."""

    functions: ctypes.CDLL
    lanes: int
    """Floats in a vector register."""


def require_floats(x: Tensor, width: int) -> int:
    """Returns the number of rows."""
    if x.shape[-1] != width or x.dtype is not torch.float32 or not x.is_cpu or not x.is_contiguous():
        raise ValueError(f"expected whole float32 rows of {width} on the CPU, and got {x.dtype} {tuple(x.shape)}")
    return x.numel() // width


def compiler() -> str:
    return os.environ.get("CC") or "gcc"


@cache
def build(compiler: str, lanes: int) -> Library:
    """Compile and load the library.

    It shares torch's threads, because it links to the OpenMP runtime that torch has already loaded.
    """
    command = [*shlex.split(compiler), *FLAGS, f"-DLANES={lanes}"]
    key = _fingerprint(command)
    if not (code := recall(key)) or not (functions := _load_if_possible(code)):
        functions = _load(code := _compile(command))
        remember(key, code)
    for name, count in ARGUMENT_COUNTS.items():
        function = getattr(functions, name)
        function.argtypes, function.restype = [ctypes.c_int64] * count, None
    return Library(functions, lanes)


def _fingerprint(command: list[str]) -> str:
    """The cache key: a hash of the command, the sources and the toolchain.

    Preprocessing an empty file with `-v` makes GCC print its version and what `-march=native` means on this CPU.
    """
    toolchain = _run([*command, "-v", "-E", "-dM", "-x", "c", "/dev/null"])
    sources = [(path.name, path.read_bytes()) for path in sorted(FOLDER.glob("*.[ch]"))]
    return hashlib.sha256(repr((command, toolchain, sources)).encode()).hexdigest()


def _compile(command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "products.so"
        _run([*command, *sorted(map(str, FOLDER.glob("*.c"))), "-lm", "-o", str(output)])
        return output.read_bytes()


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120, check=False)
    if result.returncode:
        raise EngineError(f"{command[0]} ended with code {result.returncode}: {result.stderr.strip()[-500:]}")
    return result.stdout + result.stderr


def _load(code: bytes) -> ctypes.CDLL:
    """Load the library from a private copy, so that the bytes that run are the ones that were verified."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "products.so").write_bytes(code)
        return ctypes.CDLL(str(path))


def _load_if_possible(code: bytes) -> ctypes.CDLL | None:
    try:
        return _load(code)
    except OSError:  # The cached library was linked against another system's libraries.
        return None
