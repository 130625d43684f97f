"""Feedback from a model: replies revised against principles, and pairs labelled by a judge."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tinsmith
from tinsmith.chat import Message, as_text
from tinsmith.data import Data, DataError, Example, read_examples
from tinsmith.data.files import read_text
from tinsmith.data.preparing import require_fit
from tinsmith.data.unshown import unshown_columns
from tinsmith.models import MODEL_NAMES, ChatModel, open_model
from tinsmith.protocol.masking import without_secrets
from tinsmith.recipes.parts.judges import prefers, transcript
from tinsmith.recipes.parts.public import digest
from tinsmith.recipes.parts.row_by_row import GREETING, RowByRowConfig, Verdict, asked, write_each
from tinsmith.recipes.parts.settings import option


@dataclass(frozen=True, kw_only=True)
class FeedbackConfig(RowByRowConfig):
    data: Data = option(about="Prompts. Replies that the rows have are used in place of new ones.", free=True)
    principles: Path = option(about="A text file with one on each line. Each row draws one.", free=True)
    judge: str = option(about=f"Who gives the feedback: {MODEL_NAMES}.")
    model: str | None = option(None, "Who writes the replies. Default: the judge.")

    @property
    def models(self) -> list[str | None]:
        return [self.judge, self.model]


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
        self._written: list[Message] = []

    def principle(self) -> str:
        return self._chance.choice(self._principles)

    def write(self, model: ChatModel, request: str | None = None, whole: bool = True) -> str:
        """A reply to the request, or to the row's prompt."""
        config, example = self._config, self.example
        messages, tools = ([{"role": "user", "content": request}], ()) if request else (example.prompt, example.tools)
        reply, ended = model.write(messages, config.max_tokens, config.temperature, self._chance.getrandbits(63), tools)
        self._cut_off |= whole and not ended
        if request:
            return str(reply["content"])
        self._written.append(reply)
        return as_text(reply)

    def row(self, verdict: dict[str, Any]) -> dict[str, Any]:
        """A reply that came with tool calls or reasoning is written as a message again, and not as its text."""
        example = self.example
        replies = [*example.replies, *self._written]
        given = {as_text(reply): [reply] for reply in replies if as_text(reply) != reply["content"]}
        pair = {side: given.get(verdict[side], verdict[side]) for side in ("chosen", "rejected")}
        origin = {"source": "model-labelled", "judge": without_secrets(self._config.judge)}
        return asked(example) | verdict | pair | origin

    def flaw(self, first: str, second: str) -> str | None:
        """Why the two replies cannot form a pair, or None if they can."""
        if self._cut_off:
            return "a reply reached max_tokens"
        return None if first and second and first != second else "the replies were empty or equal"


def judge(config: JudgeConfig, service: tinsmith.ServiceClient | None) -> dict[str, int]:
    """Labels two replies to each prompt. The judge is asked in both orders, which cancels its position bias."""

    def label(case: _Case, writer: ChatModel, critic: ChatModel) -> Verdict:
        example, principle = case.example, case.principle()
        pair = [example.reply or case.write(writer), example.rejected or case.write(writer)]
        if flaw := case.flaw(*pair):
            return flaw
        if (orders := prefers(critic, example.prompt, pair[0], pair[1], principle, example.tools)) is None:
            return "the judge named neither reply"
        if (confidence := max(fmean(orders), 1 - fmean(orders))) <= config.min_confidence:
            return "the judge was not confident"
        chosen, rejected = pair if fmean(orders) > 0.5 else pair[::-1]
        about = {"confidence": round(confidence, 4), "orders_agree": (orders[0] > 0.5) == (orders[1] > 0.5)}
        return {"chosen": chosen, "rejected": rejected, "principles": [principle], **about}

    return _work(config, service, "judge", label)


def revise(config: ReviseConfig, service: tinsmith.ServiceClient | None) -> dict[str, int]:
    """Constitutional AI's first stage.

    Each row has the last revision as `chosen` and the first reply as `rejected`, so both SFT and DPO can train on it.
    """

    def improve(case: _Case, writer: ChatModel, critic: ChatModel) -> Verdict:
        first = reply = case.example.reply or case.write(writer)
        said, principles, critiques = transcript(case.example.prompt, case.example.tools), [], []
        for _ in range(config.rounds):
            principles.append(principle := case.principle())
            shown = f"{said}\n\nReply: {reply}\n\nPrinciple: {principle}\n\n"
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

    return _work(config, service, "revise", improve)


def _work(
    config: FeedbackConfig,
    service: tinsmith.ServiceClient | None,
    command: str,
    handle: Callable[[_Case, ChatModel, ChatModel], Verdict],
) -> dict[str, int]:
    """Gives the number of rows written, and of those left out for each reason."""
    principles = _principles(config.principles)
    examples = read_examples(config.data, config.columns, config.encoding)
    require_fit(examples, "prompts")
    if unused := unshown_columns(examples):
        logging.getLogger("tinsmith").warning("no model is shown these columns: %s", ", ".join(unused))
    critic = open_model(service, config.judge)
    # The template and its options are those of the model that writes the replies.
    writer = open_model(service, config.model or config.judge, config.renderer)

    def work(index: int, example: Example) -> Verdict:
        verdict = handle(case := _Case(config, example, index, principles), writer, critic)
        return verdict if isinstance(verdict, str) else case.row(verdict)

    def greet() -> None:
        for model in critic, writer:  # Briefly, since rows that bring their replies never use max_tokens.
            model.write(GREETING, 16, config.temperature, 0)

    return write_each(config, command, examples, {"principles": digest(ascii(principles), 64)}, work, greet)


def _principles(path: Path) -> list[str]:
    lines = [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]
    if not lines:
        raise DataError(f"{path} has no principles; write one on each line")
    return [line.removeprefix("- ") for line in lines]
