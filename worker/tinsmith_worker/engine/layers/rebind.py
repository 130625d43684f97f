"""Lets one module's `forward` call other functions than those of its source file."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn


def names_used(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that the forward of the module's class refers to."""
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())


def rebound(module: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> MethodType:
    """A copy of the module's forward in which these global names are replaced. Other models are unaffected."""
    stock = inspect.unwrap(type(module).forward)
    forward = FunctionType(stock.__code__, {**stock.__globals__, **functions}, None, None, stock.__closure__)
    forward.__defaults__, forward.__kwdefaults__ = stock.__defaults__, stock.__kwdefaults__
    return MethodType(forward, module)
