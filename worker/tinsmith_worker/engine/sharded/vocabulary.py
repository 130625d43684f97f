"""Checks that a rank can compute its own part of the logits without the rest."""

import logging

import numpy as np
import torch
from torch import Tensor

from ..attention.tree import pack
from ..check import CheckedModel
from ..model.shards import Shards
from ..model.softmax import OwnVocabulary

logger = logging.getLogger(__name__)


@torch.no_grad()
def own_vocabulary(checked: CheckedModel, shards: Shards) -> OwnVocabulary | None:
    """This rank's part, or None if training needs all logits on every rank. All ranks must call this together.

    On the plain path, the model's own code follows the unembedding. Most only scales or caps each logit, but some drops
    or masks certain tokens, and so counts on having all of them.
    """
    if (tokens := shards.own_tokens) is None:
        return None
    features_RD = checked.backend.encode(pack([[np.arange(2)]]), [])
    expected_RV = checked.backend.logits(features_RD, [])[:, tokens]
    try:
        with shards.own_logits():
            fine = _same(checked.backend.logits(features_RD, []), expected_RV)
    except Exception:  # Model code can fail in any way.
        fine = False
    if shards.all_agree(fine):
        return OwnVocabulary(tokens, shards.rank, shards.stack)
    logger.warning("the model's code needs all of a token's logits, so training gathers them on every rank")
    return None


def _same(logits_RV: Tensor, expected_RV: Tensor) -> bool:
    return logits_RV.shape == expected_RV.shape and torch.allclose(logits_RV, expected_RV, rtol=1e-2, atol=1e-4)
