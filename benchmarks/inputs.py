"""Token ids for every side."""

import json
import random
import re
from pathlib import Path

from transformers import AutoTokenizer

from .measure import BenchmarkError
from .work import Pair, Row, Tokens


class Inputs:
    """Generates token ids. No input is used twice, so no cache can help either side."""

    def __init__(self, model: str) -> None:
        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(model)
        self._chance = random.Random(0)
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        words = {token: piece for token, piece in enumerate(pieces) if re.fullmatch(r" [a-z]+|[0-9]", piece)}
        # TRL takes prompts as text, so a row of these must come back as the same ids.
        doubled = tokenizer([word * 2 for word in words.values()], add_special_tokens=False)["input_ids"]
        self._words = [token for token, again in zip(words, doubled, strict=True) if again == [token, token]]

    def prompts(self, count: int, tokens: int) -> list[Tokens]:
        return [self._words_of(tokens) for _ in range(count)]

    def synthetic_rows(self, count: int, mean_tokens: tuple[int, int]) -> list[Row]:
        return [Row(*map(self._about, mean_tokens)) for _ in range(count)]

    def pairs(self, count: int, mean_tokens: tuple[int, int, int]) -> list[Pair]:
        return [Pair(*map(self._about, mean_tokens)) for _ in range(count)]

    def gsm8k_rows(self, count: int, path: Path) -> list[Row]:
        """Without the chat template, whose system prompt would be a shared prefix."""
        lines = [(n, line) for n, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()]
        if len(lines) < count:
            raise BenchmarkError(f"{path} has {len(lines)} rows, and the steps need {count} different ones")
        rows, end = [], self.tokenizer.eos_token_id
        for number, line in lines[:count]:
            try:
                record = json.loads(line)
                question, answer = record["question"] + "\n", record["answer"] + ""
            except (ValueError, LookupError, TypeError) as error:
                problem = f"{type(error).__name__}: {error}"
                raise BenchmarkError(f"{path}:{number} needs a JSON question and answer as text ({problem})") from None
            rows.append(Row(self._encode(question), [*self._encode(answer), end]))
        return rows

    def _about(self, mean_tokens: int) -> Tokens:
        """The lengths are skewed like real ones, since their spread sets what padding costs."""
        return self._words_of(1 + int(self._chance.gammavariate(6, mean_tokens / 6)))

    def _words_of(self, tokens: int) -> Tokens:
        return self._chance.choices(self._words, k=tokens)

    def _encode(self, text: str) -> Tokens:
        return list(self.tokenizer.encode(text, add_special_tokens=False))
