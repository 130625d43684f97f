"""`python -m benchmarks.gpu`"""

import argparse
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from tinsmith_worker.host.process import importing_torch

STAGES = ("checks", "promises", "dense", "rollouts", "hybrid", "moe", "memory")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=sys.modules[__package__].__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {', '.join(STAGES)}")
    parser.add_argument("--toy", action="store_true", help="run on the CPU at a tiny size, to test this command")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {', '.join(sorted(unknown))}; the stages are {', '.join(STAGES)}")
    if len(stages := arguments.stages or STAGES) == 1:
        return run_stage(stages[0], arguments.toy, arguments.out)
    # A process for each, so that it has all the memory, and a fault of the GPU costs only that stage.
    command = [sys.executable, "-m", __package__, f"--out={arguments.out}", *["--toy"] * arguments.toy]
    failed = []
    for stage in stages:
        if (code := subprocess.run([*command, stage], check=False).returncode) == 2:
            return code
        failed += [stage] * bool(code)
    print(f"\nThese stages failed: {', '.join(failed)}" if failed else "\nAll stages passed.")
    return 1 if failed else 0


def run_stage(name: str, toy: bool, folder: Path) -> int:
    with importing_torch("cuda"):  # As a worker does, with its allocator's settings.
        import torch

        from .report import Report

        stage = import_module(f".stages.{name}", __package__)
    if not (toy or torch.cuda.is_available()):
        print("There is no CUDA device. With --toy, this command runs on the CPU.", file=sys.stderr)
        return 2
    report = Report(name, toy, folder)
    with report.attempt(name):
        stage.run(report)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
