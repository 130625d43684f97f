"""Looking after runs and checkpoints. The name is Tinker's; the calls go over gRPC like all others."""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from .._transport import decode
from .._transport.connection import Connection
from .._transport.encode import build
from .._transport.endpoint import resolve
from .._transport.paging import read_all
from .._transport.tls import FilePath
from ..errors import BadRequestError
from ..futures import APIFuture
from ..protocol.wire import CheckpointPath, show
from ..types import (
    Checkpoint,
    CheckpointsListResponse,
    Cursor,
    GetServerCapabilitiesResponse,
    OperationsListResponse,
    Rollout,
    RunState,
    TrainingRun,
    TrainingRunsResponse,
    WeightsInfoResponse,
)
from ..v1 import activity_pb2, checkpoints_pb2, common_pb2, runs_pb2
from ..v1 import service_pb2 as pb
from . import _adapter_files, _export, _logs
from ._twins import awaited_twin
from .admin import create_key

T = TypeVar("T")


class RestClient:
    """Manages the runs and checkpoints of the key's tenant. Operators can also watch and cancel others' runs.

    Lists are newest first. `base_url`, `api_key` and `ca_file` default as in `ServiceClient`, whose
    `create_rest_client` also makes a `RestClient`.
    """

    def __init__(
        self,
        _connection: Connection | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        ca_file: FilePath | None = None,
    ) -> None:
        self._connection = _connection or Connection(resolve(base_url, api_key, ca_file))
        self._call, self._stub = self._connection.call, self._connection.stub

    def get_server_capabilities(self) -> APIFuture[GetServerCapabilitiesResponse]:
        return self._start(lambda: decode.capabilities(self._call(self._stub.ListModels, pb.ListModelsRequest())))

    def get_training_run(self, training_run_id: str) -> APIFuture[TrainingRun]:
        return self._start(lambda: self._get_run(training_run_id))

    def get_training_run_by_tinker_path(self, tinker_path: str) -> APIFuture[TrainingRun]:
        """The run that saved a checkpoint."""
        return self._start(lambda: self._get_run(CheckpointPath.parse(tinker_path).run_id))

    def list_training_runs(
        self,
        limit: int = 20,
        offset: int = 0,
        *,
        search: str | None = None,
        name: str | None = None,
        sweep: str | None = None,
        state: RunState | None = None,
        base_model: str | None = None,
        tenant: str | None = None,
        all_tenants: bool = False,
    ) -> APIFuture[TrainingRunsResponse]:
        """`search` finds words in a run's id, name, base model or metadata's values. `name` and `sweep` match exactly.

        `tenant` and `all_tenants` are for operators.
        """

        def fetch() -> TrainingRunsResponse:
            code = next((code for code, word in decode.RUN_STATES.items() if word == state), None)
            if state is not None and code is None:
                raise BadRequestError(f"state is {show(state)}; it must be {' or '.join(decode.RUN_STATES.values())}")
            page = build(common_pb2.Page, limit=limit, offset=offset)
            filters = {"search": search, "state": code, "base_model": base_model, "tenant": tenant}
            request = build(pb.ListRunsRequest, page=page, name=name, sweep=sweep, all_tenants=all_tenants, **filters)
            response = self._call(self._stub.ListRuns, request)
            return TrainingRunsResponse([*map(decode.training_run, response.runs)], decode.cursor(response.cursor))

        return self._start(fetch)

    def list_operations(
        self, training_run_id: str, limit: int = 100, offset: int = 0, *, failed: bool = False
    ) -> APIFuture[OperationsListResponse]:
        """A run's operations with their waiting and compute time, and its recoveries."""

        def fetch() -> OperationsListResponse:
            page = build(common_pb2.Page, limit=limit, offset=offset)
            request = build(activity_pb2.ListOperationsRequest, run_id=training_run_id, failed=failed, page=page)
            return decode.timeline(self._call(self._stub.ListOperations, request))

        return self._start(fetch)

    def cancel_training_run(self, training_run_id: str, *, stop: bool = False) -> APIFuture[int]:
        """Cancel a run's unfinished operations, of those that the service has received. Returns their number.

        The run stays usable. If one was a `forward_backward`, the next `optim_step` applies nothing and fails.
        With `stop`, the run is also released, and refuses its client's further calls until a client attaches anew.
        """

        def cancel() -> int:
            request = build(pb.CancelOperationsRequest, run_id=training_run_id, all=True, stop=stop)
            return self._call(self._stub.CancelOperations, request).cancelled

        return self._start(cancel)

    def release_training_run(self, training_run_id: str) -> APIFuture[None]:
        """Stop counting a run as open. Nothing is lost, and its next use reopens it."""

        def release() -> None:
            self._call(self._stub.ReleaseRun, build(pb.ReleaseRunRequest, run_id=training_run_id))

        return self._start(release)

    def delete_training_run(self, training_run_id: str, *, delete_checkpoints: bool = False) -> APIFuture[None]:
        """Delete a run: its pending calls fail and its unnamed samplers close. Checkpoints stay by default."""

        def delete() -> None:
            request = build(pb.DeleteRunRequest, run_id=training_run_id, delete_checkpoints=delete_checkpoints)
            self._connection.delete(self._stub.DeleteRun, request)

        return self._start(delete)

    def get_metrics(self, training_run_id: str, name: str | None = None) -> APIFuture[dict[str, dict[int, float]]]:
        """What `log_metrics` stored, by name and then step."""
        return self._start(lambda: _logs.read_metrics(self._connection, training_run_id, name))

    def list_rollouts(
        self, training_run_id: str, step: int | None = None, limit: int = 100, offset: int = 0
    ) -> APIFuture[list[Rollout]]:
        """What `log_rollouts` stored: the latest step first, and within a step as logged."""
        return self._start(lambda: _logs.read_rollouts(self._connection, training_run_id, step, limit, offset))

    def list_checkpoints(self, training_run_id: str) -> APIFuture[CheckpointsListResponse]:
        """All of one run's checkpoints."""

        def fetch() -> CheckpointsListResponse:
            if not training_run_id:  # The service would read an empty id as all runs.
                raise BadRequestError(f"training_run_id is {training_run_id!r}; it must be a run's id")
            found = read_all(
                lambda page: self._list_checkpoints(training_run_id, page.limit, page.offset).checkpoints,
                lambda checkpoint: checkpoint.path,
            )
            return CheckpointsListResponse(found, Cursor(0, len(found), len(found)))

        return self._start(fetch)

    def list_user_checkpoints(self, limit: int = 100, offset: int = 0) -> APIFuture[CheckpointsListResponse]:
        """The checkpoints of all runs."""
        return self._start(lambda: self._list_checkpoints("", limit, offset))

    def delete_checkpoint(self, training_run_id: str, checkpoint_id: str) -> APIFuture[None]:
        """`checkpoint_id` is KIND/NAME. Runs that started from it and its owner's samplers keep working."""
        return self.delete_checkpoint_from_tinker_path(f"tinsmith://{training_run_id}/{checkpoint_id}")

    def delete_checkpoint_from_tinker_path(self, tinker_path: str) -> APIFuture[None]:
        def delete() -> None:
            self._connection.delete(self._stub.DeleteCheckpoint, build(pb.DeleteCheckpointRequest, path=tinker_path))

        return self._start(delete)

    def get_checkpoint(self, path: str) -> APIFuture[Checkpoint]:
        """Describe one of this tenant's checkpoints, or a public one."""
        return self._start(lambda: decode.checkpoint(self._get_checkpoint(path)))

    def get_weights_info_by_tinker_path(self, tinker_path: str) -> APIFuture[WeightsInfoResponse]:
        return self._start(lambda: decode.weights_info(self._get_checkpoint(tinker_path)))

    def publish_checkpoint_from_tinker_path(self, tinker_path: str) -> APIFuture[None]:
        """Let every tenant that knows the checkpoint's path sample it, train from it, copy it and export it."""
        return self._update_checkpoint(tinker_path, public=True)

    def unpublish_checkpoint_from_tinker_path(self, tinker_path: str) -> APIFuture[None]:
        """Make a checkpoint private again. Other tenants keep the runs and copies that they made from it."""
        return self._update_checkpoint(tinker_path, public=False)

    def set_checkpoint_ttl_from_tinker_path(self, tinker_path: str, ttl_seconds: int | None) -> APIFuture[None]:
        """Have the checkpoint deleted `ttl_seconds` from now. None keeps it indefinitely."""
        expiry = {"keep": True} if ttl_seconds is None else {"ttl_seconds": ttl_seconds}
        return self._update_checkpoint(tinker_path, **expiry)

    def copy_weights(self, path: str, *, ttl_seconds: int | None = None) -> APIFuture[str]:
        """Copy one of this tenant's checkpoints, or a public one, into a new run. Gives the copy's path."""

        def copy() -> str:
            fields = {"request_id": uuid.uuid4().hex, "path": path, "ttl_seconds": ttl_seconds}
            request = build(checkpoints_pb2.CopyCheckpointRequest, **fields)
            return self._call(self._stub.CopyCheckpoint, request).checkpoint.path

        return self._start(copy)

    def export_checkpoint(
        self,
        path: str,
        output_dir: FilePath,
        *,
        merge: bool = False,
        gguf: bool = False,
        base_model: FilePath | None = None,
        dtype: str | None = None,
    ) -> APIFuture[Path]:
        """Write a checkpoint of any kind into a new or empty folder, as a PEFT adapter with a model card.

        Gives the folder, or with `gguf` the GGUF file.

        Args:
            merge: Write a whole transformers model with its tokenizer instead. This loads torch and the base model.
            gguf: Write a whole model for llama.cpp and Ollama instead. `output_dir` may then be a new `NAME.gguf`.
            base_model: The base model's name or folder on this machine, if the service knows it by another.
            dtype: Of a whole model. Default: float32, since bfloat16, float16 and GGUF's q8_0 round small updates away.
        """
        return self._start(
            lambda: _export.export(self._connection, path, output_dir, merge, gguf, base_model, dtype).path
        )

    def import_adapter(
        self,
        adapter_dir: FilePath,
        *,
        base_model: str | None = None,
        name: str | None = None,
        user_metadata: Mapping[str, str] | None = None,
    ) -> APIFuture[Checkpoint]:
        """Store a PEFT LoRA adapter as a checkpoint of a new run, to train from or to sample.

        Args:
            base_model: The service's name for the adapter's base model, if the adapter's config has another.
            name: The checkpoint's name. Default: `imported`.
        """
        fields = {"base_model": base_model, "name": name, "user_metadata": user_metadata}
        return self._start(lambda: decode.checkpoint(_adapter_files.upload(self._connection, adapter_dir, **fields)))

    def create_api_key(self, tenant: str) -> APIFuture[str]:
        """Make a member's key and give its secret. `AdminClient.create_api_key` has the options."""
        return self._start(lambda: create_key(self._connection, tenant).key)

    def _start(self, work: Callable[[], T]) -> APIFuture[T]:
        return APIFuture(self._connection.start(work))

    def _get_run(self, run_id: str) -> TrainingRun:
        return decode.training_run(self._call(self._stub.GetRun, build(pb.GetRunRequest, run_id=run_id)).run)

    def _get_checkpoint(self, path: str) -> runs_pb2.Checkpoint:
        return self._call(self._stub.GetCheckpoint, build(checkpoints_pb2.GetCheckpointRequest, path=path)).checkpoint

    def _update_checkpoint(self, path: str, **changes: Any) -> APIFuture[None]:
        def update() -> None:
            request = build(checkpoints_pb2.UpdateCheckpointRequest, path=path, **changes)
            self._call(self._stub.UpdateCheckpoint, request)

        return self._start(update)

    def _list_checkpoints(self, run_id: str, limit: int, offset: int) -> CheckpointsListResponse:
        request = build(
            pb.ListCheckpointsRequest, run_id=run_id, page=build(common_pb2.Page, limit=limit, offset=offset)
        )
        response = self._call(self._stub.ListCheckpoints, request)
        return CheckpointsListResponse([*map(decode.checkpoint, response.checkpoints)], decode.cursor(response.cursor))

    get_training_run_async = awaited_twin(get_training_run)
    get_training_run_by_tinker_path_async = awaited_twin(get_training_run_by_tinker_path)
    list_training_runs_async = awaited_twin(list_training_runs)
    list_checkpoints_async = awaited_twin(list_checkpoints)
    list_user_checkpoints_async = awaited_twin(list_user_checkpoints)
    delete_checkpoint_async = awaited_twin(delete_checkpoint)
    delete_checkpoint_from_tinker_path_async = awaited_twin(delete_checkpoint_from_tinker_path)
    publish_checkpoint_from_tinker_path_async = awaited_twin(publish_checkpoint_from_tinker_path)
    unpublish_checkpoint_from_tinker_path_async = awaited_twin(unpublish_checkpoint_from_tinker_path)
    set_checkpoint_ttl_from_tinker_path_async = awaited_twin(set_checkpoint_ttl_from_tinker_path)
