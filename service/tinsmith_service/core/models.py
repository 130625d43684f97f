"""The base models on offer."""

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from tinsmith._wire import show
from tinsmith.errors import APIConnectionError, NotFoundError
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.statement import Direct, Statement
from tinsmith_store.store import Store
from tinsmith_store.tables import Model

from .common import threaded
from .tenants import Caller
from .workers import Workers

_MODEL = Statement(select(Model.__table__).where(Model.name == bindparam("model")))


class Models:
    def __init__(self, store: Store, workers: Workers) -> None:
        self._store, self._workers = store, workers

    def obstacles(self) -> dict[str, str]:
        """The models that cannot take work now, with what each waits for."""
        return {name: reason for name in self._workers.models if (reason := self._workers.obstacle(name))}

    def require(self, via: Direct | Session, name: str) -> Model:
        if name not in self._workers.models:
            raise NotFoundError(f"unknown base model {show(name)}; this service has {', '.join(self._workers.models)}")
        if (row := _MODEL.first(via, model=name)) is None:
            # Its limits are not known before its first load. Clients retry.
            raise APIConnectionError(f"waiting for {self._workers.obstacle(name)}")
        return Model(**row._asdict())

    @threaded
    def list(self, caller: Caller, request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        response = pb.ListModelsResponse()
        with self._store.db.read() as session:
            for name in self._workers.models:
                entry = response.models.add(name=name, ready=self._workers.obstacle(name) is None)
                if model := session.get(Model, name):
                    entry.context_length, entry.vocab_size = model.context_length, model.vocab_size
        return response

    @threaded
    def tokenizer(self, caller: Caller, request: pb.GetTokenizerRequest) -> pb.GetTokenizerResponse:
        with self._store.db.read() as session:
            model = self.require(session, request.base_model)
        if model.tokenizer_blob is None:
            raise NotFoundError(f"{model.name} has no tokenizer")
        return pb.GetTokenizerResponse.FromString(self._store.blobs.get(model.tokenizer_blob))
