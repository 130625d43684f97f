"""A frozen model that scores a student's replies, after a prompt of its own."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

import tinsmith

from ...chat import Rendered
from ...data.progress import watched
from ...data.rows import Row, render_row
from ...models import is_endpoint, open_sampler
from .hints import Hints
from .run import Run

NO_TOKEN = -1
_THROUGH_TEXT = "Write its replies with tinsmith data generate, and train on those with tinsmith train sft"
_SCORING = tinsmith.SamplingParams(max_tokens=0)


class Likeliest(NamedTuple):
    """K tokens at each of a reply's R positions."""

    tokens_RK: np.ndarray
    logprobs_RK: np.ndarray


class Teacher:
    def __init__(self, run: Run, name: str, hints: Hints, room: int) -> None:
        """It keeps its own chat template, with which it was trained. `room` tokens must fit after each row."""
        if is_endpoint(name):
            raise tinsmith.BadRequestError(f"an endpoint cannot score the student's tokens. {_THROUGH_TEXT}")
        hints.require_column(run.files.examples)
        self.sampler, self._hints = open_sampler(run.service, name), hints
        if (tokenizer := self.sampler.get_tokenizer()).get_vocab() != run.renderer.tokenizer.get_vocab():
            raise tinsmith.BadRequestError(
                f"the teacher {name} has other tokens than the student, so their logprobs cannot be compared. "
                + _THROUGH_TEXT
            )
        self._renderer = run.config.renderer(tokenizer)
        if foreign := set(self._renderer.end_tokens) - set(run.renderer.end_tokens):
            raise tinsmith.BadRequestError(
                f"the teacher ends a reply with {self._renderer.vocabulary.decode([min(foreign)])} and the student "
                "does not, so it would unlearn how to stop. Give both one chat template with --template"
            )
        models = {model.model_name: model for model in run.service.get_server_capabilities().supported_models}
        student, own = models[run.base_model], models[self.sampler.get_base_model()]
        self.shared_tokens = min(student.vocab_size or 0, own.vocab_size or 0)
        """Models pad their vocabulary beyond the tokenizer's, each to a size of its own."""
        context, alike = own.max_context_length or 0, self._renderer.chat_format() == run.renderer.chat_format()
        if hints or not alike or context < run.length_limit + room:
            self._require_fit(run, room, context)

    def read(self, row: Row) -> list[Rendered]:
        """The row's sequences as the teacher reads them. The same tokens carry loss as in the student's."""
        theirs, matched = render_row(self._hints.told(row.example), self._renderer).sequences, []
        if row.example.kind == "prompt":
            return theirs
        candidates = iter(theirs)  # Truncation may have cut some of the student's sequences, and dropped others.
        for own in row.sequences:
            reply = _reply(own)
            if not (other := next((each for each in candidates if _reply(each)[: len(reply)] == reply), None)):
                problem = "has other tokens for the teacher; give both one --template, or --replies teacher"
                raise row.example.record.error("the reply", problem)
            matched.append(other.cut(int(np.flatnonzero(other.mask)[len(reply) - 1]) + 2))
        return matched

    def logprobs(self, sequences: Sequence[Rendered], targets: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each sequence, the logprobs of the `[R, K]` targets in place of its R tokens with loss."""
        asked = []
        for sequence, tokens_RK in zip(sequences, targets, strict=True):
            tokens_TK = np.full((len(sequence.mask), tokens_RK.shape[1]), NO_TOKEN)
            tokens_TK[sequence.mask > 0] = tokens_RK
            asked.append(self.sampler.sample(sequence.tokens, 1, _SCORING, target_prompt_logprobs=tokens_TK))
        found = (future.result().target_prompt_logprobs for future in asked)
        return [own.to_numpy()[each.mask > 0] for own, each in zip(found, sequences, strict=True) if own is not None]

    def likeliest(self, sequences: Sequence[Rendered], count: int) -> list[Likeliest]:
        """For each sequence, the teacher's choices in place of its tokens with loss."""
        asked = [
            self.sampler.sample(
                each.tokens, 1, _SCORING, topk_prompt_logprobs=count, prompt_logprobs_last_n=each.scored_tail
            )
            for each in sequences
        ]
        found = (future.result().topk_prompt_logprobs or [] for future in asked)
        return [
            self._of([rows[place + 1] or [] for place in np.flatnonzero(each.mask)])
            for rows, each in zip(found, sequences, strict=True)
        ]

    def choices(self, sample: tinsmith.SampledSequence, with_own: bool) -> Likeliest:
        """A sample's top-k. `with_own` adds its own tokens as a last column."""
        rows = zip(sample.topk_logprobs or [], zip(sample.tokens, sample.logprobs, strict=True), strict=True)
        return self._of([[*top, own] if with_own else top for top, own in rows])

    def _of(self, rows: Sequence[Sequence[tuple[int, float]]]) -> Likeliest:
        """A token that only one model has is replaced by `NO_TOKEN`, without probability."""
        tokens_RK, logprobs_RK = np.moveaxis(np.array(rows, np.float64), 2, 0)
        shared_RK = tokens_RK < self.shared_tokens
        return Likeliest(np.where(shared_RK, tokens_RK, NO_TOKEN).astype(int), np.where(shared_RK, logprobs_RK, -100))

    def _require_fit(self, run: Run, room: int, context: int) -> None:
        """Check the rows that are still to come, so that none can end the run halfway."""
        size, rows = run.config.batch_size, run.rows
        coming = range(run.step * size, run.total_steps * size)[: 2 * len(rows.train)]  # That covers a whole epoch.
        for row in chain(rows.held_out, map(rows.at, watched(coming, "rendering the teacher's prompts"))):
            if (length := max(len(own.tokens) for own in self.read(row)) + room) > context:
                problem = f"needs {length} tokens of the teacher's context, which has {context}"
                raise row.example.record.error("the row", f"{problem}; lower --max-length, or tell the teacher less")


def _reply(sequence: Rendered) -> list[int]:
    return [token for token, counts in zip(sequence.tokens[1:], sequence.mask, strict=True) if counts]
