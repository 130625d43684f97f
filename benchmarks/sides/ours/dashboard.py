"""A full service as a browser sees it, and RL steps with and without one watching."""

import math
import random
import time
from contextlib import suppress
from pathlib import Path

import psutil
from playwright.sync_api import Browser, StorageState

import tinsmith
from tinsmith.v1.logs_pb2 import LogMetricsRequest, Metric

from ...browser import chromium, sign_in
from ...work import Groups, Reading, Tokens
from ..turns import Turns
from .stack import Stack, stack_for
from .steps import rl_step

SHORT_CURVES, SHORT_POINTS, ROLLOUTS = 20, 100, 64
SWEPT, SETTINGS = 4, 30
SETTLE_SECONDS = 1.5
"""Chromium goes on working for a moment after it starts, and after it opens a page."""
_DRAWN = """[...document.querySelectorAll("figure")].every(
    (figure) => figure.getBoundingClientRect().top > innerHeight || figure.querySelector("canvas"))"""


def run(turns: Turns, model: str, runs: int, points: int, groups: Groups, steps: list[list[Tokens]]) -> None:
    stack = stack_for(model)
    with stack.tenant("others") as others:
        for number in range(runs - 2):
            _swept_run(others, model, number)
    twin, trainer = (_long_run(stack, points) for _ in range(2))
    own = f"/runs/{trainer.model_id}"
    pages = {
        "overview": "/",
        "runs": "/runs",
        "sorted": "/runs?sort=eval/loss",
        "search": "/runs?search=sweep+9&state=finished",
        "run": own,
        "rollouts": f"{own}/rollouts",
        "overlay": f"/compare?run={trainer.model_id}&run={twin.model_id}",
        **{name: f"/{name}" for name in ("failures", "jobs", "playground")},
        **{name: f"/admin/{name}" for name in ("usage", "tenants", "keys", "audit")},
    }
    watched = ["nothing", "overview", "run"]
    for turn, prompts in enumerate(turns.over(steps)):
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            sign_in(page, stack.service.http_url, stack.service.key)
            page.goto("about:blank")
            cookies = page.context.storage_state()
            time.sleep(SETTLE_SECONDS)
            reading = {
                f"load_{name}": _load(browser, cookies, stack.service.http_url + path) for name, path in pages.items()
            }
            for place in range(len(watched)):
                name = watched[(turn + place) % len(watched)]  # Rotate the order from turn to turn.
                page.goto(stack.service.http_url + pages[name] if name in pages else "about:blank")
                page.wait_for_function(f"() => {_DRAWN}")
                time.sleep(SETTLE_SECONDS)
                own_prompts = prompts[place * groups.prompts : (place + 1) * groups.prompts]
                measured = _step(stack, trainer, own_prompts, groups, points + turn * len(watched) + place)
                reading |= {f"{figure}_{name}": value for figure, value in measured.items()}
        turns.report(reading)


def _swept_run(client: tinsmith.ServiceClient, model: str, number: int) -> None:
    """A finished run with as much of a record as a recipe leaves."""
    trainer, sweep = client.create_lora_training_client(model), f"sweep-{number // SWEPT}"
    settings = {f"setting_{each}": each for each in range(SETTINGS)} | {"learning_rate": 10.0 ** -(number % SWEPT)}
    with trainer.record(f"{sweep}-{number % SWEPT}", sweep=sweep, settings=settings, planned_steps=1):
        trainer.log_metrics(1, dict.fromkeys(("loss", "eval/loss", "eval/accuracy"), random.Random(number).random()))


def _long_run(stack: Stack, points: int) -> tinsmith.TrainingClient:
    trainer, chance = stack.new_run(), random.Random(0)
    with stack.service.client() as client:
        connection = client._connection  # The SDK logs a step at a time, which would take minutes.
        for start in range(0, points, 1000):
            steps = range(start, min(start + 1000, points))
            curve = [Metric(name="loss", step=at, value=math.exp(-at / points) + chance.gauss(0, 0.1)) for at in steps]
            connection.call(connection.stub.LogMetrics, LogMetricsRequest(run_id=trainer.model_id, metrics=curve))
    for step in range(SHORT_POINTS):
        trainer.log_metrics(step, {f"other/{number}": chance.random() for number in range(SHORT_CURVES)}).result()
    segments = [("context", "A question. " * 50), ("action", "An answer. " * 100)]
    trainer.log_rollouts(
        0, [tinsmith.Rollout(segments, chance.random(), group=str(n // 8)) for n in range(ROLLOUTS)]
    ).result()
    return trainer


def _load(browser: Browser, cookies: StorageState, url: str) -> float:
    """Returns the seconds to load a page with an empty cache, until every visible chart is drawn."""
    with browser.new_context(storage_state=cookies, viewport={"width": 1440, "height": 900}) as context:
        page, start = context.new_page(), time.monotonic()
        response = page.goto(url)
        if response is None or not response.ok or page.url != url:
            raise RuntimeError(f"{url} did not load")
        page.wait_for_function(f"() => {_DRAWN}")
        return time.monotonic() - start


def _step(
    stack: Stack, trainer: tinsmith.TrainingClient, prompts: list[Tokens], groups: Groups, number: int
) -> Reading:
    waited, before, step = _seconds_without_core(stack), _cpu_seconds(stack), rl_step(trainer, prompts, groups)
    spent = sum(seconds - before.get(pid, 0) for pid, seconds in _cpu_seconds(stack).items())
    waited = _seconds_without_core(stack) - waited
    trainer.log_metrics(number, {"loss": step.counts["loss"]}).result()
    tokens = step.counts["generated_tokens"]
    return {"seconds": step.end - step.start, "cpu_seconds": spent, "waited_seconds": waited, "tokens": tokens}


def _seconds_without_core(stack: Stack) -> float:
    """How long the worker's threads were ready to run while others had the cores, by the kernel's count."""
    return (
        sum(int(file.read_text().split()[1]) for file in Path(f"/proc/{stack.worker}/task").glob("*/schedstat")) / 1e9
    )


def _cpu_seconds(stack: Stack) -> dict[int, float]:
    """The CPU seconds of the API and the browser, which are all of this process's children except the worker."""
    found, worker = {}, stack.worker
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.pid != worker:
                found[child.pid] = sum(child.cpu_times()[:2])
    return found
