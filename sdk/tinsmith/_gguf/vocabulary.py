"""A transformers tokenizer in llama.cpp's terms.

A GGUF file holds the tokens and merges, but only a name for the way that text is split before merging. That name is
found from the tokenizer's own rules. With a wrong one the model would still run, on tokens that it was not trained on.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from gguf import GGUFWriter, Keys, TokenType

from ..chat.vocabulary import Vocabulary

SPACE = "▁"
_GPT_2, _DIGITS = "the pattern that ByteLevel has built in", "single digits"
_SUFFIXES, _BREAKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = _SUFFIXES + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BREAKS
_QWEN_2 = _SUFFIXES + r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BREAKS
_QWEN_3_5 = _SUFFIXES + r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BREAKS
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = f"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BREAKS
PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT_2,), False): "gpt-2",
    ((_DIGITS, _GPT_2), False): "smollm",
    ((_LLAMA_3,), True): "llama-bpe",
    ((_LLAMA_3,), False): "smaug-bpe",
    ((_QWEN_2,), False): "qwen2",
    ((_QWEN_3_5,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
}
"""By how they split, and by whether a word that is a token skips the merges."""
_SPACE_RULES: list[dict[str, Any]] = [
    {"type": "Prepend", "prepend": SPACE},
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    {"type": "Metaspace", "replacement": SPACE, "split": False},
]
_END_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")
"""llama.cpp stops at these whatever the file says."""


class Tokens:
    def __init__(self, tokenizer: Any, size: int, end_tokens: Sequence[int], prompt: str) -> None:
        """Raises `ValueError` if llama.cpp has no such tokenizer.

        `size` is the embedding's, and `prompt` is a chat of several turns as the model was trained to see it.
        """
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError("its tokenizer has no tokenizer.json")
        self._tokenizer, self._vocabulary = tokenizer, Vocabulary.of(tokenizer)
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        self._model = rules["model"]
        self._pre_tokenizer = _pre_tokenizer_of(rules)
        _require_spaces_kept(rules["added_tokens"], prompt)
        texts = {id_: text for text, id_ in self._model["vocab"].items()} | dict(self._vocabulary.added)
        self._texts = [texts.get(id_) for id_ in range(size)]
        self._ends = self._ordered([id_ for id_ in dict.fromkeys(end_tokens) if id_ < size])
        # llama.cpp and Ollama would also add it to a chat whose template has none.
        bos = self._vocabulary.bos
        self.adds_bos = self._vocabulary.has_bos(prompt) and tokenizer.encode("a")[:1] == self._vocabulary.encode(bos)
        self._adds_spaces, self.lead = self._spaces(prompt) if self._pre_tokenizer is None else (False, "")
        """`lead` must be put before a prompt, since the tokenizer puts it there and llama.cpp's does not."""

    def describe(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self._pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self._pre_tokenizer or "default")
        writer.add_token_list([text or f"[PAD{id_}]" for id_, text in enumerate(self._texts)])
        writer.add_token_types([self._type_of(id_, text) for id_, text in enumerate(self._texts)])
        merges = self._model["merges"]
        if self._pre_tokenizer:
            # llama.cpp demands a merge. No byte is written as a tab, so this one never applies.
            writer.add_token_merges([" ".join(pair) for pair in merges] or ["\t \t"])
        else:  # It merges the pair whose result has the highest score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(text or "", len(merges))) for text in self._texts])
            writer.add_add_space_prefix(self._adds_spaces)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        # Without a BOS, llama.cpp takes token 11 for it.
        bos = self._ends[0] if self._tokenizer.bos_token_id is None else self._tokenizer.bos_token_id
        named = {Keys.Tokenizer.BOS_ID: bos, Keys.Tokenizer.PAD_ID: self._tokenizer.pad_token_id}
        for key, id_ in [*named.items(), *zip(_END_KEYS, self._ends, strict=False)]:
            if id_ is not None and id_ < len(self._texts):
                writer.add_uint32(key, id_)
        writer.add_array("tokenizer.ggml.eos_token_ids", self._ends)  # Ollama's own engine reads only this list.

    def _type_of(self, id_: int, text: str | None) -> TokenType:
        if not text:
            return TokenType.UNUSED
        if self._pre_tokenizer is None and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return TokenType.BYTE
        if id_ in self._vocabulary.special:
            is_unknown = self._pre_tokenizer is None and id_ == self._tokenizer.unk_token_id
            return TokenType.UNKNOWN if is_unknown else TokenType.CONTROL
        return TokenType.USER_DEFINED if id_ in self._vocabulary.added else TokenType.NORMAL

    def _ordered(self, ends: list[int]) -> list[int]:
        """The end tokens, with those first that need one of the file's three places."""
        if not ends:
            raise ValueError("it has no end token, so its replies would never stop")
        first, *others = ends
        unknown = [id_ for id_ in others if self._texts[id_] not in _KNOWN_ENDS]
        if len(unknown) >= len(_END_KEYS):
            texts = ", ".join(str(self._texts[id_]) for id_ in ends)
            raise ValueError(f"its replies end with any of {texts}, and llama.cpp reads {len(_END_KEYS)} end tokens")
        return list(dict.fromkeys([first, *unknown, *others]))

    def _spaces(self, prompt: str) -> tuple[bool, str]:
        """Whether llama.cpp is to put a space before each text between added tokens, and else the prompt's lead.

        Tokenizers like Llama 2's do that, or put one only at the very start, or only where there is none yet.
        """
        markers = sorted(self._vocabulary.added.values(), key=len, reverse=True)
        texts = re.split("|".join(map(re.escape, markers)), prompt)
        tokens = self._tokenizer.tokenize(prompt)
        added = "".join(token for token in tokens if token not in markers).count(SPACE) - prompt.count(" ")
        lead = " " * (tokens[0].startswith(SPACE) and not prompt.startswith(" "))
        if added <= len(lead):
            return False, lead
        if added != len([text for text in texts if text]):
            logging.getLogger("tinsmith").warning(
                "llama.cpp will see two spaces where the chat template has one after a special token"
            )
        return True, ""


