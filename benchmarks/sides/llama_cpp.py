"""Decoding with llama.cpp, timed by its own `llama-batched-bench`. That tool skips sampling, in llama.cpp's favour."""

import json
import os
import resource
import subprocess

from ..work import Groups
from .turns import Turns

WARM_UP_TOKENS = 16
"""The program first decodes this many, whatever it is asked to time."""


def run(turns: Turns, program: str, model_file: str, groups: Groups, steps: int, options: list[str]) -> None:
    command = [
        program,
        *("--model", model_file, "--output-format", "jsonl", "--gpu-layers", "0"),
        *("--threads", str(len(os.sched_getaffinity(0)))),
        *("--ctx-size", str(max(WARM_UP_TOKENS, groups.prompts * (groups.prompt_tokens + groups.reply_tokens)))),
        *("-npl", str(groups.prompts), "-npp", str(groups.prompt_tokens), "-ntg", str(groups.reply_tokens)),
        *options,
    ]
    for _ in turns.over(range(steps)):
        done = subprocess.run(command, capture_output=True, text=True)
        lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            raise RuntimeError(f"{program} gave no result:\n{done.stderr[-2000:]}")
        result = json.loads(lines[-1])
        peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        turns.report({"batch_seconds": result["t_tg"], "batch_tokens": result["pl"] * result["tg"], "peak_bytes": peak})
