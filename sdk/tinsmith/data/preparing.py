"""A file's rows as one method needs them: rendered, within a length, and parted into training and held-out ones."""

import hashlib
import json
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Literal, get_args

from .examples import Example, Kind, require_none
from .files import DataError
from .rendering import Rendered, Renderer

Use = Literal["replies", "pairs", "labels", "prompts"]
Overlong = Literal["error", "drop", "truncate"]

_KINDS: frozenset[Kind] = frozenset(get_args(Kind))
_NEEDS: dict[Use, tuple[Set[Kind], str]] = {
    "replies": (_KINDS - {"prompt"}, "a reply: a completion, messages that end with the assistant's, or text"),
    "pairs": ({"pair"}, "chosen and rejected"),
    "labels": ({"pair", "labelled"}, "a completion with a label, or chosen and rejected"),
    "prompts": (_KINDS - {"text"}, "a prompt"),
}
"""The kinds of row that each use takes, and the same in words."""


@dataclass(frozen=True)
class Row:
    example: Example
    sequences: list[Rendered]
    """One, or the chosen and the rejected one."""

    @property
    def length(self) -> int:
        return max(len(sequence.tokens) for sequence in self.sequences)


def require_fit(examples: Sequence[Example], use: Use) -> None:
    kinds, needs = _NEEDS[use]
    unfit = [example.record for example in examples if example.kind not in kinds]
    require_none([f"{row.where}: this needs {needs}; the row has {', '.join(row.fields)}" for row in unfit])


def adapt(examples: Sequence[Example], use: Use) -> tuple[list[Example], list[str]]:
    """With a note of whatever that leaves out."""
    require_fit(examples, use)
    if use == "prompts":
        # Pairs repeat their prompts, which would weigh those more.
        unique: dict[str | int, Example] = {}
        for at, example in enumerate(examples):
            key = _prompt_key(example) if example.kind in ("pair", "labelled") else at
            if key not in unique or example.label:
                unique[key] = example
        notes = [f"{len(examples)} rows have {len(unique)} different prompts"] if len(unique) < len(examples) else []
        return [replace(example, kind="prompt") for example in unique.values()], notes
    if use == "labels":
        return [half for example in examples for half in _halves(example)], []
    if use == "replies":
        liked = [half for example in examples for half in _halves(example) if half.label]
        others = sum(example.kind == "pair" or not example.label for example in examples)
        return liked, [f"left out {others} replies that are rejected or labelled false"] if others else []
    return list(examples), []


def render(
    examples: Sequence[Example], renderer: Renderer, limit: int, overlong: Overlong
) -> tuple[list[Row], list[str]]:
    """With a note of what was dropped or cut."""
    rows, errors, long = [], [], []
    for example in examples:
        try:
            row = Row(example, renderer.example(example))
        except DataError as error:
            errors.append(error.message)
            continue
        where, problem = example.record.where, f"has {row.length} tokens and the limit is {limit}"
        kept = Row(example, [sequence.cut(limit) for sequence in row.sequences])
        if row.length > limit:
            long.append(where)
            if overlong == "drop":
                continue
            if overlong == "error":
                errors.append(f"{where}: the row {problem}; raise --max-length, or give --overlong drop or truncate")
            elif not all(sequence.loss_tokens for sequence in kept.sequences):
                errors.append(f"{where}: the row {problem}, and truncating would cut into its prompt")
        elif example.kind != "prompt" and not all(sequence.loss_tokens for sequence in row.sequences):
            errors.append(f"{where}: no token of the row would carry loss")
        rows.append(kept)
    require_none(errors)
    done = "dropped" if overlong == "drop" else "truncated"
    return rows, [f"{done} {len(long)} rows of over {limit} tokens, the first at {long[0]}"] if long else []


def hold_out(rows: Sequence[Row], share: float, most: int) -> tuple[list[Row], list[Row]]:
    """Training rows and held-out ones: by the `split` column, or else whole prompts in the order of their hash."""
    if any(row.example.held_out is not None for row in rows):
        return [row for row in rows if not row.example.held_out], [row for row in rows if row.example.held_out]
    keys = [_prompt_key(row.example) for row in rows]
    # Counted in prompts, so that every stage of a pipeline holds out the same ones.
    chosen = set(sorted(set(keys))[: min(int(share * len(set(keys))), most)])
    marked = list(zip(rows, keys, strict=True))
    return [row for row, key in marked if key not in chosen], [row for row, key in marked if key in chosen]


def _halves(example: Example) -> list[Example]:
    if example.kind != "pair":
        return [example]
    chosen = replace(example, kind="labelled", rejected="")
    return [chosen, replace(chosen, reply=example.rejected, label=False)]


def _prompt_key(example: Example) -> str:
    return hashlib.sha256(json.dumps(example.prompt or example.reply, sort_keys=True, default=str).encode()).hexdigest()
