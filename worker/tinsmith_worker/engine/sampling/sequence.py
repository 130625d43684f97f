"""Samples in progress. No tensor code."""

from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..attention.cached_attention import Span
from ..errors import settle
from .constraint import Matcher
from .growing import Growing
from .jobs import Completion, SampleJob, SampleResult, TokenEvent, TopK, Weights
from .prefix_cache import SlotTable
from .recorder import Draw, Recorder


class Scores:
    """Logprobs of up to `rows` consecutive tokens, and the `k` likeliest alternatives to each."""

    def __init__(self, rows: int, k: int) -> None:
        self.logprobs: list[float] = []
        # Pages that are never written take no memory.
        self._top = TopK(np.empty((rows, k), np.int32), np.empty((rows, k), np.float32)) if k else None

    def add(self, logprob: float, top: TopK | None) -> None:
        if top and self._top:
            self._top.tokens[len(self.logprobs)], self._top.logprobs[len(self.logprobs)] = top
        self.logprobs.append(logprob)

    def top(self, rows: int | slice = slice(None)) -> TopK | None:
        return self._top and TopK(*(each[: len(self.logprobs)][rows] for each in self._top))


@dataclass
class Results:
    """The results that a job's samples have produced so far."""

    prompt: Scores
    completions: dict[int, Completion] = field(default_factory=dict)
    cached_tokens: int = 0
    targets: np.ndarray | None = None
    alternatives: TopK | None = None
    score: float | None = None
    prompt_experts: np.ndarray | None = None

    @classmethod
    def awaited_by(cls, job: SampleJob) -> "Results":
        results = cls(Scores(job.options.scored_prompt_tokens, job.options.top_prompt_logprobs))
        if job.targets is not None:
            results.targets = np.zeros(job.targets.shape, np.float32)
        if job.options.prompt_alternatives:
            shape = len(job.prompt) - 1, job.options.prompt_alternatives
            results.alternatives = TopK(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
        return results


class Sample:
    """Sample `index` of a job. Sample 0 also scores the prompt. Each sample is created when the previous one starts.

    Each row that needs logits is first expected, when its pass is launched, and then recorded, when that is read.
    """

    def __init__(self, job: SampleJob, results: Results, index: int = 0) -> None:
        self.job, self.results, self.index = job, results, index
        self.options = options = job.options
        self.lane = job.tenant, job.moving.name if job.moving else job.version
        # Moving weights are taken on admission, or a long queue would keep many versions in memory.
        self.version, self.adapter = Weights("", None) if job.moving else job.weights
        self._versions = [(0, self.version)]
        """Each version that the sample has had, with the offset of the first token that it was to draw."""
        self.steered = job.steered
        self.plain = options.temperature == 1 and not (self.steered or options.truncates)
        """Whether it draws from the model's own distribution."""
        shape = options.temperature, options.top_k, options.top_p, options.min_p, self.steered, bool(job.constraint)
        self.kind = repr((shape, options.processed_logprobs, options.top_sample_logprobs, options.record_draws))
        """Samples of one kind draw together. It is a string, since those remember their hashes."""
        self.tokens, self._growing = job.prompt, Growing(job.prompt)
        self.scores = Scores(options.max_tokens, options.top_sample_logprobs)
        self.experts: np.ndarray | None = None
        """`[max_tokens, layers, k]`: those of the row that drew each token, if they are recorded."""
        self.first_drawing_row = len(job.prompt) - 1
        self.end_row = self.first_drawing_row + max(options.max_tokens, options.score)
        self.next_row = job.first_row if index == 0 else self.first_drawing_row
        """The first position whose logits are still needed. Earlier ones may come from the cache."""
        self.read_row = self.next_row
        """The first position whose results are not recorded."""
        self.random = np.random.default_rng(np.random.SeedSequence(options.seed, spawn_key=(index,)))
        """The sample's own random stream, so that its draws depend neither on its siblings nor on the load."""
        self.noise: list[bytes] = []
        """Numbers from `random` for the next rows that draw, the earliest last."""
        self._recorder: Recorder | None = None
        self.matcher: Matcher | None = None
        """A constrained sample gets it before its first pass, and keeps it through preemption."""
        self.started = self.stopped = False
        self.reported = 0
        """How many of the sample's tokens have been passed to the job's `on_tokens`."""
        self.overtaken = 0
        """How many others were admitted while this one waited for room in the cache."""
        # These last only while the sample is running.
        self.slot_table: SlotTable | None = None
        self.computed = 0
        self.span: Span | None = None
        """Its part of the last pass. Decoding updates this in place."""
        self.memo: dict[str, Any] = {}
        self.mixed = False
        """Whether more than one version has computed its slots."""
        self.held: Any = None
        """The features of its next row, while that waits for a mask. It takes part in no pass until then."""

    @property
    def can_draw(self) -> bool:
        return self.matcher is None or isinstance(self.matcher.mask, bytes)

    @property
    def unread(self) -> bool:
        return self.read_row < self.next_row

    @property
    def finished(self) -> bool:
        return self.stopped or self.read_row >= self.end_row

    def move_on(self) -> None:
        """Take the job's latest weights, unless that would split one result between two versions.

        A prompt's scores and its first token belong together, and so do a held row's features and its logits.
        """
        version, adapter = self.job.weights
        drawn = max(0, self.next_row - self.first_drawing_row)
        if version != self.version and (drawn or not self.started) and self.held is None:
            self.version, self.adapter = version, adapter
            self._versions.append((drawn, version))
            if self.span:
                self.span.adapter, self.mixed = adapter, True

    def start(self, cached_tokens: int) -> "Sample | None":
        """Mark the sample as started, and return the job's next sample, if there is one."""
        self.started = True
        if self.index == 0:
            self.results.cached_tokens = cached_tokens
        more = self.index + 1 < self.job.count and self.options.max_tokens > 0
        return Sample(self.job, self.results, self.index + 1) if more else None

    def expect(self, index: int) -> None:
        """The next row is row `index` of a pass. Until that is read, `~index` stands in for the token that it draws."""
        if self.next_row >= self.first_drawing_row and self.options.max_tokens:
            self.tokens = self._growing.append(~index)
            if self.noise:
                self.noise.pop()
        self.next_row += 1

    def record(
        self, token: int, logprob: float, top: TopK | None, eos: Collection[int], decode: Callable[[list[int]], str]
    ) -> None:
        row, options = self.read_row, self.options
        self.read_row += 1
        if row < self.first_drawing_row:
            if row >= self.job.first_scored_row:
                self.results.prompt.add(logprob, top)
        elif options.max_tokens:
            self.scores.add(logprob, top)
            self.tokens[row + 1] = token
            if (
                token in options.stop_tokens
                or (options.stop_at_eos and token in eos)
                or (options.stop_strings and self._has_stop_string(self.tokens[: row + 2], decode))
            ):
                # This disowns the next row, if it has been launched.
                self.stopped, self.tokens, self.computed = True, self.tokens[: row + 2], row + 1
            elif self.matcher and not self.finished:
                self.matcher.advance(token)

    def record_draw(self, draw: Draw) -> None:
        """Call this before `record`, which moves on to the next mask."""
        if self.options.max_tokens:
            self._recorder = self._recorder or Recorder(self.job, draw.vocab)
            self._recorder.add(draw, self.matcher and self.matcher.mask)

    def unreported(self) -> TokenEvent | None:
        """The token that the last pass drew, if it drew one."""
        scores, offset = self.scores, self.reported
        if offset == len(scores.logprobs):
            return None
        self.reported += 1
        top, stopped = scores.top(offset), self.stopped if self.finished else None
        token, version = int(self.tokens[self.read_row]), self._version_of(offset) if self.job.moving else ""
        return TokenEvent(self.index, offset, token, scores.logprobs[offset], top, stopped, version)

    def deliver(self) -> None:
        """Record a finished sample. The job's last sample resolves its future."""
        job, results = self.job, self.results
        completion = Completion(
            self.tokens[len(job.prompt) :].copy(),  # A view would keep a copy of the prompt alive.
            np.array(self.scores.logprobs, dtype=np.float32),
            self.stopped,
            self.scores.top(),
            self._recorder.finish() if self._recorder else None,
            None if self.experts is None else self.experts[: len(self.scores.logprobs)].copy(),
            list(map(self._version_of, range(len(self.scores.logprobs)))) if job.moving else (),
        )
        # Where no tokens are asked for, the first sample stands for all.
        results.completions |= dict.fromkeys([self.index] if job.options.max_tokens else range(job.count), completion)
        if len(results.completions) == job.count:
            result = SampleResult(
                [results.completions[index] for index in range(job.count)],
                np.array(results.prompt.logprobs, dtype=np.float32),
                results.prompt.top(),
                results.cached_tokens,
                results.targets,
                results.alternatives,
                results.score,
                results.prompt_experts,
            )
            settle(job.future, result)

    def _version_of(self, offset: int) -> str:
        return self._versions[bisect_right(self._versions, offset, key=lambda each: each[0]) - 1][1]

    def _has_stop_string(self, tokens: np.ndarray, decode: Callable[[list[int]], str]) -> bool:
        stops, prompt_length = self.options.stop_strings, len(self.job.prompt)
        # A token is at least one byte, so a stop string that the last token completes lies in this tail. The tail
        # begins one token early, because some tokenizers drop a leading space.
        start = max(prompt_length, len(tokens) - max(len(stop.encode()) for stop in stops)) - 1
        # If the tail begins inside a UTF-8 character, the byte tokens after it can decode wrongly, so back up.
        for first in range(start, max(start - 4, -1), -1):
            if not (text := decode(tokens[first:].tolist())).startswith("\N{REPLACEMENT CHARACTER}"):
                break
        text = text.removeprefix(decode(tokens[first:prompt_length].tolist()))
        return any(stop in text for stop in stops)
