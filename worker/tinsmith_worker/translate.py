"""Converts between the engine's types and the protos, which the service has validated and filled with defaults."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from tinsmith.errors import BadRequestError, InternalServerError, RequestFailedError, TinsmithError
from tinsmith.protocol.draws import unpack_experts
from tinsmith.protocol.experts import ExpertRecord, applicable, most_tokens
from tinsmith.protocol.versions import pack_versions
from tinsmith.protocol.wire import pack_tensor, unpack_tensor
from tinsmith.v1 import operations_pb2, sampling_pb2

from .engine import (
    AdamSettings,
    Adapter,
    Completion,
    ConstraintError,
    Datum,
    EngineError,
    Run,
    SampleJob,
    SampleResult,
    SamplingOptions,
    TokenEvent,
    TopK,
    TrainJob,
    TrainResult,
)
from .engine.sampling.jobs import Drawn

logger = logging.getLogger(__name__)

_STOP_REASONS = {
    None: sampling_pb2.STOP_REASON_UNSPECIFIED,
    True: sampling_pb2.STOP_REASON_STOP,
    False: sampling_pb2.STOP_REASON_LENGTH,
}


def train_job(request: operations_pb2.ForwardBackward, run: Run, model: str) -> TrainJob:
    datums: list[Datum] = []
    prompt: list[ExpertRecord] = []
    for datum in request.data:
        tokens = unpack_tensor(datum.model_input)
        inputs = {name: unpack_tensor(tensor) for name, tensor in datum.loss_fn_inputs.items()}
        own = list(unpack_experts(inputs["draws"])) if "draws" in inputs else []
        if own and own[0].first:  # It lacks the experts of its prompt, and shares those of the datum before.
            own = prompt + own
        else:
            prompt = own[:1]
        datums.append(Datum(tokens, inputs, applicable(model, tokens, own)))
    return TrainJob(
        run,
        datums,
        request.loss_fn,
        {**request.loss_fn_config, **request.loss_fn_choices},
        backward=not request.forward_only,
        all_logprobs=not request.skip_unused_logprobs,
        first_index=request.first_datum,
        with_entropy=request.include_entropy,
        with_values=request.include_values,
    )


def train_result(result: TrainResult) -> operations_pb2.OperationResult:
    return operations_pb2.OperationResult(
        metrics=result.metrics,
        logprobs=map(pack_tensor, result.logprobs),
        entropy=map(pack_tensor, result.entropy),
        values=map(pack_tensor, result.values),
    )


def adam_settings(step: operations_pb2.OptimStep) -> AdamSettings:
    return AdamSettings(step.learning_rate, step.beta1, step.beta2, step.eps, step.weight_decay, step.grad_clip_norm)


def sample_job(request: sampling_pb2.SampleRequest, adapter: Adapter | None, tenant: str) -> SampleJob:
    params = request.params
    options = SamplingOptions(
        max_tokens=params.max_tokens,
        seed=params.seed % 2**64,
        temperature=params.temperature,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        repetition_penalty=params.repetition_penalty or 1.0,
        logit_bias=dict(params.logit_bias),
        stop_at_eos=not params.ignore_eos,
        stop_tokens=frozenset(params.stop_tokens),
        stop_strings=tuple(params.stop_strings),
        processed_logprobs=params.logprobs_mode == sampling_pb2.LOGPROBS_MODE_PROCESSED,
        top_sample_logprobs=request.topk_sample_logprobs,
        scored_prompt_tokens=request.prompt_logprobs_last_n,
        top_prompt_logprobs=request.topk_prompt_logprobs,
        prompt_alternatives=request.prompt_alt_tokens_k,
        score=request.include_score,
        record_draws=not params.skip_draws,
    )
    prompt = unpack_tensor(request.prompt).astype(np.int64)
    targets = unpack_tensor(request.target_prompt_logprobs) if request.HasField("target_prompt_logprobs") else None
    return SampleJob(prompt, request.num_samples, options, adapter, request.sampler_id, tenant, targets=targets)


def sampled_sequence(job: SampleJob, model: str, completion: Completion) -> sampling_pb2.SampledSequence:
    drawn = completion.drawn
    if completion.experts is not None:
        tokens = np.concatenate([job.prompt, completion.tokens])
        record = _expert_record(model, tokens, len(job.prompt) - 1, completion.experts, job.count)
        drawn = Drawn(drawn.logprobs, np.r_[record, drawn.draws]) if drawn else Drawn(completion.logprobs, record)
    return sampling_pb2.SampledSequence(
        tokens=pack_tensor(completion.tokens.astype(np.int32)),
        logprobs=pack_tensor(completion.logprobs),
        stop_reason=_STOP_REASONS[completion.stopped],
        topk_logprobs=_top_k(completion.top),
        drawn=drawn and sampling_pb2.Drawn(logprobs=pack_tensor(drawn.logprobs), draws=pack_tensor(drawn.draws)),
        versions=pack_versions(completion.versions),
    )


def prompt_response(
    request: sampling_pb2.SampleRequest, model: str, result: SampleResult
) -> sampling_pb2.SampleResponse:
    """All of the response but its sequences."""
    record = None
    if result.prompt_experts is not None and len(result.prompt_experts):
        record = pack_tensor(_expert_record(model, unpack_tensor(request.prompt), 0, result.prompt_experts, 1))
    return sampling_pb2.SampleResponse(
        weight_version=request.sampler_id,
        prompt_logprobs=pack_tensor(result.prompt_logprobs) if request.include_prompt_logprobs else None,
        topk_prompt_logprobs=_top_k(result.prompt_top),
        prompt_cache_hit_tokens=result.cached_tokens,
        target_prompt_logprobs=None if result.target_logprobs is None else pack_tensor(result.target_logprobs),
        prompt_alt_tokens=_top_k(result.alternatives),
        score=result.score,
        prompt_draws=record,
        engine=result.engine,
    )


def streamed_response(samples: Iterable[Sequence[TokenEvent]]) -> sampling_pb2.SampleResponse:
    """A response with one sequence for each sample, holding that sample's newly drawn tokens."""
    response = sampling_pb2.SampleResponse()
    for parts in samples:
        tops = [part.top for part in parts if part.top is not None]
        response.sequences.add(
            tokens=pack_tensor(np.array([part.token for part in parts], np.int32)),
            logprobs=pack_tensor(np.array([part.logprob for part in parts], np.float32)),
            stop_reason=_STOP_REASONS[parts[-1].stopped],
            topk_logprobs=_top_k(TopK(*map(np.stack, zip(*tops, strict=True))) if tops else None),
            versions=pack_versions(part.version for part in parts if part.version),
        )
    return response


def public_error(error: Exception) -> TinsmithError:
    """The error to show the user. An unexpected error is logged, and the user sees only its type."""
    if isinstance(error, TinsmithError):
        return error
    if isinstance(error, ConstraintError):
        return BadRequestError(str(error))
    if isinstance(error, EngineError):
        return RequestFailedError(str(error))
    logger.error("unexpected error", exc_info=error)
    return InternalServerError(f"the worker failed with {type(error).__name__}; the service's log has the details")


def _expert_record(model: str, tokens: np.ndarray, first: int, experts_TLK: np.ndarray, samples: int) -> np.ndarray:
    return ExpertRecord.of(model, tokens, first, experts_TLK[: most_tokens(samples, experts_TLK[0].nbytes)]).pack()


def _top_k(top: TopK | None) -> sampling_pb2.TopK | None:
    if top is None:
        return None
    return sampling_pb2.TopK(tokens=pack_tensor(top.tokens.astype(np.int32)), logprobs=pack_tensor(top.logprobs))
