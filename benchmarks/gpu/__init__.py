"""The CUDA path in one command: checks, the promises and speed, in stages that each write their results as they go."""

import sys
from pathlib import Path

# A bare checkout is enough: nothing of Tinsmith has to be installed.
sys.path[:0] = [str(Path(__file__).parents[2] / folder) for folder in ("worker", "sdk")]