def _pre_tokenizer_of(rules: dict[str, Any]) -> str | None:
    """None for a tokenizer like SentencePiece's, which does not split."""
    model, steps = rules["model"], [*_steps(rules["normalizer"]), *_steps(rules["pre_tokenizer"])]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError(f"its tokenizer's model is {model['type']}, and Tinsmith converts only plain BPE")
    if len(model["vocab"]) < 200:  # Without its files, transformers makes a tokenizer of the special tokens alone.
        raise ValueError("it has no tokenizer with a token for each byte")
    is_pieces = steps and all(any(rule.items() <= step.items() for rule in _SPACE_RULES) for step in steps)
    if is_pieces and model["byte_fallback"] and all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256)):
        return None
    splits = tuple(filter(None, map(_split_of, steps)))
    name = PRE_TOKENIZERS.get((splits, model["ignore_merges"]))
    if name is None or steps[-1]["type"] != "ByteLevel":
        raise ValueError(
            f"its tokenizer splits text by {json.dumps(steps, ensure_ascii=False)}, which is none of the "
            f"pre-tokenizers that Tinsmith converts: SentencePiece's, {', '.join(PRE_TOKENIZERS.values())}"
        )
    return name


def _require_spaces_kept(added_tokens: Sequence[dict[str, Any]], prompt: str) -> None:
    """A GGUF file cannot say that a token swallows the white space beside it, so every chat would get other tokens."""
    for token, (side, pattern) in product(added_tokens, [("lstrip", r"\s{}"), ("rstrip", r"{}\s")]):
        if token[side] and re.search(pattern.format(re.escape(token["content"])), prompt):
            raise ValueError(f"its tokenizer drops the white space beside {token['content']}, and llama.cpp keeps it")


def _steps(rule: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if rule and rule["type"] == "Sequence":
        for each in rule.get("normalizers") or rule.get("pretokenizers") or ():
            yield from _steps(each)
    elif rule:
        yield rule


def _split_of(step: dict[str, Any]) -> str:
    match step:
        case {"type": "NFC"}:  # llama.cpp leaves it out, which changes only text with separate accents.
            return ""
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT_2 if step["use_regex"] else ""
        case {"type": "Digits", "individual_digits": True}:
            return _DIGITS
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"
