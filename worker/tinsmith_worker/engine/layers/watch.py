"""Shows which of a model's modules calls which of torch's functions."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode


@contextmanager
def callers_of(model: nn.Module, wanted: Callable[[Any, Any, Any], bool]) -> Iterator[list[nn.Module]]:
    """A list that receives the innermost module around each call for which `wanted(func, args, kwargs)` holds."""
    running: list[nn.Module] = []
    callers: list[nn.Module] = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if wanted(func, args, kwargs or {}):
                callers.extend(running[-1:])
            return func(*args, **kwargs or {})

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks, Watch():
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda own, _: running.append(own)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield callers
