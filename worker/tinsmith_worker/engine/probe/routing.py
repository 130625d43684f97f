"""Finds a model's routers by watching a pass, and keeps routing replay only if they obey it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..attention.tree import pack
from ..errors import EngineError
from ..layers.watch import callers_of
from ..lora.experts import LoraExperts
from ..lora.routes import Route
from ..model.adapted import AdaptedModel
from ..model.backends import Backend
from ..model.routing import TOP_K, Choice, RoutingShape

logger = logging.getLogger(__name__)


@torch.no_grad()
def connect_routing(model: AdaptedModel, backend: Backend, tokens: np.ndarray) -> None:
    routing, layers = model.routing, [module for module in model.stock.modules() if isinstance(module, LoraExperts)]
    if not layers:
        return
    exact = model.device.type == "cpu" and model.dtype is torch.float32

    def run(experts_TLK: Tensor | None) -> list[Choice]:
        with routing.watching() as choices:
            backend.encode(pack([[tokens]]), [Route(0, len(tokens), None, experts=experts_TLK)])
        return choices

    try:
        with ExitStack() as undo:
            for layer in layers:
                undo.enter_context(layer.register_forward_pre_hook(routing.note, with_kwargs=True))
            with _finding_routers(model.stock, layers) as routers:
                choices = run(None)
            shape = _shape(layers, routers, choices)
            for index, router in enumerate(routers):
                undo.callback(setattr, router, "forward", router.forward)
                router.forward = partial(routing.route, index, shape, router.forward)
            _check_obedience(run, shape, choices)
            undo.pop_all()
    except EngineError as error:
        if not exact:
            logger.warning("training will not repeat the sampler's choice of experts, since %s", error)
    else:
        routing.shape, routing.recorded = shape, None if exact else shape


def _shape(layers: Sequence[LoraExperts], routers: Sequence[nn.Module], choices: Sequence[Choice]) -> RoutingShape:
    counts, widths = {layer.sites[0].experts for layer in layers}, {own.experts_TK.shape[1] for own in choices}
    if len(choices) != len(layers) or len(counts) > 1 or len(widths) > 1:
        raise EngineError("the layers of experts are not all alike")
    if len(set(routers)) != len(layers):
        raise EngineError("the routers do not choose by top-k")
    return RoutingShape(len(layers), widths.pop(), counts.pop())


def _check_obedience(run: Callable[[Tensor], list[Choice]], shape: RoutingShape, own: Sequence[Choice]) -> None:
    """Force distant experts, which lie in other groups if the router has groups."""
    others_TLK = (torch.stack([choice.experts_TK for choice in own], 1) + shape.experts // 2) % shape.experts
    for (experts_TK, weights_TK), wanted_TK in zip(run(others_TLK), others_TLK.unbind(1), strict=True):
        if not experts_TK.equal(wanted_TK):
            raise EngineError("the routers do not pass their top-k on to the experts")
        if not (weights_TK.isfinite() & (weights_TK != 0)).all():
            raise EngineError("the routers give no weight to experts that they did not choose")


@contextmanager
def _finding_routers(model: nn.Module, layers: Sequence[LoraExperts]) -> Iterator[list[nn.Module]]:
    """A list that receives, for each layer of experts that runs, the innermost module around the last top-k."""
    routers: list[nn.Module] = []
    with callers_of(model, lambda func, *_: func in TOP_K) as callers, ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: routers.extend(callers[-1:])))
        yield routers
