"""Which tokens a grammar allows next. Sets of tokens are integers here, with one bit for each token."""

import json
import re
import time
from collections.abc import Collection

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from .lark import to_lark

SPARE_SECONDS, TOKEN_SECONDS = 1.0, 0.02
"""A sample's masks may take this much CPU time, and so much more for each token. Ordinary ones take a hundredth."""
MAX_CAUSE = 500


class Vocabulary:
    def __init__(self, tokenizer_json: str, model_size: int) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # llguidance wants its end token now, but each request has its own. So it gets one that no model can draw.
        tokenizer.add_special_tokens([end := "<|end of the grammar|>"])
        end_token = tokenizer.token_to_id(end)
        assert end_token is not None
        self.tokenizer = LLTokenizer(tokenizer.to_str(), eos_token=end_token)
        self.drawable = (1 << min(end_token, model_size)) - 1
        """The tokens that both the tokenizer and the model have."""
        self.mask_bytes = -(-model_size // 8)

    def is_special(self, token: int) -> bool:
        return token < self.drawable.bit_length() and self.tokenizer.is_special_token(token)

    def compile(self, kind: str, text: str) -> LLMatcher:
        """A matcher at the grammar's start, for samples to copy. Raises `ValueError` with the cause of a refusal."""
        try:
            grammar = json.dumps({"grammars": [{"lark_grammar": to_lark(kind, text)}]})
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        _require_sound(matcher)
        return matcher


class Progress:
    """One sample's place in a grammar. Its methods raise `ValueError` if the sample cannot go on."""

    def __init__(self, vocabulary: Vocabulary, start: LLMatcher, stop_tokens: Collection[int]) -> None:
        self._vocabulary, self._matcher = vocabulary, start.deep_copy()
        self._stops = sum(1 << token for token in stop_tokens)
        # Readers drop a stop token, so one that has text cannot be a part of the match.
        self._special_stops = [token for token in stop_tokens if vocabulary.is_special(token)]
        self._seconds_left = SPARE_SECONDS

    def mask_after(self, token: int | None) -> bytes:
        """Take the token that was drawn, or None at the start, and return the tokens that may follow."""
        started = time.process_time()
        if token is not None:
            self._matcher.consume_token(token)
        allowed = self._allowed()
        self._seconds_left += TOKEN_SECONDS - (time.process_time() - started)
        if self._seconds_left < 0:
            raise ValueError(f"it takes over {TOKEN_SECONDS * 1000:.0f} ms for each token")
        return allowed.to_bytes(self._vocabulary.mask_bytes, "little")

    def _allowed(self) -> int:
        complete = self._matcher.is_accepting()
        allowed = int.from_bytes(self._matcher.compute_bitmask(), "little") & self._vocabulary.drawable
        _require_sound(self._matcher)
        if complete:
            return allowed | self._stops
        # A stop token would end the sample before it matches, unless the grammar ends with that very token.
        last = sum(1 << token for token in self._special_stops if allowed & 1 << token and self._ends_with(token))
        allowed = allowed & ~self._stops | last
        if not allowed:
            raise ValueError("it can go on only with a stop token, or with a token that the model lacks")
        return allowed

    def _ends_with(self, token: int) -> bool:
        trial = self._matcher.deep_copy()
        return trial.consume_token(token) and trial.is_accepting()


def _require_sound(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # Drop the parser's state and the excerpt of the grammar, whose line may be the whole schema.
        cause = re.split(r"\n *\d+ \| |\n<non-verbose/>", matcher.get_error())[0]
        cause = cause.removeprefix("at 1(8): ").replace("NoExtensionBias", "no text matches it")
        raise ValueError(cause if len(cause) <= MAX_CAUSE else f"{cause[: MAX_CAUSE // 2]}…{cause[-MAX_CAUSE // 2 :]}")
