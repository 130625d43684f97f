"""The exact text that a template writes around tool calls and their arguments, which a constraint must reproduce."""

from dataclasses import dataclass
from functools import partial

from ..errors import BadRequestError
from .calls import Style, write_calls
from .markup import Markup
from .probes import KEY, NAME, NUMBER, VALUE, common_end, common_start


@dataclass(frozen=True)
class Layout:
    """Two calls are `opener`, arguments, `closer`, `next_opener`, arguments, `closer`, `end`.

    The texts hold the probes' placeholders for the tool's name, and for an argument's key and value.
    """

    style: Style
    opener: str
    closer: str
    next_opener: str | None
    """None if the template has no form for a second call."""
    end: str
    text_argument: str
    """An argument whose value is a string, with any quotes."""
    other_argument: str
    separator: str
    words: dict[str, str]
    """The template's spellings of JSON's true, false and null."""
    sorts_keys: bool


def find_layout(markup: Markup, style: Style) -> Layout:
    written = partial(write_calls, markup)
    bare, one, two = written({}), written({KEY: VALUE}), written({}, {})
    opener = common_start(bare, one)
    tail = common_end(bare[len(opener) :], one[len(opener) :])

    def members(arguments: dict[str, object]) -> str:
        return written(arguments).removeprefix(opener).removesuffix(tail)

    text, other = members({KEY: VALUE}), members({KEY: NUMBER}).replace(str(NUMBER), VALUE)
    if NAME not in opener + tail or not all(each.count(KEY) == each.count(VALUE) == 1 for each in (text, other)):
        raise BadRequestError("the chat template writes tool calls in a form that a sample cannot be held to")
    pair = members({f"{KEY}2": VALUE, f"{KEY}1": VALUE})
    separator = pair[len(text) + 1 : -len(text) - 1]
    before, _, after = other.partition(VALUE)
    values = {"true": True, "false": False, "null": None}
    spelled = {word: members({KEY: value}).removeprefix(before).removesuffix(after) for word, value in values.items()}
    words = {word: own for word, own in spelled.items() if own == str(values[word])}

    between = two.removeprefix(opener).removesuffix(tail)
    if style == "json":  # The braces belong to the arguments. A call's id may follow them, and differ in the second.
        opener, tail = opener.removesuffix("{"), tail.removeprefix("}")
        between = two.partition("{}")[2].partition("{}")[0]
    has_second = two.count(NAME) > bare.count(NAME)
    closer = common_start(tail, between) if has_second else tail
    next_opener = between[len(closer) :] if has_second else None
    sorts_keys = pair.find(f"{KEY}1") < pair.find(f"{KEY}2")
    return Layout(style, opener, closer, next_opener, tail[len(closer) :], text, other, separator, words, sorts_keys)
