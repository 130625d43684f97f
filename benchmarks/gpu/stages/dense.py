"""Training and decoding with default settings, beside transformers and PEFT."""

from dataclasses import asdict

from ..baseline import Baseline
from ..limits import costs, measure_rates
from ..models import QWEN3_8B
from ..ours import Ours, release_memory
from ..report import Report
from ..workloads import LOSS_TOLERANCE, Work, measure

TARGETS = {
    "rl-step": ("speedup", 4.0),
    "sft": ("flop_utilisation", 0.45),
    "sft-long": ("tokens_per_second", 12473),
    "decode": ("bandwidth_utilisation", 0.6),
}
"""For an H100. The rate is the one that NeMo Automodel publishes for LoRA on Llama 3 8B."""


def run(report: Report) -> None:
    work = Work.on(QWEN3_8B, report.toy)
    report.note("rates", asdict(rates := measure_rates(work, report.device, report.dtype)))
    release_memory()
    ours = measure(Ours(report, QWEN3_8B, work), work, report, "ours")
    release_memory()
    baseline = measure(Baseline(work, report.device, report.dtype), work, report, "baseline")
    losses = ours.first_loss, baseline.first_loss
    report.require(abs(losses[0] - losses[1]) <= LOSS_TOLERANCE, f"the two sides' first losses differ: {losses}")
    for name, cost in costs(work, report.dtype.itemsize).items():
        seconds, (figure, target) = ours.seconds[name], TARGETS[name]
        figures = {
            "speedup": baseline.seconds[name] / seconds,
            "tokens_per_second": work.tokens(name) / seconds,
            "flop_utilisation": cost.flops / seconds / rates.flops_per_second,
            "bandwidth_utilisation": cost.bytes / seconds / rates.bytes_per_second,
        }
        verdict = {} if report.toy else {"target": {figure: target}, "met": figures[figure] >= target}
        report.note(name, figures | verdict)
