"""The logits that a model should give, and how far from them rounding alone can take it."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import EngineError
from .widened import widened

logger = logging.getLogger(__name__)

FLOAT32_LIMIT = 1e-3
NOISE_MULTIPLE = 3
"""How many times the stock forward's own error is allowed in bfloat16."""
ASSUMED_NOISE = 0.04
"""For a model that cannot be widened."""


class Mismatch(EngineError):
    pass


class Reference:
    """The unmodified model's float32 logits of some sequences, and the noise of the same forward in bfloat16.

    A row's error is the spread of its differences as a share of the spread of its logits. That leaves out a shift of
    the whole row, which changes no probability and can be most of the rounding error.
    """

    @torch.no_grad()
    def __init__(self, stock: Any, tokens_SL: np.ndarray) -> None:
        def forward() -> Tensor:
            batch = torch.tensor(tokens_SL, device=stock.device)
            logits_SLV: Tensor = stock.eval()(input_ids=batch, use_cache=False).logits
            return logits_SLV.float()

        self._routed = has_experts(stock)
        self._logits_SLV = rounded_SLV = forward()
        self._noise_SL: np.ndarray | None = None
        """The stock forward's own errors, if it has a float32 counterpart."""
        if stock.dtype is not torch.float32:
            try:
                with widened():
                    self._logits_SLV = forward()
            except Exception as error:  # Model code may call a library that insists on one dtype.
                logger.warning("the check at load has no float32 reference (%s: %s)", type(error).__name__, error)
            else:
                self._noise_SL = self._errors(rounded_SLV)

    @property
    def is_widened(self) -> bool:
        return self._noise_SL is not None

    def compare(self, logits_SLV: Tensor, kinds: Mapping[str, np.ndarray], rounded: bool) -> None:
        """Raise if any kind of row is too far off. Each kind is a mask `[S, L]`, since a fault may touch only one.

        `rounded` says that the logits were computed in bfloat16.
        """
        summary, limit = self._standard(rounded)
        errors_SL = self._errors(logits_SLV)
        for kind, rows_SL in kinds.items():
            error = float(summary(errors_SL[rows_SL])) if np.isfinite(errors_SL).all() else np.nan
            logger.debug("%s logits are off by %.2g, and the limit is %.2g", kind, error, limit)
            if not error <= limit:
                raise Mismatch(
                    f"{kind} logits differ from the stock forward by {error:.2g} of their spread, "
                    f"and the limit is {limit:.2g}"
                )

    def _standard(self, rounded: bool) -> tuple[Callable[[np.ndarray], Any], float]:
        """What sums up the errors of one kind of row, and its limit.

        Rounding can send a token to another expert, which spoils its row and those that follow it. So a model with
        experts is judged by its better rows, which a fault spoils as well.
        """
        if rounded:
            noise = ASSUMED_NOISE if self._noise_SL is None else float(np.quantile(self._noise_SL, 0.75))
            return partial(np.quantile, q=0.25) if self._routed else np.mean, NOISE_MULTIPLE * noise
        if self._noise_SL is None:
            return np.median if self._routed else np.max, FLOAT32_LIMIT
        # No tighter, since a library that the stock forward calls on a GPU may round float32 to TF32.
        return np.median if self._routed else np.mean, float(np.median(self._noise_SL))

    def _errors(self, logits_SLV: Tensor) -> np.ndarray:
        return ((logits_SLV - self._logits_SLV).std(-1) / self._logits_SLV.std(-1)).cpu().numpy()


def has_experts(stock: Any) -> bool:
    return any("expert" in f"{name} {type(module).__name__}".lower() for name, module in stock.named_modules())
