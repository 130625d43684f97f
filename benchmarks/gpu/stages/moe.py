"""A mixture of experts whose weights fill three quarters of an H100."""

from ..models import QWEN3_30B_A3B
from ..ours import measure_alone
from ..report import Report


def run(report: Report) -> None:
    measure_alone(report, QWEN3_30B_A3B)
