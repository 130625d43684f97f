"""Asking two models for a reply. Whatever can refuse does so before either samples, and what is paid for is kept."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from tinsmith.errors import APIConnectionError, BadRequestError, NotFoundError, TinsmithError, from_proto
from tinsmith.protocol.ids import parse_weight_version
from tinsmith.protocol.wire import CheckpointPath, is_checkpoint, pack_tensor
from tinsmith.v1 import sampling_pb2
from tinsmith_store.database import Database
from tinsmith_store.database.dialects import upsert
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.storage import quota
from tinsmith_store.tables import ROW_BYTES, Checkpoint, Comparison, Kind, Operation, Run, WorkerRole

from ...catalog.checkpoints import find_usable, sampler_for
from ...catalog.models import Models
from ...common import threaded
from ...tenancy.access import Access, Caller
from ...text import Texts
from ...validation.checks import check_text, in_range
from ..outcomes import ended
from ..requests import Sampling
from ..samplers import Samplers
from .comparisons import Settings, columns_of
from .ranking import Entrant
from .replies import Prompt, chat_prompt, plain_prompt
from .votes import Votes

MAX_PROMPT = 100_000


class _Side(NamedTuple):
    entrant: Entrant
    prompt: Prompt
    request: sampling_pb2.SampleRequest


class Playground:
    def __init__(
        self, db: Database, access: Access, models: Models, texts: Texts, samplers: Samplers, sampling: Sampling
    ) -> None:
        self._db, self._access, self._models, self._texts = db, access, models, texts
        self._samplers, self._sampling = samplers, sampling
        self._finishing: set[asyncio.Task[TinsmithError | None]] = set()
        self.votes = Votes(db)

    async def compare(self, caller: Caller, prompt: str, settings: Settings, request_id: str) -> str:
        """Returns the comparison's id. A repeat with the same `request_id` gives the same one, and is not charged."""
        caller.require_member("sample")
        # Unlike other dashboard requests, this one makes workers compute, so it counts against the rate limit.
        await self._access.count_call(caller)
        if not prompt.strip():
            raise BadRequestError("the prompt is empty")
        in_range("the number of characters in the prompt", len(prompt), 1, MAX_PROMPT)
        identity = json.dumps([caller.key_id, request_id or secrets.token_hex(), prompt, settings])
        if await self._is_stored(id_ := hashlib.sha256(identity.encode()).hexdigest()[:16]):
            return id_

        models = settings.first, settings.second
        sides = [await self._side(caller, prompt, model, settings, f"{id_}-{at}") for at, model in enumerate(models)]
        same_weights = await self.same_weights(caller, *models)
        await self._require_room(caller, ROW_BYTES + len(prompt.encode()))
        started = await self._sampling.start_all(caller, [side.request for side in sides])

        async def finish() -> TinsmithError | None:
            await asyncio.wait([each.outcome for each in started])
            outcomes = [ended(each.outcome) for each in started]
            if all(outcome.HasField("error") for outcome in outcomes):
                return from_proto(outcomes[0].error)
            replies = [
                (side.entrant, await self._texts.in_turn(caller, 0, partial(side.prompt.reply, outcome), renders=True))
                for side, outcome in zip(sides, outcomes, strict=True)
            ]
            secrets.SystemRandom().shuffle(replies)
            columns = columns_of(prompt, settings, replies, same_weights)
            await retry_on_outage(partial(self._store, caller, id_, columns))
            return None

        # The first reply is charged while the second is still being written, so this goes on if the browser leaves.
        self._finishing.add(finishing := asyncio.create_task(finish()))
        finishing.add_done_callback(self._finishing.discard)
        if failure := await asyncio.shield(finishing):
            raise failure
        return id_

    @threaded
    def last_settings(self, caller: Caller) -> Settings | None:
        """Those of the latest comparison that the caller's key asked for."""
        own = select(Comparison.body).where(Comparison.key_id == caller.key_id)
        with self._db.read() as session:
            body = session.scalar(own.order_by(Comparison.created_at.desc()).limit(1))
        return Settings(**body["settings"]) if body else None

    @threaded
    def same_weights(self, caller: Caller, first: str, second: str) -> bool:
        """Whether two names stand for one model. It is False if either stands for none."""
        if not (is_checkpoint(first) and is_checkpoint(second)):
            return first == second and self._models.offers(first)
        with self._db.read() as session:
            try:
                check_text("the models' names", first + second)
                one, other = (find_usable(session, caller, path)[0] for path in (first, second))
            except (BadRequestError, NotFoundError):
                return False
            return one.blob == other.blob or _saved_without_a_step_between(session, one, other)

    @threaded
    def run_names(self, caller: Caller, models: Iterable[str]) -> dict[str, str]:
        """By checkpoint's path, the name of its run, if that is the tenant's own and has a name."""
        run_ids = {model: CheckpointPath.parse(model).run_id for model in models if is_checkpoint(model)}
        own = select(Run.id, Run.name).where(Run.tenant_id == caller.tenant_id, Run.id.in_(set(run_ids.values())))
        with self._db.read() as session:
            names = {id_: name for id_, name in session.execute(own) if name}
        return {model: names[id_] for model, id_ in run_ids.items() if id_ in names}

    async def _side(self, caller: Caller, text: str, model: str, settings: Settings, request_id: str) -> _Side:
        if not model:
            raise BadRequestError("choose two models")
        check_text("the model's name", model)
        sampler = await self._samplers.open(caller, sampler_for(model))
        # A person is waiting for the page, so fail at once instead of waiting for a worker.
        if obstacle := self._models.obstacles(WorkerRole.SAMPLE).get(sampler.base_model):
            raise APIConnectionError(f"waiting for {obstacle}")
        tokenizer = await self._texts.tokenizer(sampler.base_model)
        if settings.plain:
            render = partial(plain_prompt, tokenizer, text)
        else:
            render = partial(chat_prompt, tokenizer, sampler.chat_format, text)
        prompt = await self._texts.in_turn(caller, len(text), render, renders=not settings.plain)
        request = sampling_pb2.SampleRequest(
            request_id=request_id,
            sampler_id=sampler.sampler_id,
            prompt=pack_tensor(np.array(prompt.tokens, np.int32)),
            params=sampling_pb2.SamplingParams(
                max_tokens=settings.max_tokens, temperature=settings.temperature, skip_draws=True
            ),
        )
        if not is_checkpoint(model):
            return _Side(Entrant(model, 0), prompt, request)
        _, position = parse_weight_version(sampler.sampler_id)
        return _Side(Entrant(str(CheckpointPath.parse(model)), position), prompt, request)

    @threaded
    def _is_stored(self, comparison_id: str) -> bool:
        with self._db.read() as session:
            return session.get(Comparison, comparison_id) is not None

    @threaded
    def _require_room(self, caller: Caller, size_bytes: int) -> None:
        if self._db.disk:
            self._db.disk.require_room(size_bytes)
        with self._db.write() as session:
            quota.require_room(session, caller.tenant_id, size_bytes)

    @threaded
    def _store(self, caller: Caller, comparison_id: str, columns: dict[str, Any]) -> None:
        """No quota refuses this, since the replies have been paid for."""
        row = {"id": comparison_id, "tenant_id": caller.tenant_id, "key_id": caller.key_id, **columns}
        with self._db.write() as session:
            session.execute(upsert(self._db.engine.dialect, Comparison).values(row).on_conflict_do_nothing())


def _saved_without_a_step_between(session: Session, one: Checkpoint, other: Checkpoint) -> bool:
    """A run's state and its sampler weights are different files, but one model if they were saved together."""
    earlier, later = sorted([one.position, other.position])
    between = Operation.run_id == one.run_id, Operation.position > earlier, Operation.position <= later
    harmless = select(func.count()).where(*between, Operation.kind != Kind.OPTIM_STEP)
    return one.run_id == other.run_id and session.scalar(harmless) == later - earlier
