"""From protos to the SDK's types."""

import math
from collections.abc import Sequence
from dataclasses import fields
from datetime import UTC, datetime
from typing import Literal, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from .. import types
from ..protocol.versions import unpack_versions
from ..protocol.wire import CheckpointPath, unpack_json, unpack_tensor
from ..types.catalog import WeightsInfoResponse
from ..types.sampling import TopLogprobs
from ..v1 import activity_pb2, admin_pb2, common_pb2, logs_pb2, operations_pb2, runs_pb2, sampling_pb2, service_pb2

T = TypeVar("T")

RUN_STATES: dict[int, types.RunState] = {
    runs_pb2.RUN_STATE_RUNNING: "running",
    runs_pb2.RUN_STATE_STUCK: "stuck",
    runs_pb2.RUN_STATE_IDLE: "idle",
    runs_pb2.RUN_STATE_RELEASED: "released",
    runs_pb2.RUN_STATE_CANCELLED: "cancelled",
}
RUN_ENDINGS: dict[int, types.RunEnding] = {
    runs_pb2.RUN_ENDING_FINISHED: "finished",
    runs_pb2.RUN_ENDING_INTERRUPTED: "interrupted",
    runs_pb2.RUN_ENDING_FAILED: "failed",
}
ROLES: dict[admin_pb2.Role.ValueType, types.Role] = {
    admin_pb2.ROLE_ADMIN: "admin",
    admin_pb2.ROLE_MEMBER: "member",
    admin_pb2.ROLE_READ_ONLY: "read-only",
}
_CHECKPOINT_TYPES: dict[str, Literal["training", "sampler", "external"]] = {
    "weights": "training",
    "sampler_weights": "sampler",
    "external_weights": "external",
}


def batch_output(loss_fn: str, chunks: Sequence[operations_pb2.OperationResult]) -> types.ForwardBackwardOutput:
    names = [name for name in ("logprobs", "entropy", "values") if getattr(chunks[0], name)]
    columns = [[_tensor(tensor) for chunk in chunks for tensor in getattr(chunk, name)] for name in names]
    outputs = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    weights = [chunk.metrics["loss_tokens:sum"] for chunk in chunks]
    metrics = {}
    for name in sorted({name for chunk in chunks for name in chunk.metrics}):
        values = [chunk.metrics.get(name, 0.0) for chunk in chunks]
        if name.endswith(":mean"):
            metrics[name] = sum(v * w for v, w in zip(values, weights, strict=True)) / max(sum(weights), 1)
        else:
            metrics[name] = max(values) if name.endswith(":max") else sum(values)
    return types.ForwardBackwardOutput(loss_fn, outputs, metrics)


def sample_response(response: sampling_pb2.SampleResponse, prompt_length: int) -> types.SampleResponse:
    def aligned(last: list[T]) -> list[T | None]:
        return [*[None] * (prompt_length - len(last)), *last]

    prompt_draws = _tensor(response.prompt_draws) if response.HasField("prompt_draws") else None
    sequences = [
        types.SampledSequence(
            tokens=unpack_tensor(sequence.tokens).tolist(),
            logprobs=unpack_tensor(sequence.logprobs).tolist(),
            stop_reason="stop" if sequence.stop_reason == sampling_pb2.STOP_REASON_STOP else "length",
            weight_version=response.weight_version,
            topk_logprobs=_top_k(sequence.topk_logprobs) if sequence.HasField("topk_logprobs") else None,
            drawn=_drawn(sequence.drawn, prompt_draws) if sequence.HasField("drawn") else None,
            token_versions=unpack_versions(sequence.versions) or [response.weight_version] * sequence.tokens.shape[0],
        )
        for sequence in response.sequences
    ]
    scored, ranked = response.HasField("prompt_logprobs"), response.HasField("topk_prompt_logprobs")
    targeted = response.HasField("target_prompt_logprobs")
    return types.SampleResponse(
        sequences=sequences,
        weight_version=response.weight_version,
        prompt_logprobs=aligned(unpack_tensor(response.prompt_logprobs).tolist()) if scored else None,
        topk_prompt_logprobs=aligned(_top_k(response.topk_prompt_logprobs)) if ranked else None,
        prompt_cache_hit_tokens=response.prompt_cache_hit_tokens,
        target_prompt_logprobs=_tensor(response.target_prompt_logprobs) if targeted else None,
        prompt_alt_tokens=_alt_tokens(response.prompt_alt_tokens) if response.HasField("prompt_alt_tokens") else None,
        score=response.score if response.HasField("score") else None,
        engine=response.engine or "tinsmith",
    )


