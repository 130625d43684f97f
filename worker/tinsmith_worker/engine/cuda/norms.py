"""RMSNorm by torch's own fused kernels, where transformers takes eight launches and keeps float32 copies."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..lean import with_recipe


def is_norm(module: nn.Module) -> bool:
    return "rmsnorm" in type(module).__name__.lower()


def fused_norm(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """None unless the module is `weight * x / rms(x)`. Gemma's, for one, adds one to its weight."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, Tensor) or weight.dim() != 1 or eps is None:
        return None
    ones = torch.ones_like(weight)
    if not torch.allclose(module(ones[None])[0].float(), weight.float(), rtol=1e-2, atol=1e-6):
        return None
    normalize = partial(F.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
    return lambda x: with_recipe(normalize(x), normalize, x)
