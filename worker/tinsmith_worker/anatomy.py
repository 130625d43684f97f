"""What the service must know of a model to exchange adapters with PEFT. Its `core/exchange/anatomy.py` reads it."""

import sys
from typing import Any

from .engine import Engine

VERSION = 1


def describe_anatomy(engine: Engine) -> dict[str, Any]:
    stock = engine.model.stock
    sites = [
        {"name": s.name, "part": s.part, "inputs": s.inputs, "outputs": s.outputs, "experts": sum(s.stack)}
        for s in engine.sites
    ]
    return {
        "version": VERSION,
        "model_type": stock.config.model_type,
        "sites": sites,
        "tables": engine.describe_tables(),
        # The layers themselves have been replaced, but a model that has them imports their class.
        "conv1d": hasattr(sys.modules[type(stock).__module__], "Conv1D"),
    }
