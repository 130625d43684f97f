"""A mixture of experts whose weights fill three quarters of an H100."""

from ..models import QWEN3_30B_A3B
from ..ours import measure_alone
from ..report import Report
from ..workloads import Work


def run(report: Report) -> None:
    ours = measure_alone(report, QWEN3_30B_A3B)
    routing = ours.engine.model.routing
    if report.toy:  # In float32 a CPU records nothing by itself.
        routing.recorded = routing.shape
    report.require(routing.recorded is not None, "the sampler does not record its experts")
    work = Work.on(QWEN3_30B_A3B, report.toy)
    for name, gap in ours.routing_gaps(work.rl_prompts(work.warm_ups + work.repeats)).items():
        report.note(f"sampler_gap with {name} routing", gap)
