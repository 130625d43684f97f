"""A chat as a rollout's segments, which say what each text is, whatever template it was written in."""

import json
from collections import Counter
from collections.abc import Collection, Sequence

from .markup import Markup
from .messages import Message, Tool, whole_characters
from .probes import atoms
from .reading import ReplyReader

Segments = list[tuple[str, str]]
"""Each a role and its text."""

_LONG_REASONING = 200


def of_prompt(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Segments:
    """Every role begins with `context`, since the model wrote none of this."""
    names = ", ".join(tool["function"]["name"] for tool in tools)
    segments = [("context", f"Tools: {names}\n")] * bool(tools)
    for role, text in (segment for message in messages for segment in of_turn(message)):
        if role == "action":
            role, text = "context", f"Assistant: {text}\n"
        segments.append((role if role == "context" else f"context/{role}", text))
    return segments


def of_turn(message: Message) -> Segments:
    role, content = message["role"], whole_characters(message["content"])
    if role == "tool":
        return [("tool_result", content)]
    if role != "assistant":
        return [("context", f"{role.capitalize()}: {content}\n")]
    said = [("reasoning", whole_characters(message.get("reasoning_content", ""))), ("action", content)]
    calls = [of_call(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return [(role, text) for role, text in said if text] + calls


def of_call(name: str, arguments: object) -> tuple[str, str]:
    return "tool_call", whole_characters(json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False))


def of_sample(reader: ReplyReader, tokens: Sequence[int]) -> Segments:
    """Parsing drops stray markers and tidies calls. If it has, a `verbatim` segment keeps what the model wrote."""
    markup, reply = reader.grammar.markup, reader.read(tokens)
    written, reasoning = markup.vocabulary.decode(tokens), reply.get("reasoning_content", "")
    expected = [reply["content"], markup.own_header, markup.lead, markup.trail, markup.ending.token]
    expected += [markup.think, reasoning, markup.end_think] * bool(reasoning)
    dropped = Counter(atoms(written)) - Counter(atoms(" ".join(expected)))
    if all(map(str.isspace, dropped)):
        return of_turn(reply)
    if len(reasoning) > _LONG_REASONING:  # Twice would halve the rollouts that a run can keep.
        written = written.replace(reasoning, "[the reasoning above]", 1)
    return [*of_turn(reply), ("verbatim", written)]


def with_results(markup: Markup, text: str, results: Collection[str], count: int) -> Segments:
    """A stretch of a prompt, with its last `count` tool results set apart. `results` are all that it may hold."""
    # A template may trim a result, or quote it as JSON.
    spellings = {
        spelling: result
        for result in results
        for spelling in (json.dumps(result)[1:-1], json.dumps(result, ensure_ascii=False)[1:-1], result.strip(), result)
    }
    segments: Segments = []
    for _ in range(count):
        # The marker just before a result opens it, though Gemma's is the same as the one that closes it.
        before = text[:-1] if segments else text
        places = ((before.rfind(spelling + markup.after_result), spelling) for spelling in spellings)
        if not (found := [(at + len(spelling), len(spelling)) for at, spelling in places if at >= 0]):
            break
        end, length = max(found)
        segments[:0] = [("tool_result", whole_characters(spellings[text[end - length : end]])), ("context", text[end:])]
        text = text[: end - length]
    return [("context", text), *segments]
