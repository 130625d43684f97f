"""The entry point of the SDK."""

import logging
import uuid
from collections.abc import Mapping
from typing import Any, Self

from .._transport import encode
from .._transport.connection import RETRY_SECONDS, Connection
from .._transport.endpoint import resolve
from .._transport.session import Session
from .._transport.tls import FilePath
from ..futures import APIFuture, kept
from ..protocol.wire import CheckpointPath
from ..types import ChatFormat, GetServerCapabilitiesResponse
from ..v1 import runs_pb2
from ..v1 import service_pb2 as pb
from ._twins import threaded_twin
from .admin import AdminClient
from .jobs import JobClient
from .rest import RestClient
from .sampling import SamplingClient, open_sampler
from .training import TrainingClient


class ServiceClient:
    """A connection to a Tinsmith service. It and the clients it makes are safe to share between threads.

    Args:
        user_metadata: Added to every run that this client creates.
        base_url: `grpc://HOST:PORT`, or `grpcs://` for TLS. Default: `TINSMITH_URL`, else this machine.
        api_key: Default: `TINSMITH_API_KEY`, else the key that a service on this machine made for itself.
        ca_file: For `grpcs://`, a PEM file of the CAs to trust. Default: `TINSMITH_CA_FILE`, else the public ones.
        retry_seconds: How long a call waits for a service that has gone away to come back.
    """

    def __init__(
        self,
        user_metadata: Mapping[str, str] | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        ca_file: FilePath | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        self._metadata = encode.build(pb.CreateRunRequest, user_metadata=user_metadata)
        self._connection = Connection(resolve(base_url, api_key, ca_file), retry_seconds)
        self._session = Session(self._connection)

    def get_server_capabilities(self) -> GetServerCapabilitiesResponse:
        """The base models on offer, with their limits."""
        return self.create_rest_client().get_server_capabilities().result()

    def create_lora_training_client(
        self,
        base_model: str,
        rank: int = 32,
        seed: int | None = None,
        train_mlp: bool | None = None,
        train_attn: bool | None = None,
        train_unembed: bool | None = None,
        user_metadata: Mapping[str, str] | None = None,
        *,
        alpha: float = 32,
        expert_rank: int | None = None,
        scalar_head: bool = False,
        chat_format: ChatFormat | None = None,
    ) -> TrainingClient:
        """Start a run on a new adapter. Its scale is `alpha / rank`, B is zero, and `seed` fixes A.

        By default the run trains every part that the model has, except an unembedding that is tied to the embedding.
        `expert_rank` is the rank of each expert in a mixture of experts: by default an eighth of `rank`, at least 1.
        `scalar_head` adds one output that starts at zero, for a critic or a reward model.
        `chat_format` gives the run another chat template or options for it, which its checkpoints remember.
        """
        parts = {"train_mlp": train_mlp, "train_attn": train_attn, "train_unembed": train_unembed}
        shape = {"rank": rank, "expert_rank": expert_rank, "alpha": alpha, "scalar_head": scalar_head or None}
        lora = encode.build(runs_pb2.LoraConfig, seed=seed, **shape, **parts)
        return self._create_run(chat_format, base_model=base_model, lora=lora, user_metadata=user_metadata)

    def create_training_client_from_state(
        self,
        path: str,
        base_model: str | None = None,
        user_metadata: Mapping[str, str] | None = None,
        *,
        scalar_head: bool | None = None,
        chat_format: ChatFormat | None = None,
    ) -> TrainingClient:
        """Start a run from a checkpoint's weights, with a new optimizer. `scalar_head` adds or drops the head."""
        lora = None if scalar_head is None else encode.build(runs_pb2.LoraConfig, scalar_head=scalar_head)
        return self._create_run(
            chat_format, state_path=_checked(path), lora=lora, base_model=base_model, user_metadata=user_metadata
        )

    def create_training_client_from_state_with_optimizer(
        self,
        path: str,
        base_model: str | None = None,
        user_metadata: Mapping[str, str] | None = None,
        *,
        chat_format: ChatFormat | None = None,
    ) -> TrainingClient:
        """Start a run that goes on exactly where `save_state` was called, pending gradient included."""
        fields = {"base_model": base_model, "user_metadata": user_metadata}
        return self._create_run(chat_format, state_path=_checked(path), with_optimizer=True, **fields)

    def attach_training_client(self, run_id: str) -> TrainingClient:
        """Take over a run by its `model_id`, as it stands after every acknowledged call.

        The client that had the run is shut out: its later calls raise `ConflictError`.
        """
        request = encode.build(pb.AttachRunRequest, request_id=uuid.uuid4().hex, run_id=run_id)
        response = self._connection.call(self._connection.stub.AttachRun, request)
        return TrainingClient(self._session, response.run, response.epoch, response.chat_format)

    def create_sampling_client(self, model_path: str | None = None, base_model: str | None = None) -> SamplingClient:
        """Open a sampler on a checkpoint of any kind, or on the bare base model."""
        return open_sampler(self._session, model_path, base_model)

    def copy_weights(self, path: str, *, ttl_seconds: int | None = None) -> APIFuture[str]:
        """Copy one of this tenant's checkpoints, or a public one, into a new run. Gives the copy's path."""
        return self.create_rest_client().copy_weights(path, ttl_seconds=ttl_seconds)

    def create_rest_client(self) -> RestClient:
        """For looking after runs and checkpoints, and for exporting and importing adapters."""
        return RestClient(self._connection)

    def create_admin_client(self) -> AdminClient:
        """For tenants, quotas, keys, usage, the audit log and workers."""
        return AdminClient(self._connection)

    def create_job_client(self) -> JobClient:
        """For following and looking after the recipes that the service runs."""
        return JobClient(self._connection)

    def close(self, status: str | None = None, detail: str | None = None) -> APIFuture[None]:
        """Send what is queued, release the runs that this client writes, and hang up.

        Acknowledged operations still run. A released run does not count as open, and can be reattached.
        `status` and `detail` say how the work ended, as in Tinker. They go to the `tinsmith` logger.
        """
        if status or detail:
            logging.getLogger("tinsmith").info("closing with status %s: %s", status, detail)
        self._session.close()
        return APIFuture(kept(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_run(self, chat_format: ChatFormat | None, **fields: Any) -> TrainingClient:
        request = pb.CreateRunRequest(request_id=uuid.uuid4().hex, user_metadata=self._metadata.user_metadata)
        request.MergeFrom(encode.build(pb.CreateRunRequest, chat_format=encode.chat_format(chat_format), **fields))
        response = self._connection.call(self._connection.stub.CreateRun, request)
        return TrainingClient(self._session, response.run, response.epoch, response.chat_format)

    get_server_capabilities_async = threaded_twin(get_server_capabilities)
    create_lora_training_client_async = threaded_twin(create_lora_training_client)
    create_training_client_from_state_async = threaded_twin(create_training_client_from_state)
    create_training_client_from_state_with_optimizer_async = threaded_twin(
        create_training_client_from_state_with_optimizer
    )
    create_sampling_client_async = threaded_twin(create_sampling_client)


def _checked(path: str) -> str:
    """Validate a checkpoint path. The service would read an empty one as a request for a new adapter."""
    return str(CheckpointPath.parse(path))
