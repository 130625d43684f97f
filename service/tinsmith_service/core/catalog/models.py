"""The base models on offer."""

import asyncio
import hashlib
from typing import Any

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from tinsmith.errors import APIConnectionError, NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.database.statement import Direct, Statement
from tinsmith_store.store import Store
from tinsmith_store.tables import Model, WorkerRole

from ..common import threaded
from ..deployment import Workers
from ..tenancy.access import Caller

_FIELDS = "name", "vocab_size", "context_length", "training_length", "tokenizer_blob", "end_tokens"
MODEL_COLUMNS = [getattr(Model, name).label(f"model_{name}") for name in _FIELDS]
"""For a query of runs, with an outer join to their models. `Models.joined` takes such a row."""
_MODEL = Statement(select(*(getattr(Model, name) for name in _FIELDS)).where(Model.name == bindparam("model")))


class Models:
    def __init__(self, store: Store, workers: Workers) -> None:
        self._db, self._blobs, self._workers = store.db, store.blobs, workers

    def obstacles(self, role: WorkerRole | None = None) -> dict[str, str]:
        """The models that cannot take work now (for `role`, if given), each with what it waits for."""
        if not self._workers.models:
            return {"": "a model to be added, or in a cluster a worker to join"}
        return {name: reason for name in self._workers.models if (reason := self._workers.obstacle(name, role=role))}

    def lack_workers(self, waiting_for: str) -> bool:
        """Whether a `waiting_for` text means that the work has no worker, rather than that it is waiting its turn."""
        return any(waiting_for in self.obstacles(role).values() for role in (WorkerRole.TRAIN, WorkerRole.SAMPLE))

    @property
    def offered(self) -> frozenset[str]:
        return frozenset(self._workers.models)

    def offers(self, name: str) -> bool:
        return name in self._workers.models

    def require_offered(self, name: str) -> None:
        if not self.offers(name):
            raise NotFoundError(self._unknown(name))

    def require(self, via: Direct | Session, name: str) -> Model:
        if not self.offers(name) and _MODEL.first(via, model=name):
            past = "It was served before, and its runs and checkpoints work again once an operator adds it"
            raise NotFoundError(f"{self._unknown(name)}. {past}")
        self.require_offered(name)
        if (row := _MODEL.first(via, model=name)) is None:
            # The model's limits are unknown until a worker first loads it. Clients retry this error.
            raise APIConnectionError(f"waiting for {self._workers.obstacle(name) or 'its worker to load it'}")
        return Model(**row._asdict())

    async def joined(self, row: Any) -> Model:
        """Like `require`, for a row that has a `base_model` and `MODEL_COLUMNS`, and so needs no query of its own."""
        if row.model_name is None or not self.offers(row.base_model):
            return await self.find(row.base_model)
        return Model(**{name: getattr(row, f"model_{name}") for name in _FIELDS})

    def _unknown(self, name: str) -> str:
        return f"unknown base model {show(name)}; this service has {', '.join(self._workers.models) or 'none now'}"

    @threaded
    def list(self, caller: Caller, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        response = pb.ListModelsResponse()
        with self._db.read() as session:
            for name in self._workers.models:
                entry = response.models.add(name=name, ready=self._workers.obstacle(name) is None)
                if model := session.get(Model, name):
                    entry.context_length, entry.vocab_size = model.context_length, model.vocab_size
        return response

    async def tokenizer(self, caller: Caller, request: pb.GetTokenizerRequest) -> pb.GetTokenizerResponse:
        if (model := await self.find(request.base_model)).tokenizer_blob is None:
            raise NotFoundError(f"{model.name} has no tokenizer")
        version = hashlib.sha256(model.tokenizer_blob.encode()).hexdigest()[:16]
        response = pb.GetTokenizerResponse(version=version)
        if request.known_version != version:
            response.MergeFromString(await asyncio.to_thread(self._blobs.get, model.tokenizer_blob))
        return response

    @threaded
    def find(self, name: str) -> Model:
        with self._db.direct() as direct:
            return self.require(direct, name)
