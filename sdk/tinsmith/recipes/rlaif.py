"""Feedback from a model: replies revised against principles, and pairs labelled by a judge."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tinsmith
from tinsmith.data import DataError, Example, read_examples
from tinsmith.data.files import read_text, writing_rows
from tinsmith.data.preparing import require_fit
from tinsmith.models import ChatModel, open_model
from tinsmith.recipes.parts.config import FileSettings, option
from tinsmith.recipes.parts.judges import prefers, transcript

Verdict = dict[str, Any] | str
"""A row to write, or why there is none."""
_MODELS = "a base model, a checkpoint, or https://HOST/v1#MODEL"


@dataclass(frozen=True, kw_only=True)
class FeedbackConfig(FileSettings):
    data: Path = option(about="Prompts. Replies that the rows have are used in place of new ones.")
    out: Path = option(about="A new JSONL file of pairs.")
    principles: Path = option(about="A text file with one on each line. Each row draws one.")
    judge: str = option(about=f"Who gives the feedback: {_MODELS}.")
    model: str | None = option(None, "Who writes the replies. Default: the judge.")
    max_tokens: int = option(256, "Of a reply, a critique or a revision.", low=1)
    temperature: float = option(0.7, "Of all three.")
    seed: int = option(0, "Fixes the principles and the samples.")
    concurrency: int = option(16, "Rows in work at a time.", low=1, high=1024)


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(FeedbackConfig):
    min_confidence: float = option(0.5, "A pair needs a higher mean probability over both orders.", low=0.5, high=1)


@dataclass(frozen=True, kw_only=True)
class ReviseConfig(FeedbackConfig):
    rounds: int = option(1, "Of critique and revision, each with a principle of its own.", low=1)


class _Case:
    """One row, with a random stream of its own."""

    def __init__(self, config: FeedbackConfig, example: Example, index: int, principles: Sequence[str]) -> None:
        self._config, self._chance, self._principles = config, random.Random(f"{config.seed} {index}"), principles
        self.example, self._cut_off = example, False

    def principle(self) -> str:
        return self._chance.choice(self._principles)

    def write(self, model: ChatModel, request: str | None = None, whole: bool = True) -> str:
        """A reply to the request, or to the row's prompt."""
        messages = [{"role": "user", "content": request}] if request else self.example.prompt
        text, ended = model.write(
            messages, self._config.max_tokens, self._config.temperature, self._chance.getrandbits(63)
        )
        self._cut_off |= whole and not ended
        return text

    def flaw(self, first: str, second: str) -> str | None:
        """Why these replies make no pair, if so."""
        if self._cut_off:
            return "a reply reached max_tokens"
        return None if first and second and first != second else "the replies were empty or equal"


def judge(config: JudgeConfig, service: tinsmith.ServiceClient | None) -> dict[str, int]:
    """Labels two replies to each prompt. The judge is asked in both orders, which cancels its taste for a position."""

    def label(case: _Case, writer: ChatModel, critic: ChatModel) -> Verdict:
        example, principle = case.example, case.principle()
        pair = [example.reply or case.write(writer), example.rejected or case.write(writer)]
        if flaw := case.flaw(*pair):
            return flaw
        if (orders := prefers(critic, example.prompt, pair[0], pair[1], principle)) is None:
            return "the judge named neither reply"
        if (confidence := max(fmean(orders), 1 - fmean(orders))) <= config.min_confidence:
            return "the judge was not confident"
        chosen, rejected = pair if fmean(orders) > 0.5 else pair[::-1]
        about = {"confidence": round(confidence, 4), "orders_agree": (orders[0] > 0.5) == (orders[1] > 0.5)}
        return {"chosen": chosen, "rejected": rejected, "principles": [principle], **about}

    return _work(config, service, label)


def revise(config: ReviseConfig, service: tinsmith.ServiceClient | None) -> dict[str, int]:
    """Constitutional AI's first stage. The last revision is chosen over the first reply, so SFT and DPO read it."""

    def improve(case: _Case, writer: ChatModel, critic: ChatModel) -> Verdict:
        first = reply = case.example.reply or case.write(writer)
        principles, critiques = [], []
        for _ in range(config.rounds):
            principles.append(principle := case.principle())
            shown = f"{transcript(case.example.prompt)}\n\nReply: {reply}\n\nPrinciple: {principle}\n\n"
            critiques.append(
                case.write(critic, shown + "Say briefly where the reply falls short of the principle.", False)
            )
            request = (
                f"Critique: {critiques[-1]}\n\nRewrite the reply to follow the principle. Give only the new reply."
            )
            reply = case.write(critic, shown + request)
        if flaw := case.flaw(first, reply):
            return flaw
        return {"chosen": reply, "rejected": first, "principles": principles, "critiques": critiques}

    return _work(config, service, improve)


def _work(
    config: FeedbackConfig,
    service: tinsmith.ServiceClient | None,
    handle: Callable[[_Case, ChatModel, ChatModel], Verdict],
) -> dict[str, int]:
    """Gives the number of rows written, and of those left out for each reason."""
    principles = _principles(config.principles)
    examples = read_examples(config.data, config.columns, config.encoding)
    require_fit(examples, "prompts")
    critic = open_model(service, config.judge)
    writer, counts = open_model(service, config.model) if config.model else critic, Counter({"written": 0})
    cases = [_Case(config, example, index, principles) for index, example in enumerate(examples)]

    def attempt(case: _Case) -> Verdict:
        try:
            return handle(case, writer, critic)
        except tinsmith.BadRequestError as error:  # Such as a row that is too long, which must not cost the others.
            logging.getLogger("tinsmith").warning("%s: %s", case.example.record.where, error)
            return "a model refused the row"

    threads = ThreadPoolExecutor(config.concurrency)
    try:
        with writing_rows(config.out) as write:
            for example, verdict in zip(examples, threads.map(attempt, cases), strict=True):
                counts[f"left out, since {verdict}" if isinstance(verdict, str) else "written"] += 1
                if not isinstance(verdict, str):
                    split = {} if example.held_out is None else {"split": "test" if example.held_out else "train"}
                    origin = {"source": "model-labelled", "judge": config.judge}
                    write({"prompt": example.prompt} | verdict | split | origin)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return dict(counts)


def _principles(path: Path) -> list[str]:
    lines = [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]
    if not lines:
        raise DataError(f"{path} has no principles; write one on each line")
    return [line.removeprefix("- ") for line in lines]
