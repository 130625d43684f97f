"""Where a score comes from: a function, reward checkpoints, a judge, or one of two built in."""

import inspect
import json
import logging
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

import tinsmith

from ..._loading import load_named
from ...chat import Message, Renderer
from ...data import Example
from ...data.index import require_of_each
from ...data.tables import normalise
from ...models import open_model, open_sampler
from ...protocol.masking import without_secrets
from ...protocol.wire import show
from ..parts import scope
from ..parts.judges import agrees
from .answers import grade, require_gradable
from .config import RewardSettings, Source
from .replies import Reply

Scorer = Callable[[Sequence[Reply]], list[float]]

_GIVEN: dict[str, Callable[[Reply], object]] = {
    "completion": lambda reply: reply.text,
    "prompt": lambda reply: _request(reply.row.example),
    "messages": lambda reply: reply.row.example.prompt,
    "tokens": lambda reply: reply.sample.tokens or _no_tokens(),
    "finished": lambda reply: reply.finished,
    "expected": lambda reply: reply.row.example.expected,
}
_UNLESS_A_COLUMN: dict[str, Callable[[Reply], object]] = {
    "reply": lambda reply: reply.message,
    "tools": lambda reply: list(reply.row.example.tools),
}
_OURS = _UNLESS_A_COLUMN | _GIVEN


def answer(reply: Reply) -> float:
    """Grade the reply's content, without its reasoning.

    If the row has no answer column and its own reply calls tools, compare the tool calls instead.
    """
    example = reply.row.example
    if "answer" not in example.columns and (calls := _calls(example.replies[0])):
        return float(_calls(reply.message) == calls)
    return max(grade(reply.message["content"], expected) for expected in example.answers)


def length(tokens: Sequence[int]) -> float:
    return len(tokens)


def open_source(
    source: Source, config: RewardSettings, service: tinsmith.ServiceClient | None, examples: Sequence[Example]
) -> tuple[str, Scorer]:
    """Returns the source's name in the metrics, and its scorer. A bad source raises here, before training."""
    if models := models_of(source):
        if str(source).startswith("judge:"):
            return "judge", judged(service, models[0], config.judge_question)
        return "model", _reward_models(service, models, config)
    if source == "answer":
        require_of_each(examples, lambda example: None if example.answers else _no_answer(example, "answer"))
        if not scope.current().checking:  # A job is checked on one machine, and graded on another.
            require_gradable(examples)
        return "answer", lambda replies: list(map(answer, replies))
    function = _load(source) if isinstance(source, str) else source
    name = getattr(function, "__name__", type(function).__name__)
    return name, _calling(function, name, examples)


def models_of(source: object) -> list[str]:
    """The judge or the reward checkpoints that a source asks. Empty for a function or a built-in source."""
    if not isinstance(source, str):
        return []
    if source.startswith("judge:"):
        return [source.removeprefix("judge:")]
    return source.split(",") if source.startswith(("tinsmith://", "tinker://")) else []


def judged(service: tinsmith.ServiceClient | None, model: str, question: str) -> Scorer:
    judge, shown = open_model(service, model), without_secrets(model)

    def score(reply: Reply) -> float:
        if (yes := agrees(judge, reply.row.example.prompt, reply.text, question, reply.row.example.tools)) is None:
            logging.getLogger("tinsmith").warning("%s answered neither yes nor no, which scores 0.5", shown)
        return 0.5 if yes is None else yes

    return lambda replies: list(map(score, replies))


def combine(scores_MR: np.ndarray, how: str, disagreement_coeff: float) -> np.ndarray:
    """Combine M reward models' scores of R replies. Models tend to disagree on replies unlike their training data."""
    mean: np.ndarray = scores_MR.mean(0)
    doubt = {"mean": 0, "min": mean - scores_MR.min(0), "disagreement": disagreement_coeff * scores_MR.std(0)}[how]
    return np.asarray(mean - doubt)


