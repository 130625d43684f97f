"""Voting on comparisons, and what the votes add up to. A rater is an API key."""

from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Double, Select, case, cast, exists, func, select, tuple_
from sqlalchemy.orm import Session

from tinsmith.chat import Message
from tinsmith.data.conversations import is_chat
from tinsmith.errors import BadRequestError, ConflictError, NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1.common_pb2 import Cursor, Page
from tinsmith_store.database import Database
from tinsmith_store.tables import ApiKey, Comparison, Vote

from ...common import paged, threaded
from ...tenancy.access import Caller
from ...validation.checks import check_text
from .comparisons import Pair, pair_of, replies_of
from .ranking import Entrant, Standing, Tally, rank

CHOICES = ("a", "tie", "b")
UNVOTED_SECONDS = 7 * 24 * 3600
"""Housekeeping deletes a comparison after this long, unless a rater has chosen a reply or a tie."""

_NEWEST_FIRST = Comparison.created_at.desc(), Comparison.id.desc()


class Listing(NamedTuple):
    pairs: list[Pair]
    cursor: Cursor


class Results(NamedTuple):
    groups: list[list[Standing]]
    self_comparisons: int
    """The comparisons with votes that the ranking leaves out, since one model wrote both replies."""
    preferences: int
    """The number of rows in the export."""


class Preference(NamedTuple):
    """A row for `tinsmith data prefs`."""

    prompt: str | list[Message]
    """A text that a reader would take for a whole chat is given as the user's message that it was."""
    response_a: str
    response_b: str
    choice: str
    rater: str
    rater_key: str
    model_a: str
    model_b: str
    truncated_a: bool
    truncated_b: bool


class Votes:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._results: dict[str, tuple[int, Results]] = {}
        """By tenant id, with the number of votes that they were computed from."""

    @threaded
    def pair(self, caller: Caller, comparison_id: str) -> Pair:
        with self._db.read() as session:
            return _seen_by(session, caller, _find(session, caller, comparison_id))

    @threaded
    def listing(self, caller: Caller, page: Page, *, awaiting: bool) -> Listing:
        """The comparisons that await the caller's vote, or all the others."""
        which = _awaits(caller) if awaiting else ~_awaits(caller)
        with self._db.read() as session:
            ids, cursor = paged(session, _own(caller, Comparison.id).where(which).order_by(*_NEWEST_FIRST), page)
            return Listing([_seen_by(session, caller, session.get_one(Comparison, id_)) for id_ in ids], cursor)

    @threaded
    def next_awaiting(self, caller: Caller, after: Pair) -> str | None:
        """The id of the next one in the list of those that await the caller's vote. After the last comes the first."""
        others = _own(caller, Comparison.id).where(_awaits(caller), Comparison.id != after.id).order_by(*_NEWEST_FIRST)
        older = others.where(tuple_(Comparison.created_at, Comparison.id) < (after.created_at, after.id))
        with self._db.read() as session:
            found: str | None = session.scalar(older.limit(1)) or session.scalar(others.limit(1))
        return found

    @threaded
    def cast(self, caller: Caller, comparison_id: str, choice: str | None) -> None:
        """Each key has one vote per comparison, which is final since voting reveals the models.

        A `choice` of None reveals the models and forfeits the vote.
        """
        caller.require_member("vote")
        if choice is not None and choice not in CHOICES:
            raise BadRequestError(f"your vote is {show(choice)}; it must be a, b or tie")
        with self._db.write() as session:
            if not (comparison := _find(session, caller, comparison_id, for_update=True)).comparable:
                raise BadRequestError("these replies are equal or empty, so neither can be preferred")
            if (earlier := session.get(Vote, (comparison.id, caller.key_id))) is None:
                rater = session.get_one(ApiKey, caller.key_id).name.strip() or caller.key_id
                session.add(Vote(comparison_id=comparison.id, key_id=caller.key_id, rater=rater, choice=choice))
            elif earlier.choice != choice:
                raise ConflictError("this key has seen which model wrote which reply, so it cannot vote again")

    @threaded
    def results(self, caller: Caller) -> Results:
        with self._db.read() as session:
            # A vote is never changed or deleted, so the results hold for as long as the number of votes does.
            count = session.execute(_voted(caller, func.count())).scalar_one()
            if (known := self._results.get(caller.tenant_id)) and known[0] == count:
                return known[1]
            tallies = _tallies(session, caller)
            exported = _voted(caller, Comparison.texts_sha256, Vote.key_id).distinct().subquery()
            preferences = session.execute(select(func.count()).select_from(exported)).scalar_one()
        results = Results(rank(tallies), sum(each.comparisons for each in tallies if each.a == each.b), preferences)
        self._results[caller.tenant_id] = count, results
        return results

    @threaded
    def preferences(self, caller: Caller) -> list[Preference]:
        """The tenant's votes, oldest first.

        If one key voted twice on the same prompt and replies, only its later vote is kept, since `tinsmith data prefs`
        refuses contradictions.
        """
        with self._db.read() as session:
            rows = session.execute(_voted(caller, Comparison, Vote).order_by(Vote.at)).all()
        keys_named = defaultdict(set)
        for _, vote in rows:
            keys_named[vote.rater.casefold()].add(vote.key_id)
        latest = {}
        for comparison, vote in rows:
            prompt, (a, b) = comparison.body["prompt"], replies_of(comparison.body)
            # A tool that reads only the name must not take two keys for one rater either.
            rater = vote.rater if len(keys_named[vote.rater.casefold()]) == 1 else f"{vote.rater} ({vote.key_id})"
            latest[comparison.texts_sha256, vote.key_id] = Preference(
                prompt=[{"role": "user", "content": prompt}] if is_chat(prompt) else prompt,
                response_a=a.text,
                response_b=b.text,
                choice=vote.choice,
                rater=rater,
                rater_key=vote.key_id,
                model_a=comparison.model_a,
                model_b=comparison.model_b,
                truncated_a=a.truncated,
                truncated_b=b.truncated,
            )
        return list(latest.values())


