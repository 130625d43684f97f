"""Helpers that turn chats and samples into correctly shifted and masked datums, and samples into messages."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .chat import Message, Renderer, read_messages, segments
from .chat.renderer import Messages, TrainOn
from .errors import BadRequestError
from .protocol.draws import starting_at
from .protocol.wire import show
from .types import Datum, ModelInput, SampledSequence, SampleResponse
from .types.inputs import ArrayLike, Tokens, to_array


def chat_prompt(tokenizer: Any, messages: Messages, *, tools: Any = None, **template_options: Any) -> ModelInput:
    """The tokens that ask for the assistant's next turn, or that continue a last message of the assistant.

    The arguments are those of `datums_from_messages`.
    """
    return ModelInput.from_ints(_renderer(tokenizer, **template_options).prompt(messages, tools))


def datums_from_messages(
    tokenizer: Any, messages: Messages, train_on: TrainOn = "assistant", *, tools: Any = None, **template_options: Any
) -> list[Datum]:
    """`cross_entropy` datums in which each reply, through its end token, follows the tokens of its own prompt.

    That is one datum, unless the template writes earlier turns differently once more follow, as those that drop old
    reasoning do. Send a chat's datums in one call, so that their common start is computed once.

    Args:
        tokenizer: From `get_tokenizer()`, which has the template and options of its run or checkpoint.
        messages: In OpenAI's form. A reply's `weight` scales its loss.
        train_on: Every assistant turn, or only the last.
        tools: The JSON schemas of the tools that the model may call.
        template_options: For the chat template, such as `enable_thinking`. `chat_template` is another's Jinja source.
    """
    replies = _renderer(tokenizer, **template_options).replies(messages, tools, train_on)
    return [reply.datum(weights=reply.weights) for reply in replies]


def datum_from_messages(
    tokenizer: Any, messages: Messages, train_on: TrainOn = "assistant", **template_options: Any
) -> Datum:
    """Like `datums_from_messages`, but returns one datum, and raises if the replies need more."""
    datum, *more = datums_from_messages(tokenizer, messages, train_on, **template_options)
    if more:
        raise BadRequestError(
            f"the chat template writes earlier turns differently once more follow, so these replies take "
            f"{1 + len(more)} datums; call datums_from_messages, or give train_on='last'"
        )
    return datum


def message_from_sample(
    tokenizer: Any,
    messages: Messages,
    sample: "SampledSequence | Tokens",
    *,
    tools: Any = None,
    **template_options: Any,
) -> Message:
    """A sampled reply as a message with `content`, and with `reasoning_content` and `tool_calls` if it has them.

    The other arguments are those that `chat_prompt` was given. A call's `arguments` are a dict.
    """
    tokens = sample.tokens if isinstance(sample, SampledSequence) else ModelInput.from_ints(sample).to_ints()
    return _renderer(tokenizer, **template_options).read(tokens, messages, tools)


def segments_from_messages(prompt: Messages, turns: Messages) -> list[tuple[str, str]]:
    """The segments of a `Rollout`, in which reasoning, tool calls and their results are marked as such.

    Args:
        prompt: The messages that the model was given.
        turns: What followed: its replies, from `message_from_sample`, and any tool results and further messages.
    """
    given = read_messages(prompt, "prompt", knows_role=bool)
    later = read_messages(turns, "turns", knows_role=bool)
    return segments.of_prompt(given) + [segment for turn in later for segment in segments.of_turn(turn)]


def datums_from_samples(
    prompt: Tokens, samples: SampleResponse | Sequence[SampledSequence], advantages: ArrayLike
) -> list[Datum]:
    """A datum for each sample, for any policy loss. Prompt rows are masked out.

    It trains on the distribution that the sample was drawn from, whatever the sampling parameters were. A greedy
    sample trains on the model's own. The input `draws`, if a datum has it, has no row for each token.

    Args:
        prompt: What was passed to `sample`.
        samples: Its response, or some of that response's `sequences`.
        advantages: For each sample, one number or one per token.
    """
    prefix = ModelInput.from_ints(prompt).to_ints()
    sequences = samples.sequences if isinstance(samples, SampleResponse) else samples
    per_sample = advantages if isinstance(advantages, Sequence) else to_array(advantages, "advantages")
    if not prefix:
        raise BadRequestError("prompt is empty; it needs at least 1 token")
    if len(per_sample) != len(sequences):
        raise BadRequestError(f"advantages has {len(per_sample)} entries for {len(sequences)} samples")
    padding = np.zeros(len(prefix) - 1, dtype=np.float32)
    data = []
    for index, (sequence, advantage) in enumerate(zip(sequences, per_sample, strict=True)):
        count = len(sequence.tokens)
        values = to_array(advantage if np.ndim(advantage) else [advantage] * count, f"advantages[{index}]")
        if values.shape != (count,):
            raise BadRequestError(f"advantages[{index}] has shape {list(values.shape)} for a sample of {count} tokens")
        tokens = prefix + sequence.tokens
        rows = {"logprobs": sequence.logprobs, "advantages": values, "mask": np.ones(count)}
        inputs = {name: np.concatenate([padding, np.asarray(row)]) for name, row in rows.items()}
        if (drawn := sequence.drawn) and count:
            logprobs = drawn.logprobs[:count]  # The caller may have cut the sample short.
            inputs["logprobs"][len(padding) :][: len(logprobs)] = logprobs
            inputs["draws"] = starting_at(drawn.draws.to_numpy(), len(padding))
        data.append(Datum(tokens[:-1], {"target_tokens": tokens[1:], **inputs}))
    return data


def group_advantages(rewards: ArrayLike, normalize: bool = True) -> list[float]:
    """GRPO's advantages for the samples of one prompt: `(reward - mean) / (std + 1e-4)`, or without the division."""
    values = to_array(rewards, "rewards").astype(np.float64)
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise BadRequestError(f"rewards must be one or more finite numbers, not {show(rewards)}")
    centred = values - values.mean() if values.min() < values.max() else np.zeros_like(values)
    return list((centred / (values.std(ddof=1) + 1e-4) if normalize and len(values) > 1 else centred).tolist())


def _renderer(tokenizer: Any, chat_template: str | None = None, **options: Any) -> Renderer:
    if not (tokenizer.chat_template or chat_template):
        raise BadRequestError("this tokenizer has no chat template; pass chat_template, or build the tokens yourself")
    # A caller may change the tokenizer between calls.
    state = str(tokenizer.chat_template), len(tokenizer), tokenizer.bos_token, tokenizer.eos_token
    try:
        return _kept_renderer(tokenizer, state, chat_template, json.dumps(options))
    except TypeError as error:
        raise BadRequestError(f"a chat template's options must be JSON values: {error}") from None


@lru_cache(8)
def _kept_renderer(tokenizer: Any, state: object, chat_template: str | None, options: str) -> Renderer:
    """Cached, because a new renderer probes its template first, which costs more than rendering a prompt."""
    return Renderer(tokenizer, chat_template or True, **json.loads(options))
