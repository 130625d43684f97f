"""The base class of CUDA kernels: the steps that install a kernel in a model, and helpers for those steps."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ...attention.hook import LayerRules
from ...config import CacheShape
from ...errors import EngineError
from ...lora.optimizer import AdamUpdate
from ...model.adapted import AdaptedModel
from ...model.backends import Backend, PackedBackend
from .choice import Choices
from .parity import AttentionShape, Inputs


class Unsuited(EngineError):
    """The model has nothing for this kernel to replace. This is expected, and is not a failure."""


class Probe(Protocol):
    """Compares the model's current logits with those of the unmodified model."""

    def check_packing(self, model: AdaptedModel, backend: Backend) -> None: ...

    def check_decoding(self, backend: Backend) -> CacheShape: ...


class Registry(Protocol):
    """The part of the kernel registry that a kernel can use."""

    adam_update: AdamUpdate
    choices: Choices

    @property
    def active(self) -> tuple[str, ...]: ...

    def drop(self, name: str, error: Exception) -> None: ...


@dataclass
class Kernel(ABC):
    """The registry calls `find`, `check`, `install` and `check_model`. If any of them raises, the kernel stays off."""

    name: ClassVar[str]
    registry: Registry
    model: AdaptedModel
    backend: Backend
    probe: Probe
    undo: ExitStack

    @abstractmethod
    def find(self) -> None:
        """Import the kernel and find what it replaces. Raises `Unsuited` if the model has nothing of the kind."""

    @abstractmethod
    def check(self) -> None:
        """Compare the kernel with its reference implementation, at the model's own shapes."""

    @abstractmethod
    def install(self) -> None:
        """Put the kernel in place. Every change goes through `swap`, so that it can be undone."""

    def check_model(self) -> None:
        """With the kernel in place, the model must still give the logits of the stock forward."""
        self.probe.check_packing(self.model, self.packed_backend())

    def swap(self, owner: object, attribute: str, value: Any) -> None:
        if attribute in vars(owner):
            self.undo.callback(setattr, owner, attribute, getattr(owner, attribute))
        else:
            self.undo.callback(delattr, owner, attribute)
        setattr(owner, attribute, value)

    def packed_backend(self) -> PackedBackend:
        if not isinstance(self.backend, PackedBackend):
            raise Unsuited("the model runs on the plain path")
        return self.backend

    def inputs(self) -> Inputs:
        return Inputs(self.model.device, self.model.dtype)

    @torch.no_grad()
    def attention_shapes(self) -> dict[nn.Module, AttentionShape]:
        """Record each attention layer's shape by running the model.

        Call this in `find`: all ranks must run the model together, before any rank's check can fail.
        """
        shapes = {}

        def record(layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
            shapes[layer] = AttentionShape(q_THD.shape[1], k_THD.shape[1], k_THD.shape[2], v_THD.shape[2], rules)
            return q_THD.new_zeros(*q_THD.shape[:2], v_THD.shape[2])

        self.packed_backend().run(np.arange(2), np.arange(2), [], record)
        return shapes

    def distinct_attention_shapes(self) -> list[AttentionShape]:
        """One layer's shape for each variant that Triton has to compile."""
        distinct = {}
        for shape in self.attention_shapes().values():
            distinct[replace(shape, rules=replace(shape.rules, sinks_H=None)), shape.rules.sinks_H is None] = shape
        return list(distinct.values())