def _own(caller: Caller, *columns: Any) -> "Select[*tuple[Any, ...]]":
    return select(*columns).where(Comparison.tenant_id == caller.tenant_id)


def _voted(caller: Caller, *columns: Any) -> "Select[*tuple[Any, ...]]":
    """A row for each of the tenant's votes. Revealing the models is no vote."""
    return _own(caller, *columns).join_from(Comparison, Vote).where(Comparison.comparable, Vote.choice.is_not(None))


def _awaits(caller: Caller) -> ColumnElement[bool]:
    return Comparison.comparable & ~exists().where(Vote.comparison_id == Comparison.id, Vote.key_id == caller.key_id)


def _find(session: Session, caller: Caller, comparison_id: str, for_update: bool = False) -> Comparison:
    check_text("the comparison's id", comparison_id)
    query = _own(caller, Comparison).where(Comparison.id == comparison_id)
    comparison: Comparison | None = session.scalar(query.with_for_update() if for_update else query)
    if comparison is None:
        raise NotFoundError(f"there is no comparison {show(comparison_id)}")
    return comparison


def _seen_by(session: Session, caller: Caller, comparison: Comparison) -> Pair:
    return pair_of(comparison, session.get(Vote, (comparison.id, caller.key_id)))


def _tallies(session: Session, caller: Caller) -> list[Tally]:
    """Votes on one comparison judge the same two replies. They are not independent, so together they count once."""
    models = Comparison.model_a, Comparison.position_a, Comparison.model_b, Comparison.position_b
    share = func.avg(cast(case({"a": 1, "tie": 0.5, "b": 0}, value=Vote.choice), Double)).label("share")
    counts = [func.count().filter(Vote.choice == choice).label(choice) for choice in CHOICES]
    each = _voted(caller, *models, share, *counts).group_by(Comparison.created_at, Comparison.id).subquery()
    pairing = [each.c[column.key] for column in models]
    sums = func.count(), *(func.sum(each.c[name]) for name in ("share", *CHOICES))
    return [
        Tally(Entrant(a, position_a), Entrant(b, position_b), comparisons, points, *map(int, votes))
        for a, position_a, b, position_b, comparisons, points, *votes in session.execute(
            select(*pairing, *sums).group_by(*pairing)
        )
    ]
