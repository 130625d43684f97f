"""Decoding with llama.cpp, timed by its own `llama-batched-bench`. That tool skips sampling, in llama.cpp's favour."""

import json
import os
import re
import resource
import subprocess

from ..work import Groups
from .turns import Turns

WARM_UP_TOKENS = 16
"""The program first decodes this many, whatever it is asked to time."""
ATTEMPTS = 20
"""The program can exit with 0 before its log's thread has printed the result. On busy cores, a third of its runs do."""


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
        result = _result(command)
        peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        turns.report({"batch_seconds": result["t_tg"], "batch_tokens": result["pl"] * result["tg"], "peak_bytes": peak})


def _result(command: list[str]) -> dict[str, float]:
    for _ in range(ATTEMPTS):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            break
        if printed := re.search(r"^\{.*\}$", done.stdout, re.MULTILINE):
            return dict(json.loads(printed[0]))
    raise RuntimeError(f"{command[0]} ended with exit code {done.returncode} and no result:\n{done.stderr[-2000:]}")
