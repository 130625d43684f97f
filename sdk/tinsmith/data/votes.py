"""Several raters' votes or rankings: pairs by majority, and how far the raters can be trusted."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from ..chat import Message, Tool
from ..protocol.wire import show
from .conversations import PROMPT_COLUMNS, Cells
from .files import DataError
from .problems import Problems
from .reading import read_records
from .records import Columns, Record, ignored

_FIRST, _SECOND = ("response_a", "a"), ("response_b", "b")
_RATERS, _CHOICES = ("rater", "annotator"), ("choice", "winner")
COLUMNS = PROMPT_COLUMNS | {*_FIRST, *_SECOND, *_RATERS, *_CHOICES, "rater_key", "gold", "responses", "ranks"}
TIE = None
Choice = int | None
"""The index of the better reply, or `TIE`."""
_WORDS: dict[str, Choice] = {"a": 0, "response_a": 0, "b": 1, "response_b": 1, "tie": TIE}


@dataclass
class Item:
    prompt: list[Message]
    replies: tuple[str, str]
    """Sorted by hash, since raters may have seen the replies in either order."""
    tools: Sequence[Tool] = ()
    votes: dict[str, Choice] = field(default_factory=dict)
    gold: list[Choice] = field(default_factory=list)
    """The known answer of a calibration item, or empty."""

    def majority(self, raters: Iterable[str]) -> Choice:
        """A reply needs more than half of the votes, those for a tie included."""
        counts = Counter(self.votes[rater] for rater in self.votes.keys() & set(raters))
        return next((side for side in (0, 1) if 2 * counts[side] > counts.total()), TIE)

    def longer(self) -> Choice:
        first, second = map(len, self.replies)
        return TIE if first == second else int(second > first)


def read_votes(path: Path, columns: Columns | None = None, encoding: str | None = None) -> list[Item]:
    items: dict[tuple[str, str, str], Item] = {}
    problems, names = Problems(), dict[str, str]()
    for record in read_records(path, COLUMNS, columns, encoding):
        try:
            cells = Cells(record.without(ignored(columns)))
            if not (prompt := cells.prompt()):
                raise record.error("prompt", f"is missing or empty; the row has {', '.join(record.fields)}")
            tools = cells.tools()
            rater = _rater(record, names)
            for shown, choice, gold in _comparisons(record):
                key = json.dumps([prompt, tools], sort_keys=True)
                swapped = _hash(shown[0], prompt) > _hash(shown[1], prompt)
                replies = (shown[1], shown[0]) if swapped else shown
                item = items.setdefault((key, *replies), Item(prompt, replies, tools))
                choice, *gold = (side if side is TIE else side ^ swapped for side in (choice, *gold))
                if item.votes.setdefault(rater, choice) != choice:
                    raise record.error("choice", f"contradicts an earlier vote of {show(rater)} on the same replies")
                if item.gold and gold and gold != item.gold:
                    raise record.error("gold", "contradicts an earlier row with the same replies")
                item.gold = item.gold or gold
        except DataError as error:
            problems.add(error.message)
    problems.require_none()
    return list(items.values())


def _rater(record: Record, names: dict[str, str]) -> str:
    """The name that stands for the row's rater. `names` has the one given to each `rater_key` so far."""
    name = record.text(record.find(*_RATERS) or "rater").strip().casefold()
    if not record.find("rater_key"):
        return name
    if (key := record.text("rater_key").strip()) not in names:
        names[key] = f"{name} ({key})" if name in names.values() else name
    return names[key]


