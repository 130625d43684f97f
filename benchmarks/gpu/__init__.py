"""The CUDA path in one command: parity checks, then three workloads beside transformers and PEFT."""

import sys
from importlib.util import find_spec
from pathlib import Path

# A bare checkout is enough: the engine is a plain library, so it needs no installing.
if find_spec("tinsmith_worker") is None:
    sys.path.append(str(Path(__file__).parents[2] / "worker"))
