"""Lets one module's `forward` call other functions than those of its source file."""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn


def names_used(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that the forward of the module's class refers to."""
    return getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())


def same_code(own: Any, known: Callable[..., Any]) -> bool:
    """Whether a function has the bytecode of a known one, decorators aside. Many architectures copy Llama's layers."""
    code, other = (getattr(inspect.unwrap(function), "__code__", None) for function in (own, known))
    return all(getattr(code, part, None) == getattr(other, part) for part in ("co_code", "co_names", "co_consts"))


def rebound(module: nn.Module, functions: Mapping[str, Callable[..., Any]]) -> MethodType:
    """A copy of the module's forward in which these global names are replaced. Other models are unaffected."""
    stock = inspect.unwrap(type(module).forward)
    forward = FunctionType(stock.__code__, {**stock.__globals__, **functions}, None, None, stock.__closure__)
    forward.__defaults__, forward.__kwdefaults__ = stock.__defaults__, stock.__kwdefaults__
    return MethodType(forward, module)