def _comparisons(record: Record) -> Iterator[tuple[tuple[str, str], Choice, list[Choice]]]:
    if not record.find("responses"):
        first, second = (record.text(record.find(*names) or names[0]) for names in (_FIRST, _SECOND))
        if first == second:
            raise record.error("response_b", "is the same text as response_a")
        gold = [_choice(record, "gold")] if record.find("gold") else []
        yield (first, second), _choice(record, record.find(*_CHOICES) or "choice"), gold
        return
    replies = record.structure("responses")
    if not isinstance(replies, list) or len(replies) < 2:
        raise record.error("responses", f"is {show(replies)}; it must list at least 2 replies")
    texts = [record.as_text(reply, f"responses[{index}]") for index, reply in enumerate(replies)]
    if len(set(texts)) < len(texts):
        raise record.error("responses", "has the same text twice")
    ranks = _ranks(record, "ranks", len(texts))
    known = [_ranks(record, "gold", len(texts))] if record.find("gold") else []
    for a, b in combinations(range(len(texts)), 2):
        choice, *gold = (TIE if each[a] == each[b] else int(each[b] < each[a]) for each in (ranks, *known))
        yield (texts[a], texts[b]), choice, gold


def _choice(record: Record, name: str) -> Choice:
    if (word := record.text(name).strip().lower()) not in _WORDS:
        raise record.error(name, f"is {show(word)}; it must be a, b or tie")
    return _WORDS[word]


def _ranks(record: Record, name: str, count: int) -> list[int]:
    ranks = record.structure(name) if record.find(name) else None
    if not (isinstance(ranks, list) and len(ranks) == count and all(type(rank) is int and rank > 0 for rank in ranks)):
        raise record.error(name, f"is {show(ranks)}; it must give each of the {count} responses its place, from 1")
    return ranks


def _hash(reply: str, prompt: list[Message]) -> bytes:
    return hashlib.sha256((prompt[-1]["content"] + reply).encode()).digest()


def krippendorff_alpha(units: Iterable[Sequence[object]]) -> float | None:
    """For nominal values. None if no unit has two, or all are the same."""
    counted = [Counter(values) for values in units if len(values) > 1]
    overall = sum(counted, Counter[object]())

    def disagreeing(counts: Counter[object]) -> float:
        return (counts.total() ** 2 - sum(count**2 for count in counts.values())) / (counts.total() - 1)

    return 1 - sum(map(disagreeing, counted)) / disagreeing(overall) if len(overall) > 1 else None


def aggregate(items: Sequence[Item], min_accuracy: float = 0) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The pairs, and a report. Calibration items give no pairs."""
    seen: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        for rater in item.votes:
            seen[rater].append(item)
    raters = {rater: _describe(rater, seen[rater], min_accuracy) for rater in sorted(seen)}
    trusted = {rater for rater, about in raters.items() if about["used"]}
    rated = [item for item in items if not item.gold]
    decided = [(item, side) for item in rated if (side := item.majority(trusted)) is not TIE]
    pairs = []
    for item, side in decided:
        votes = [choice for rater, choice in item.votes.items() if rater in trusted]
        replies = {"chosen": item.replies[side], "rejected": item.replies[1 - side]}
        asked = {"prompt": item.prompt} | ({"tools": item.tools} if item.tools else {})
        pairs.append({**asked, **replies, "votes": votes.count(side), "raters": len(votes)})
    return pairs, {
        "comparisons": len(rated),
        "pairs": len(pairs),
        "without_majority": len(rated) - len(pairs),
        "calibration_items": len(items) - len(rated),
        "alpha": krippendorff_alpha([c for rater, c in item.votes.items() if rater in trusted] for item in rated),
        "longer_wins": _longer_wins(decided),
        "raters": raters,
    }


def _describe(rater: str, items: Sequence[Item], min_accuracy: float) -> dict[str, Any]:
    right = [item.votes[rater] == item.gold[0] for item in items if item.gold]
    accuracy = _share(right)
    return {
        "votes": len(items),
        "calibration_votes": len(right),
        "accuracy": accuracy,
        "longer_wins": _longer_wins([(item, item.votes[rater]) for item in items if not item.gold]),
        "used": accuracy is None or accuracy >= min_accuracy,
    }


def _longer_wins(choices: Sequence[tuple[Item, Choice]]) -> float | None:
    return _share([side == item.longer() for item, side in choices if TIE not in (side, item.longer())])


def _share(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None