def _tensor(tensor: common_pb2.Tensor) -> types.TensorData:
    return types.TensorData(unpack_tensor(tensor))


def _drawn(drawn: sampling_pb2.Drawn, prompt_draws: types.TensorData | None) -> types.Drawn:
    return types.Drawn(unpack_tensor(drawn.logprobs).tolist(), _tensor(drawn.draws), prompt_draws)


def _alt_tokens(drawn: sampling_pb2.TopK) -> types.PromptAltTokens:
    return types.PromptAltTokens(_tensor(drawn.tokens), _tensor(drawn.logprobs))


def _top_k(top: sampling_pb2.TopK) -> list[TopLogprobs]:
    rows = zip(unpack_tensor(top.tokens).tolist(), unpack_tensor(top.logprobs).tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -math.inf] for row in rows]


def capabilities(response: service_pb2.ListModelsResponse) -> types.GetServerCapabilitiesResponse:
    return types.GetServerCapabilitiesResponse(
        [types.SupportedModel(m.name, m.context_length or None, m.vocab_size or None, m.ready) for m in response.models]
    )


def checkpoint(message: runs_pb2.Checkpoint) -> types.Checkpoint:
    path = CheckpointPath.parse(message.path)
    return types.Checkpoint(
        path=message.path,
        checkpoint_id=f"{path.kind}/{path.name}",
        checkpoint_type=_CHECKPOINT_TYPES[path.kind],
        base_model=message.base_model,
        time=message.create_time.ToDatetime(UTC),
        size_bytes=message.size_bytes,
        user_metadata=dict(message.user_metadata),
        expires_at=_time_if_set(message.expire_time),
        public=message.public,
        record=run_record(message.record) if message.HasField("record") else None,
    )


def weights_info(message: runs_pb2.Checkpoint) -> WeightsInfoResponse:
    lora = message.lora
    return WeightsInfoResponse(
        message.base_model,
        lora.rank,
        lora.alpha,
        lora.train_attn,
        lora.train_mlp,
        lora.train_unembed,
        scalar_head=lora.scalar_head,
        expert_rank=lora.expert_rank if lora.HasField("expert_rank") else lora.rank,
    )


def training_run(run: runs_pb2.Run) -> types.TrainingRun:
    return types.TrainingRun(
        training_run_id=run.id,
        base_model=run.base_model,
        model_owner=run.owner,
        lora_rank=run.lora.rank,
        last_request_time=run.last_request_time.ToDatetime(UTC),
        last_checkpoint=checkpoint(run.last_checkpoint) if run.last_checkpoint.path else None,
        last_sampler_checkpoint=checkpoint(run.last_sampler_checkpoint) if run.last_sampler_checkpoint.path else None,
        user_metadata=dict(run.user_metadata),
        released_at=_time_if_set(run.release_time),
        state=RUN_STATES.get(run.state, "idle"),
        pending_operations=run.pending_operations,
        waiting_for=run.waiting_for or None,
        steps=run.steps,
        loss=run.loss if run.HasField("loss") else None,
        reward=run.reward if run.HasField("reward") else None,
        created_at=run.create_time.ToDatetime(UTC),
        record=run_record(run.record),
        held_out={point.name: point.value for point in run.held_out},
        held_out_steps={point.name: point.step for point in run.held_out},
        ending=RUN_ENDINGS.get(run.ending),
        ending_reason=run.ending_reason or None,
        ended_at=_time_if_set(run.end_time),
        seconds_per_step=run.seconds_per_step if run.HasField("seconds_per_step") else None,
        seconds_left=run.seconds_left if run.HasField("seconds_left") else None,
        updates=run.updates,
        job_id=run.job_id or None,
    )


