"""Keeps the best candidate that `tinsmith optimize` has found, and writes the files that record it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...envs import Briefing
from .journal import Journal


@dataclass(frozen=True)
class Candidate:
    model: str
    briefing: Briefing

    def briefed(self, **changes: Any) -> "Candidate":
        return Candidate(self.model, replace(self.briefing, **changes))


class Selector:
    """The files always hold the best so far, so they can be used while a search goes on."""

    def __init__(self, journal: Journal, score: Callable[[Candidate], float], say: Callable[[str], None]) -> None:
        self._journal, self._score, self._say, self._known = journal, score, say, dict[str, float]()
        self.best: Candidate
        self.best_score = float("-inf")

    def offer(self, candidate: Candidate, change: str, **more: Any) -> bool:
        """Score the candidate, and keep it only if it is strictly better than the best. Returns whether it was kept."""
        if (key := repr(candidate)) not in self._known:
            self._known[key] = self._score(candidate)
        if kept := (score := self._known[key]) > self.best_score + 1e-9:
            self.best, self.best_score = candidate, score
        is_new = self._journal.log({"change": change, "model": candidate.model, "score": score, "kept": kept, **more})
        if kept and is_new:
            self._save(candidate.briefing)
        self._say(f"{change}: selection score {score:.4g}, {'kept' if kept else 'rejected'}")
        return kept

    def _save(self, briefing: Briefing) -> None:
        for nearest in filter(None, (briefing.passages, briefing.memories)):
            nearest.index.write(self._journal.path)
        self._journal.write("best_skill.md", briefing.skill + "\n")
        self._journal.write("best_briefing.json", briefing.as_json())
