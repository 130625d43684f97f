"""Decodes a sample's text token by token. Text that has been returned is never revised.

The `DecodeStream` of tokenizers is not used: it decodes a run of invalid bytes again at every token, and fails when a
stray byte corrupts the characters before it.
"""

import codecs
from collections.abc import Sequence, Set

from .spelling import Spelling


class Stops:
    def __init__(self, strings: Sequence[str] = ()) -> None:
        self._strings = strings
        self._beginnings = {string[:end] for string in strings for end in range(1, len(string))}

    def first(self, text: str) -> int | None:
        return min((at for string in self._strings if (at := text.find(string)) >= 0), default=None)

    def at(self, text: str, start: int) -> str:
        """The stop string that begins there. If several do, the shortest was complete first."""
        return min((string for string in self._strings if text.startswith(string, start)), key=len)

    def safe_length(self, text: str) -> int:
        """The length of the longest prefix of `text` in which no stop string can begin, whatever text follows."""
        if not self._beginnings:
            return len(text)
        return next((at for at in range(len(text)) if text[at:] in self._beginnings), len(text))


class Transcript:
    def __init__(self, spelling: Spelling, stops: Stops, *, hidden: Set[int], continues: bool) -> None:
        """A text that `continues` another keeps a leading space that the tokenizer would drop."""
        self._spelling, self._stops, self._begun = spelling, stops, continues
        self._hidden = hidden
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._to_drop = "", 0
        self.position = 0
        """Where the next token begins, in characters."""
        self.stopped = ""
        """The stop string that has appeared, if any. It and everything after it are left out."""

    def add(self, token: int, stops_sample: bool = False) -> str:
        """Returns the new text that later tokens can no longer change."""
        if self.stopped or token in self._hidden:
            return ""
        before = self._utf8.getstate()
        text = self._utf8.decode(data := self._spelling.bytes_of(token))
        # The token ended the sample without completing a stop string, so it is a stop token and adds no text.
        if stops_sample and self._stops.first(self._held + text) is None:
            self._utf8.setstate(before)
            return ""
        # Leading spaces are dropped only after stop matching, since the worker lets a stop string begin in them.
        if data and not self._begun:
            self._begun, self._to_drop = True, self._spelling.dropped_spaces(token)
            self.position -= self._to_drop
        return self._release(text, final=False)

    def finish(self) -> str:
        """Returns what was held back."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, news: str, final: bool) -> str:
        self.position += len(news)
        text = self._held + news
        if (end := self._stops.first(text)) is not None:
            self.stopped = self._stops.at(text, end)
        else:
            end = len(text) if final else self._stops.safe_length(text)
        certain, self._held = text[self._to_drop : end], text[end:]
        self._to_drop = max(self._to_drop - end, 0)
        return certain
