# mypy: disable-error-code="import-untyped"
"""Runs Triton kernels on the CPU for the length of a `with` block.

`TRITON_INTERPRET=1` does the same for a whole process, but only if it is set before anything imports Triton.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tinsmith_worker.engine.kernels.cpu import install


@contextmanager
def interpreted() -> Iterator[None]:
    interpret = cache(interpreter.InterpretedFunction)

    def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        # A launch patches only the language module that the kernel sees, and Triton's helpers use another one.
        scope = interpreter._patch_lang(tl.standard.sum.fn)
        try:
            with np.errstate(all="ignore"):  # A GPU makes infinities and NaNs without a word.
                return interpret(kernel.fn).run(*args, **kwargs)
        finally:
            scope.restore()

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return interpret(helper.fn).rewrite()(*args, **kwargs)

    def patch_tensor(tensor: Any, scope: Any, stock: Any = interpreter._patch_lang_tensor) -> None:
        stock(tensor, scope)
        # Triton 3.6 calls `int` on an array of one element, which numpy refuses from 2.4 on.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # The overflow checks only feed assertions that are off, and are slow.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        patch.object(JITFunction, "run", launch),
        patch.object(JITFunction, "__call__", call),
        patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        patch.object(interpreter.interpreter_builder, "options", options),
        # The CPU's whole layers would go round the modules in which Triton's kernels are installed.
        patch.object(install, "fuse_layer", lambda library, layer, stock: stock),
    ):
        yield
