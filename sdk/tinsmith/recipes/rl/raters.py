"""People as the evaluator: they compare each evaluation's replies with the first one's, in their own time."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ...data import DataError
from ...data.votes import TIE, read_votes
from ..parts import Run
from .hacking import Evaluation

MIN_RATED = 5
"""An evaluation with votes on fewer prompts counts as not yet rated."""


def ask_raters(run: Run, history: Sequence[Evaluation]) -> None:
    """Writes the pairs to vote on, each in random order."""
    (folder := run.config.out / "to-rate").mkdir(exist_ok=True)
    chance = random.Random(f"{run.config.seed} {run.step}")
    with (folder / f"step-{run.step}.jsonl").open("w", encoding="utf-8", newline="\n") as file:
        for row, *pair in zip(run.rows.held_out, history[0]["replies"], history[-1]["replies"], strict=True):
            if pair[0] != pair[1] and all(map(str.strip, pair)):
                first, second = chance.sample(pair, 2)
                asked = {"prompt": row.example.prompt} | ({"tools": row.example.tools} if row.example.tools else {})
                print(json.dumps({**asked, "response_a": first, "response_b": second}), file=file)


def count_votes(run: Run, history: Sequence[Evaluation], path: Path) -> None:
    """Sets each evaluation's `held_out` to its win rates against the first, with the votes so far."""
    history[0]["held_out"] = [0.5]
    try:
        items = read_votes(path) if path.exists() and path.stat().st_size else []
    except DataError as error:  # Someone may be in the middle of writing it.
        run.report.say(f"the votes were not read: {error}", warning=True)
        return
    by_texts = {(item.prompt[-1]["content"], frozenset(item.replies)): item for item in items}
    for evaluation in history[1:]:
        rates = []
        for row, first, reply in zip(run.rows.held_out, history[0]["replies"], evaluation["replies"], strict=True):
            if item := by_texts.get((row.example.prompt[-1]["content"], frozenset([first, reply]))):
                wins = [0.5 if side is TIE else float(item.replies[side] == reply) for side in item.votes.values()]
                rates.append(fmean(wins))
        evaluation["held_out"] = rates if len(rates) >= MIN_RATED else []
