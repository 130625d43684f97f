"""A comparison as it is stored, and as one rater may see it."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tinsmith_store.tables import Comparison, Vote

from .ranking import Entrant
from .replies import Reply


class Settings(NamedTuple):
    first: str
    second: str
    """Each is a base model or a checkpoint's path. Their order says nothing about the order of the replies."""
    max_tokens: int
    temperature: float
    plain: bool
    """Whether the prompt goes to the models without their chat templates."""


class Pair(NamedTuple):
    id: str
    created_at: float
    prompt: str
    replies: list[Reply]
    same_weights: bool
    comparable: bool
    """False if the replies are equal or either is empty, since `tinsmith data prefs` rejects such pairs."""
    models: list[str] | None
    """In the order of the replies. None while the rater can still vote."""
    choice: str | None
    """The rater's own vote, if any."""


def columns_of(
    prompt: str, settings: Settings, sides: Sequence[tuple[Entrant, Reply]], same_weights: bool
) -> dict[str, Any]:
    (a, reply_a), (b, reply_b) = sides
    details = [reply._asdict() for reply in (reply_a, reply_b)]
    texts = [each.pop("text") for each in details]
    # `tinsmith data prefs` reads both kinds of line end alike.
    asked, first, second = (text.replace("\r\n", "\n") for text in (prompt, *texts))
    body = {"prompt": prompt, "settings": settings._asdict(), "replies": texts, "details": details}
    return {
        "body": body | {"same_weights": same_weights},
        "comparable": bool(first != second and first.strip() and second.strip()),
        "texts_sha256": hashlib.sha256(json.dumps([asked, *sorted([first, second])]).encode()).hexdigest(),
        "model_a": a.name,
        "position_a": a.position,
        "model_b": b.name,
        "position_b": b.position,
    }


def replies_of(body: dict[str, Any]) -> list[Reply]:
    return [Reply(text, **more) for text, more in zip(body["replies"], body.get("details", [{}, {}]), strict=True)]


def pair_of(comparison: Comparison, vote: Vote | None) -> Pair:
    body, models = comparison.body, [comparison.model_a, comparison.model_b]
    return Pair(
        comparison.id,
        comparison.created_at,
        body["prompt"],
        replies_of(body),
        body.get("same_weights", models[0] == models[1]),
        comparison.comparable,
        models if vote or not comparison.comparable else None,
        vote.choice if vote else None,
    )
