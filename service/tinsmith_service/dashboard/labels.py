"""The page's word for each field. Forms are labelled from this table, and messages are reworded by it."""

import re

LABELS = {
    "calls_per_second": "Calls per second",
    "max_tokens": "Most tokens",
    "open_runs": "Open runs",
    "queued_tokens": "Queued tokens",
    "storage_bytes": "Storage",
    "tokens_per_day": "Tokens per day",
}

# A message quotes what the user wrote, and that stays as it is. An apostrophe inside a word begins no quotation.
_QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*["]"""
_QUOTED_OR_FIELD = re.compile(rf"{_QUOTED}|(?<![\w/-])({'|'.join(LABELS)})(?![\w/-])")


def label(name: str) -> str:
    return LABELS[name]


def in_page_words(message: str) -> str:
    return _QUOTED_OR_FIELD.sub(lambda found: f"“{LABELS[found[1]]}”" if found[1] else found[0], message)
