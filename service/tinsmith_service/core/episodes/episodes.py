"""An episode's life: it is opened, takes calls, and is finished or lost."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from tinsmith.errors import (
    APIConnectionError,
    AuthenticationError,
    BadRequestError,
    NotFoundError,
    QuotaExceededError,
    RateLimitError,
    RequestFailedError,
    TinsmithError,
)
from tinsmith.protocol.draws import RANGES
from tinsmith.protocol.wire import show
from tinsmith.v1 import episodes_pb2 as pb
from tinsmith.v1.sampling_pb2 import SamplingParams
from tinsmith_store.database import Database
from tinsmith_store.tables import ApiKey, Episode

from ..common import threaded, timestamp
from ..errors import ContextLengthError
from ..sampling.samplers import Samplers
from ..tenancy.access import EPISODE_KEY_PREFIX, Caller, hash_key
from ..text import Texts
from ..validation.checks import in_range
from . import records

TTL_SECONDS, MAX_TTL_SECONDS = 3600, 24 * 3600
MAX_EPISODES = 10_000
"""How many episodes a tenant may have, open or finished."""
_SHAPING = ("top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias")


class Turn(NamedTuple):
    """One request in an episode."""

    settings: pb.OpenEpisodeRequest
    number: int

    def limit(self, max_tokens: int | None) -> int | None:
        return min((each for each in (max_tokens, self.settings.max_tokens or None) if each is not None), default=None)

    def overrule(self, params: SamplingParams) -> None:
        """An agent's own settings suit production. In training they could make a group's episodes all the same."""
        params.skip_draws = self.settings.skip_draws
        if self.settings.HasField("temperature"):
            params.temperature = self.settings.temperature
            for name in (*_SHAPING, "seed"):
                params.ClearField(name)  # type: ignore[arg-type]
        if self.settings.HasField("seed"):
            params.seed = int.from_bytes(hashlib.sha256(f"{self.settings.seed}/{self.number}".encode()).digest()[:7])


class Episodes:
    def __init__(self, db: Database, samplers: Samplers, texts: Texts) -> None:
        self._db, self._samplers, self._texts = db, samplers, texts
        self.address = pb.OpenEpisodeResponse()
        """Where agents reach the service. It is known only once the HTTP server listens."""

    async def open(self, caller: Caller, request: pb.OpenEpisodeRequest) -> pb.OpenEpisodeResponse:
        caller.require_member("open episodes")
        seconds = request.ttl_seconds if request.HasField("ttl_seconds") else TTL_SECONDS
        in_range("ttl_seconds", seconds, 1, MAX_TTL_SECONDS)
        in_range("temperature", request.temperature, *RANGES["temperature"])
        if request.HasField("max_tokens"):
            in_range("max_tokens", request.max_tokens, 1, 2**31 - 1)
        await self._texts.tokenizer(await self._samplers.base_model(caller, request.sampler_id))
        return await self._create(caller, request, time.time() + seconds)

    @threaded
    def _create(self, caller: Caller, request: pb.OpenEpisodeRequest, expires_at: float) -> pb.OpenEpisodeResponse:
        id_, key = f"episode-{secrets.token_hex(12)}", EPISODE_KEY_PREFIX + secrets.token_urlsafe(32)
        with self._db.write() as session:
            own = select(func.count()).where(Episode.tenant_id == caller.tenant_id)
            if session.scalars(own).one() >= MAX_EPISODES:
                message = f"a tenant may have {MAX_EPISODES} episodes; delete those that are done, or let them expire"
                raise QuotaExceededError(message, limit=MAX_EPISODES)
            episode = Episode(id=id_, sha256=hash_key(key), request=request.SerializeToString(), expires_at=expires_at)
            episode.tenant_id, episode.key_id, episode.sampler_id = caller.tenant_id, caller.key_id, request.sampler_id
            episode.key_sha256 = session.get_one(ApiKey, caller.key_id).sha256
            session.add(episode)
        response = pb.OpenEpisodeResponse(episode_id=id_, key=key, expire_time=timestamp(expires_at))
        response.MergeFrom(self.address)
        return response

    @threaded
    def finish(self, caller: Caller, request: pb.FinishEpisodeRequest) -> pb.FinishEpisodeResponse:
        caller.require_member("finish episodes")
        with self._db.write() as session:
            (episode := _find(session, caller, request.episode_id)).finished = True
        _require_whole(episode)
        with self._db.read() as session:
            record = records.read(session, episode)
            # The calls would be missing if the episode had been deleted between the two transactions.
            _find(session, caller, request.episode_id, lock=False)
        return record

    @threaded
    def delete(self, caller: Caller, request: pb.DeleteEpisodeRequest) -> pb.DeleteEpisodeResponse:
        caller.require_member("delete episodes")
        with self._db.write() as session:
            session.delete(_find(session, caller, request.episode_id))
        return pb.DeleteEpisodeResponse()

    @threaded
    def begin(self, caller: Caller) -> Turn:
        """Count a request that came with an episode's key."""
        with self._db.write() as session:
            (episode := _own(session, caller)).begun_calls += 1
            return Turn(pb.OpenEpisodeRequest.FromString(episode.request), episode.begun_calls)

    @threaded
    def find_parent(self, caller: Caller, prompt: str) -> records.Parent | None:
        with self._db.read() as session:
            return records.find_parent(session, _id(caller), prompt)

    @threaded
    def record(self, caller: Caller, calls: Sequence[records.Call]) -> None:
        with self._db.write() as session:
            episode = _own(session, caller)
            for call in calls:
                records.append(session, episode, call)

    @threaded
    def note_failure(self, caller: Caller, error: TinsmithError) -> None:
        """A failure that is not the agent's fault, and that no retry mends, loses the episode.

        The agent's reward would otherwise blame the model for it.
        """
        overflowed = isinstance(error, ContextLengthError)
        if overflowed or not isinstance(error, BadRequestError | RateLimitError | APIConnectionError):
            own = update(Episode).where(Episode.id == _id(caller), ~Episode.finished, Episode.loss.is_(None))
            with self._db.write() as session:
                session.execute(own.values(overflowed=True) if overflowed else own.values(loss=error.message))


def _find(session: Session, caller: Caller, episode_id: str, lock: bool = True) -> Episode:
    query = select(Episode).filter_by(id=episode_id, tenant_id=caller.tenant_id).where(Episode.expires_at > time.time())
    if (episode := session.scalar(query.with_for_update() if lock else query)) is None:
        raise NotFoundError(f"there is no episode {show(episode_id)}; it may have outlived its ttl_seconds")
    return episode


def _id(caller: Caller) -> str:
    assert caller.episode
    return caller.episode.id


def _own(session: Session, caller: Caller) -> Episode:
    episode = session.get(Episode, _id(caller), with_for_update=True)
    if episode is None or episode.finished:
        raise AuthenticationError("the key's episode is over")
    _require_whole(episode)
    return episode


def _require_whole(episode: Episode) -> None:
    if episode.loss:
        raise RequestFailedError(f"the episode is lost: {episode.loss}")