def run_record(message: runs_pb2.RunRecord) -> types.RunRecord:
    given = {field.name: value for field, value in message.ListFields()}
    given["settings"] = unpack_json(message.settings) or {}
    return types.RunRecord(**given)


def timeline(message: activity_pb2.ListOperationsResponse) -> types.OperationsListResponse:
    operations = [
        types.OperationRecord(
            operation_id=each.id,
            kind=each.kind,
            state=each.state,
            tokens=each.tokens,
            created_at=each.create_time.ToDatetime(UTC),
            wait_seconds=each.wait_seconds,
            compute_seconds=each.compute_seconds,
            error=each.error.message or None,
        )
        for each in message.operations
    ]
    recoveries = [
        types.Recovery(
            each.time.ToDatetime(UTC), each.cause, each.from_worker, each.to_worker or None, each.replayed_operations
        )
        for each in message.recoveries
    ]
    return types.OperationsListResponse(operations, recoveries, cursor(message.cursor))


def rollout(message: logs_pb2.Rollout) -> types.Rollout:
    return types.Rollout(
        [(segment.role, segment.text) for segment in message.segments],
        message.reward if message.HasField("reward") else None,
        dict(sorted(message.scores.items())),
        message.group,
        message.weight_version,
        message.step,
    )


def cursor(message: common_pb2.Cursor) -> types.Cursor:
    return types.Cursor(message.offset, message.limit, message.total_count)


def tenant(message: admin_pb2.Tenant) -> types.Tenant:
    quotas = types.Quotas(**{field.name: limit for field, limit in message.quotas.ListFields()})
    return types.Tenant(message.name, quotas, message.create_time.ToDatetime(UTC))


def api_key(message: admin_pb2.ApiKey) -> types.ApiKey:
    return types.ApiKey(
        key_id=message.id,
        tenant=message.tenant,
        role=ROLES.get(message.role, "member"),
        name=message.name,
        created_at=message.create_time.ToDatetime(UTC),
        expires_at=_time_if_set(message.expire_time),
        revoked_at=_time_if_set(message.revoke_time),
        operator=message.operator,
    )


def key_usage(message: admin_pb2.KeyUsage) -> types.KeyUsage:
    return types.KeyUsage(
        tenant=message.tenant,
        key_id=message.key_id,
        key_name=message.key_name,
        prefill_tokens=message.prefill_tokens,
        sampled_tokens=message.sampled_tokens,
        trained_tokens=message.trained_tokens,
        stored_bytes=message.stored_bytes,
    )


def audit_event(message: admin_pb2.AuditEvent) -> types.AuditEvent:
    return types.AuditEvent(
        time=message.time.ToDatetime(UTC),
        key_id=message.key_id or None,
        tenant=message.tenant,
        action=message.action,
        target=message.target,
        details=dict(sorted(message.details.items())),
        key_name=message.key_name,
        by_operator=message.by_operator,
        target_name=message.target_name,
    )


def worker(message: admin_pb2.Worker) -> types.Worker:
    readings = {each.name: getattr(message.load, each.name) for each in fields(types.WorkerLoad)}
    load, started_at = (
        types.WorkerLoad(**readings) if message.HasField("load") else None,
        message.start_time.ToDatetime(UTC),
    )
    engine = _worker_engine(message.engine) if message.HasField("engine") else None
    about = message.id, message.base_model, message.state, message.runs
    return types.Worker(*about, started_at, load, message.role, message.ranks, engine)


def _worker_engine(message: admin_pb2.WorkerEngine) -> types.WorkerEngine:
    off = dict(sorted(message.kernels_off.items()))
    return types.WorkerEngine(message.dtype, message.fallback_reason or None, list(message.kernels_on), off)


def _time_if_set(time: Timestamp) -> datetime | None:
    return time.ToDatetime(UTC) if time.ByteSize() else None
