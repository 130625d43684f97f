"""A model with three Gated DeltaNet layers to each of attention."""

from ..models import QWEN3_5_9B
from ..ours import measure_alone
from ..report import Report


def run(report: Report) -> None:
    measure_alone(report, QWEN3_5_9B)