def _reward_models(service: tinsmith.ServiceClient | None, paths: Sequence[str], config: RewardSettings) -> Scorer:
    samplers = [open_sampler(service, path) for path in paths]
    assert service
    for path in paths:
        if not service.create_rest_client().get_weights_info_by_tinker_path(path).result().scalar_head:
            raise tinsmith.BadRequestError(f"{path} has no scalar head; tinsmith train reward makes one that has")
    models = [(sampler, Renderer(sampler.get_tokenizer(), config.chat_template)) for sampler in samplers]

    def score(replies: Sequence[Reply]) -> list[float]:
        asked = [[sampler.score(_tokens(reply, renderer)) for reply in replies] for sampler, renderer in models]
        scores_MR = np.array([[future.result() for future in own] for own in asked])
        return list(combine(scores_MR, config.ensemble, config.disagreement_coeff).tolist())

    return score


def _tokens(reply: Reply, renderer: Renderer) -> list[int]:
    """Tokenize the reply again for a reward model, as in its training. Its tokenizer may differ from the policy's."""
    example = reply.row.example
    said = reply.message if "tool_calls" in reply.message else {"role": "assistant", "content": reply.text}
    try:
        return renderer.replies([*example.prompt, said], example.tools, "last")[0].tokens
    except tinsmith.BadRequestError:  # A policy can write what no template would, and that must not end the run.
        prompt = renderer.prompt(example.prompt, example.tools)
        return [*prompt, *renderer.vocabulary.encode(reply.text), *renderer.end_tokens[:1]]


def _load(source: str) -> Callable[..., float]:
    if source == "length":
        return length
    forms = "FILE.py:FUNCTION, MODULE:FUNCTION, a checkpoint's path, judge:MODEL, answer or length"
    return load_named(source, "source of scores", forms)


def _calling(function: Callable[..., float], name: str, examples: Sequence[Example]) -> Scorer:
    """Wrap a reward function.

    Each parameter is filled by name from `_OURS` or from the row's columns, and `**kwargs` gets the other columns.
    """
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    require_of_each(examples, lambda example: _lacking(example, name, required))

    def score(reply: Reply) -> float:
        example = reply.row.example
        columns = example.columns
        arguments = dict(columns) if takes_all else {}
        for key in (parameter.name for parameter in named):
            if key not in _GIVEN and normalise(key) in columns:
                arguments[key] = columns[normalise(key)]
            elif key in _OURS:
                arguments[key] = _OURS[key](reply)
        on = f"on the reply {show(reply.text)} to {example.record.where}"
        try:
            value: Any = function(**arguments)
        except Exception as error:
            raise tinsmith.RequestFailedError(f"{name} raised {type(error).__name__}: {error}, {on}") from error
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise tinsmith.RequestFailedError(f"{name} gave {show(value)} {on}; it must give a finite number")
        return float(value)

    return lambda replies: list(map(score, replies))


def _request(example: Example) -> str:
    """The last message before the reply and its prefill."""
    return str(next(message for message in reversed(example.prompt) if not message.get("prefix"))["content"])


def _calls(message: Message) -> list[str]:
    return sorted(json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ()))


def _no_tokens() -> NoReturn:
    raise tinsmith.RequestFailedError("an endpoint gives no tokens for a reward to read; use the reply's completion")


def _no_answer(example: Example, function: str) -> str:
    advice = "name it with --column answer=NAME, or give another --reward"
    return f"{example.record.where}: the row has no answer for {function} to compare with; {advice}"


def _lacking(example: Example, function: str, required: Sequence[str]) -> str | None:
    if "expected" in required and not example.expected:
        return _no_answer(example, function)
    if absent := [name for name in required if name not in _OURS and normalise(name) not in example.columns]:
        problem = f"{function} takes {absent[0]}, which is no column of the row, nor one of {', '.join(_OURS)}"
        return f"{example.record.where}: {problem}"
    return None
