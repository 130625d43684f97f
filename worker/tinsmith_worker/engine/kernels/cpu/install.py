"""The list of CPU kernels. They are used all together, and only if they compile and all pass their checks.

They are chosen before the model is adapted, because `products` stores the weights in a layout of its own and each
stock weight is freed as soon as it has been converted.
"""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import EngineError
from ...model.fsdp import Plain, Shardable
from ...model.operators import Operators
from ..compare import compare
from . import parity
from .activations import fuse_activations
from .attention import ForestAttention, SliceAttention, SpanAttention
from .experts import GroupedProducts
from .gathered import Panels
from .grouped import GroupedLora
from .layer import fuse_layer
from .library import Library, build, compiler
from .matmul import freeze, matmul
from .nucleus import keep_nucleus
from .recurrent import TokenRecurrence
from .rows import fuse_rows
from .softmax import RowSoftmaxes

logger = logging.getLogger(__name__)

LANES = {"AVX512": 16, "AVX2": 8}
TOLERANCE = 1e-5


class Kernel(NamedTuple):
    name: str
    check: Callable[[Library, parity.Random], Iterator[tuple[Tensor, Tensor]]]
    """Yields pairs of the kernel's result and the reference implementation's."""
    install: Callable[[Library, Operators], None]


def _install_products(library: Library, operators: Operators) -> None:
    operators.freeze, operators.freezes_embedding = partial(freeze, library), True


def _install_adapters(library: Library, operators: Operators) -> None:
    operators.lora = partial(GroupedLora, library)


def _install_experts(library: Library, operators: Operators) -> None:
    operators.experts = GroupedProducts(library)


def _install_trees(library: Library, operators: Operators) -> None:
    operators.tree_attention = partial(ForestAttention, library)
    operators.slice_attention = partial(SliceAttention, library)


def _install_attention(library: Library, operators: Operators) -> None:
    operators.cached_attention = partial(SpanAttention, library)


def _install_rows(library: Library, operators: Operators) -> None:
    operators.fusers.append(partial(fuse_rows, library))


def _install_activations(library: Library, operators: Operators) -> None:
    operators.fusers.append(partial(fuse_activations, library))


def _install_matmul(library: Library, operators: Operators) -> None:
    operators.matmul = partial(matmul, library)


def _install_recurrence(library: Library, operators: Operators) -> None:
    operators.recurrence = partial(TokenRecurrence, library)


def _install_softmax(library: Library, operators: Operators) -> None:
    operators.softmaxes = RowSoftmaxes(library)


def _install_nucleus(library: Library, operators: Operators) -> None:
    operators.nucleus = partial(keep_nucleus, library)


KERNELS = (
    Kernel("products", parity.products, _install_products),
    Kernel("adapters", parity.adapters, _install_adapters),
    Kernel("experts", parity.experts, _install_experts),
    Kernel("trees", parity.trees, _install_trees),
    Kernel("attention", parity.attention, _install_attention),
    Kernel("rows", parity.rows, _install_rows),
    Kernel("activations", parity.activations, _install_activations),
    Kernel("matmul", parity.matmuls, _install_matmul),
    Kernel("recurrence", parity.recurrence, _install_recurrence),
    Kernel("softmax", parity.softmax, _install_softmax),
    Kernel("nucleus", parity.nucleus, _install_nucleus),
)


def choose_packing(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Shardable]:
    """How a sharded base keeps its weights. If the kernels then fail their checks, the panels are unpacked."""
    return partial(Panels.of, _lanes()) if device.type == "cpu" and dtype == torch.float32 else Plain.of


def _lanes() -> int:
    return LANES.get(torch.backends.cpu.get_cpu_capability(), 4)


def choose_operators(device: torch.device, dtype: torch.dtype) -> Operators:
    """The kernels for float32 on a CPU if they work, and otherwise the reference implementations."""
    if device.type != "cpu" or dtype != torch.float32:
        return Operators(why_plain="the CPU's kernels are for float32 only")
    try:
        library = build(compiler(), _lanes())
        check(library)
    except Exception as error:
        why = f"they need GCC, on PATH or named by CC ({type(error).__name__}: {error})"
        logger.warning("the CPU kernels are off, so sampling is slower and the model takes more memory: %s", why)
        return Operators(why_plain=why)
    operators = Operators()
    for kernel in KERNELS:
        kernel.install(library, operators)
    operators.whole_layer = partial(fuse_layer, library)  # It only calls the others, so the model's check covers it.
    return operators


@torch.no_grad()
def check(library: Library) -> None:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    for kernel in KERNELS:
        try:
            for ours, reference in kernel.check(library, random):
                compare([ours], [reference], TOLERANCE, math.inf)
        except EngineError as error:
            raise EngineError(f"{kernel.name}: {error}") from error
