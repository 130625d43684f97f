"""How much of a teacher's lead distillation passes on.

python -m benchmarks.distillation tools OUT
python -m benchmarks.distillation skill OUT

Both need a running service. `tools` also needs its `--teacher` there, and `skill` needs `tinsmith env serve terminal`.
Each prints the scores of the student before, of the teacher, and of the student after. The same command resumes.
"""

import json
import runpy
from collections.abc import Iterable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import tinsmith
from tinsmith.recipes import distill, generate, sft
from tinsmith.recipes.agents import optimize, prompts
from tinsmith.recipes.agents.evaluate import EvalConfig, evaluate

STUDENT, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
MAKE_LOGS = Path(__file__).parents[1] / "examples/tools/make_logs.py"
CALL_TOKENS = 64


def calls() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The example's training and test logs, each up to its call."""
    with TemporaryDirectory() as folder, chdir(folder):
        runpy.run_path(str(MAKE_LOGS))
        logs, requests = (Path(name).read_text("utf-8").splitlines() for name in ("logs.jsonl", "requests.jsonl"))

    def cut(lines: list[str]) -> list[dict[str, Any]]:
        return [{"messages": row["messages"][:2], "tools": row["tools"]} for row in map(json.loads, lines)]

    return cut(logs), cut(requests)


def accuracy(service: tinsmith.ServiceClient, model: str, rows: list[dict[str, Any]]) -> float:
    """The share of rows whose greedy reply is exactly the logged call."""
    with TemporaryDirectory() as folder:
        asked: dict[str, Any] = {"max_tokens": CALL_TOKENS, "temperature": 0, "reward": ("answer",), "min_reward": 1}
        config = generate.GenerateConfig(model=model, data=rows, out=Path(folder, "right.jsonl"), **asked)
        return generate.generate(config, service)["written"] / len(rows)


def report(scored: Iterable[float], run: Path) -> None:
    before, teacher, after = scored
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    kl = [round(line["eval/teacher_kl"], 3) for line in lines if "eval/teacher_kl" in line]
    scores = {"before": before, "teacher": teacher, "after": after, "closed": (after - before) / (teacher - before)}
    click.echo(json.dumps({name: round(score, 3) for name, score in scores.items()} | {"eval/teacher_kl": kl}))


def common(command: Any) -> Any:
    command = click.argument("out", type=click.Path(file_okay=False, path_type=Path))(command)
    command = click.option("--replies", default="student", show_default=True)(command)
    command = click.option("--seed", default=0, show_default=True)(command)
    command = click.option("--steps", default=30, show_default=True)(command)
    return click.option("--model", default=STUDENT, show_default=True)(command)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@common
@click.option("--teacher", "base", default=TEACHER, show_default=True)
def tools(out: Path, base: str, **settings: Any) -> None:
    """The teacher is fine-tuned on half of the logs. The student gets the other half's requests, without calls."""
    service, (logs, tests) = tinsmith.ServiceClient(), calls()
    half, run = len(logs) // 2, out / f"{settings['replies']}-{settings['seed']}"
    tuning = sft.SftConfig(model=base, data=logs[:half], out=out / "teacher", learning_rate=1e-3, eval_share=0)
    teacher = sft.train(tuning, service).path
    requests = [row | {"messages": row["messages"][:1]} for row in logs[half:]]
    config = distill.DistillConfig(
        teacher=teacher, data=requests, out=run, max_tokens=CALL_TOKENS, group_size=1, learning_rate=1e-3, **settings
    )
    student = distill.train(config, service).path
    report((accuracy(service, model, tests) for model in (config.model, teacher, student)), run)


@main.command()
@common
@click.option("--env", default="http://127.0.0.1:8100", show_default=True)
def skill(out: Path, env: str, **settings: Any) -> None:
    """The teacher is the student with the skill that `optimize` finds."""
    service, model = tinsmith.ServiceClient(), settings["model"]
    playing: dict[str, Any] = {"env": env, "max_turns": 1, "max_tokens": 12}
    optimize.optimize(optimize.OptimizeConfig(**playing, model=model, out=out / "skill", steps=4, samples=6), service)
    if not (data := out / "prompts.jsonl").exists():
        prompts.collect(prompts.PromptsConfig(**playing, model=model, out=data, tasks=256), service)
    found, run = out / "skill/best_briefing.json", out / f"{settings['replies']}-{settings['seed']}"
    config = distill.DistillConfig(skill=found, data=data, out=run, max_tokens=12, **settings)
    sides = [(model, None), (model, found), (distill.train(config, service).path, None)]
    results = (evaluate(EvalConfig(**playing, model=model, skill=skill), service).result for model, skill in sides)
    report((result.scores["pass@1"].mean for result in results), run)


if __name__ == "__main__":
    main()
