"""`tinsmith optimize`: improve a frozen model's prompt, keeping only changes that raise the selection score."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import tinsmith
from tinsmith.data.files import read_text
from tinsmith.envs import Briefing, Task, Trajectory, open_policy
from tinsmith.envs.session import EnvError
from tinsmith.envs.trajectory import flatten
from tinsmith.models import open_model
from tinsmith.protocol.wire import show
from tinsmith.recipes.agents import edits
from tinsmith.recipes.agents.evaluate import Evaluation
from tinsmith.recipes.agents.gym import POLICY, Gym, GymConfig, require_a_turn
from tinsmith.recipes.agents.journal import Journal
from tinsmith.recipes.agents.library import Library, LibrarySettings
from tinsmith.recipes.agents.proposers import Evidence, Examples, Proposer, Reflection
from tinsmith.recipes.agents.scores import compare, summarise
from tinsmith.recipes.agents.selection import Candidate, Selector
from tinsmith.recipes.parts import option
from tinsmith.recipes.parts.report import Report
from tinsmith.retrieval.corpus import Section, read_corpus


@dataclass(frozen=True, kw_only=True)
class OptimizeConfig(LibrarySettings, GymConfig):
    model: str = option(about=POLICY)
    out: Path = option(about="For best_briefing.json and the record. The same command resumes.", free=True)
    steps: int = option(6, "Rounds of rollouts and edits.")
    batch_size: int = option(16, "Training tasks in a step.", low=1)
    samples: int = option(4, "Episodes of each.", low=1)
    temperature: float = option(1.0, "Of those. Selection and test are greedy.")
    selection_tasks: int = option(48, "On which every change is scored.", low=1)
    test_tasks: int = option(200, "Played once, at the end.", low=1)
    metric: Literal["success", "reward"] = option("success", "What must rise.")
    proposer: str | None = option(None, f"{POLICY} Default: the best rollouts become worked examples.")
    vary_system_prompt: bool = option(False, "Let --proposer edit it.")
    vary_tools: bool = option(False, "Let --proposer edit the descriptions of tools, or of the action's fields.")
    max_edits: int = option(4, "In the first step. 0 leaves the skill as it is.")
    min_edits: int = option(2, "In the last.", low=1)
    max_edit_chars: int = option(800, "Of one edit.", low=1)
    max_skill_chars: int = option(8000, "Of the skill, and of each other text.", low=1)
    document: tuple[Path, ...] = option((), "A reference that goes into the context if it raises the score.")
    other_model: tuple[str, ...] = option((), "One to choose in place of --model, if it scores higher.")
    token_cost: tuple[str, ...] = option((), "[MODEL=]COST is taken off the score for 1,000 tokens of an episode.")


@dataclass(frozen=True)
class Optimized:
    model: str
    selection_before: float
    selection_after: float
    test: Evaluation
    """The test scores of the best candidate, compared with those of the starting one."""


def optimize(
    config: OptimizeConfig, service: tinsmith.ServiceClient | None, proposer: Proposer | None = None
) -> Optimized:
    """Runs the search, or what remains of the one in `config.out`."""
    if (config.vary_system_prompt or config.vary_tools) and not (proposer or config.proposer):
        raise tinsmith.BadRequestError("worked examples go into the skill alone; to vary other texts, give --proposer")
    documents = {str(path): read_text(path, config.encoding) for path in config.document}
    corpus = read_corpus([str(path) for path in config.corpus], config.columns, config.encoding, skip=config.out)
    skill = Briefing.read(config.skill) if config.skill else Briefing()
    digests = {"skill": skill.digest(), "document": _digest(documents), "corpus": _digest(corpus)}

    with closing(Journal(config, digests | config.template_digests())) as journal:
        found = journal.once("search", lambda: _Search(config, service, journal, documents, corpus).run(proposer))
        first, last = ([[episode] for episode in journal.episodes(name)] for name in found["tests"])
        tested = Evaluation(summarise(last), summarise(first), compare(last, first))
        result = Optimized(found["model"], found["before"], found["after"], tested)
        journal.write("report.json", asdict(result))
    return result


class _Search:
    """Whatever takes time or chance goes through the journal, so a resumed search retraces its way at once."""

    def __init__(
        self,
        config: OptimizeConfig,
        service: tinsmith.ServiceClient | None,
        journal: Journal,
        documents: Mapping[str, str],
        corpus: Sequence[Section],
    ) -> None:
        self._config, self._service, self._journal, self._documents = config, service, journal, documents
        self._costs, self._gym, self._say = _costs(config), Gym(config), Report("optimize").say
        self._policies = {name: open_policy(service, name, config.renderer) for name in self._costs}
        self._selection = self._gym.tasks.first("selection", config.selection_tasks, config.difficulty)
        self._test = self._gym.tasks.first("test", config.test_tasks, config.difficulty)
        given, self._adapter = self._gym.briefing, self._gym.arena.adapter
        self._library = Library(config, given, corpus, self._say)
        tools = {**(self._adapter.descriptions() if config.vary_tools else {}), **given.tool_descriptions}
        self._start = Candidate(config.model, replace(self._library.start, tool_descriptions=tools))
        self._selector, self._worst = Selector(journal, self._score, self._say), math.inf
        self._sound: dict[str, list[Task]] = {}
        """For each candidate, the selection tasks that it played without a fault."""

    def run(self, proposer: Proposer | None) -> dict[str, Any]:
        config, selector, rejected = self._config, self._selector, list[edits.Edit]()
        if config.proposer:
            proposer = Reflection(open_model(self._service, config.proposer), config.seed)
        selector.offer(self._start, "the start")
        before = selector.best_score
        self._choose()
        for step in range(1, config.steps + 1):
            rejected += self._step(step, proposer or Examples(self._adapter), rejected)
        if config.memory:
            self._library.index_memories()
        self._choose()  # A skill can make a document needless, or a cheaper model good enough.

        tests = ["test-start", "test-start" if selector.best == self._start else "test-best"]
        for name, candidate in zip(tests, (self._start, selector.best), strict=True):
            self._journal.play_once(name, partial(self._play, candidate, self._test))
        return {"model": selector.best.model, "before": before, "after": selector.best_score, "tests": tests}

    def _step(self, step: int, proposer: Proposer, rejected: Sequence[edits.Edit]) -> list[edits.Edit]:
        """Play training tasks, and offer edits. Returns those that were rejected."""
        config, best, first = self._config, self._selector.best, (step - 1) * self._config.batch_size
        tasks = [self._gym.tasks.at("train", first + place, config.difficulty) for place in range(config.batch_size)]
        played = self._journal.play_once(
            f"step-{step}", lambda: self._play(best, tasks, config.samples, config.temperature, step)
        )
        episodes = [episode for episode in played if episode.turns and not episode.broke]
        self._library.remember(episodes, self._adapter)

        budget = edits.budget(step, config.steps, config.max_edits, config.min_edits)
        evidence = Evidence(step, _editable(config, best.briefing), episodes, rejected, budget)
        proposed = self._journal.once(
            f"edits-{step}", lambda: list(map(asdict, proposer.propose(evidence))) if budget else []
        )
        briefing, made = _edited(config, best.briefing, [edits.Edit(**edit) for edit in proposed], evidence)
        if not made:
            self._say(f"step {step}: no new edit within the bounds, from {sum(e.success for e in episodes)} successes")
            return []
        kept = self._selector.offer(Candidate(best.model, briefing), f"step {step}", edits=list(map(asdict, made)))
        return [] if kept else made

    def _choose(self) -> None:
        """Try each document, each count of passages and of memories, and each model."""
        selector = self._selector
        for name, text in self._documents.items():
            had = selector.best.briefing.documents
            toggled = {other: had[other] for other in had if other != name} if name in had else {**had, name: text}
            selector.offer(selector.best.briefed(documents=toggled), f"{'without' if name in had else 'with'} {name}")
        for kind, nearest in self._library.choices():
            if (candidate := selector.best.briefed(**{kind: nearest})) != selector.best:
                selector.offer(candidate, f"{kind} {nearest.count if nearest else 0}")
        for model in [model for model in self._policies if model != selector.best.model]:
            selector.offer(Candidate(model, selector.best.briefing), f"the model {model}")

    def _score(self, candidate: Candidate) -> float:
        """The mean selection score.

        A crashed, timed-out or turnless episode gets the worst value so far. Otherwise failing could save token costs.
        """
        name = f"selection-{_digest((candidate.model, candidate.briefing.digest()))}"
        values, lost = self._journal.once(name, lambda: self._play_selection(candidate))
        self._sound[repr(candidate)] = [task for task, own in zip(self._selection, lost, strict=True) if not own]
        self._worst = min(self._worst, *values)
        return fmean(self._worst if own else value for value, own in zip(values, lost, strict=True))

    def _play_selection(self, candidate: Candidate) -> tuple[list[float], list[bool]]:
        episodes, cost = self._play(candidate, self._selection), self._costs[candidate.model]
        if candidate is self._start:
            require_a_turn(episodes)
        if any(lost := [episode.broke or not episode.turns for episode in episodes]):
            self._say(f"{sum(lost)} selection episodes did not end: {episodes[lost.index(True)].error}", warning=True)
        return [getattr(e, self._config.metric) - cost * e.used_tokens / 1000 for e in episodes], lost

    def _play(
        self, candidate: Candidate, tasks: Sequence[Task], samples: int = 1, temperature: float = 0, round: int = 0
    ) -> list[Trajectory]:
        policy = self._policies[candidate.model]
        episodes = flatten(self._gym.play(policy, tasks, samples, temperature, round, candidate.briefing))
        if any(episode.broke for episode in episodes):
            self._require_no_outage()
        return episodes

    def _require_no_outage(self) -> None:
        """Stop if the environment or an endpoint has gone. The journal would otherwise blame a candidate for good."""
        self._gym.arena.check(self._gym.tasks.at("train", 0, self._config.difficulty))
        if self._sound and (tasks := self._sound[repr(best := self._selector.best)][:3]):
            again = flatten(self._gym.play(self._policies[best.model], tasks, briefing=best.briefing))
            if all(episode.broke for episode in again):
                raise EnvError(f"episodes that worked now break: {again[0].error}; the same command resumes")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _editable(config: OptimizeConfig, briefing: Briefing) -> dict[str, str]:
    varied = {edits.SKILL: True, edits.SYSTEM_PROMPT: config.vary_system_prompt}
    return {target: text for target, text in edits.texts_of(briefing).items() if varied.get(target, config.vary_tools)}


def _edited(
    config: OptimizeConfig, briefing: Briefing, proposed: Sequence[edits.Edit], evidence: Evidence
) -> tuple[Briefing, list[edits.Edit]]:
    """Returns the new briefing and the edits made: the first that are new, within bounds, and change something."""
    made: list[edits.Edit] = []
    for edit in proposed:
        size = max(len(edit.text), len(edit.anchor))
        if edit.target not in evidence.texts or size > config.max_edit_chars or edit in (*made, *evidence.rejected):
            continue
        changed = edits.apply(briefing, edit)
        old, new = (edits.texts_of(each)[edit.target] for each in (briefing, changed))
        if len(made) < evidence.budget and new != old.strip() and len(new) <= max(config.max_skill_chars, len(old)):
            briefing, made = changed, [*made, edit]
    return briefing, made


def _costs(config: OptimizeConfig) -> dict[str, float]:
    """The token cost of each candidate model, parsed from `token_cost`."""
    models, given = [config.model, *config.other_model], dict[str, float]()
    for text in config.token_cost:
        model, _, number = text.rpartition("=")
        try:
            given[model] = float(number)
        except ValueError:
            given[model] = math.nan
        if not 0 <= given[model] < math.inf or model not in ("", *models):
            raise tinsmith.BadRequestError(f"token_cost is {show(text)}; give a number, or MODEL=NUMBER of a candidate")
    return {model: given.get(model, given.get("", 0)) for model in models}
