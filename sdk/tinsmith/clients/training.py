"""Training one run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal, TypeVar

from .._transport import decode, encode
from .._transport.session import Session
from ..errors import BadRequestError
from ..futures import APIFuture, ClientFuture, Promise, attempt, combine
from ..protocol.wire import show
from ..types import (
    AdamParams,
    Datum,
    ForwardBackwardOutput,
    GetInfoResponse,
    LossFnType,
    ModelData,
    OptimStepResponse,
    Rollout,
    SaveWeightsExternalResponse,
    SaveWeightsForSamplerResponse,
    SaveWeightsResponse,
)
from ..v1 import operations_pb2 as ops
from ..v1 import runs_pb2
from ..v1.text_pb2 import ChatFormat
from . import _logs
from ._custom_call import CustomCall
from ._custom_loss import CustomLossFn
from ._twins import awaited_twin, threaded_twin, twin
from .recording import Recording, encode_record
from .sampling import SamplingClient, open_sampler

T = TypeVar("T")


class TrainingClient(ClientFuture):
    """One run. Calls return futures at once, and take effect exactly once, in the order they were made."""

    def __init__(self, session: Session, run: runs_pb2.Run, epoch: int, chat_format: ChatFormat) -> None:
        self._session, self._run, self._chat_format = session, run, chat_format
        self._tokenizer = cache(partial(session.tokenizer, run.base_model, chat_format))
        self._writer = session.runs.writer(session.connection, run.id, epoch)
        self._epoch = epoch
        self._unsent_logs: set[Promise[None]] = set()
        self.model_id = run.id
        """The run's id, by which another process can attach to it."""

    def forward(
        self,
        data: Iterable[Datum],
        loss_fn: LossFnType,
        loss_fn_config: Mapping[str, float | str] | None = None,
        *,
        skip_unused_logprobs: bool = False,
        include_entropy: bool = False,
        include_values: bool = False,
    ) -> APIFuture[ForwardBackwardOutput]:
        """Like `forward_backward`, but the gradient is left alone.

        It can also return each position's `entropy`, and the `values` of the run's scalar head.
        """
        flags = {"forward_only": True, "skip_unused_logprobs": skip_unused_logprobs}
        flags |= {"include_entropy": include_entropy, "include_values": include_values}
        return APIFuture(attempt(lambda: self._submit_batch(encode.batch(data, loss_fn, loss_fn_config, **flags))))

    def forward_backward(
        self,
        data: Iterable[Datum],
        loss_fn: LossFnType,
        loss_fn_config: Mapping[str, float | str] | None = None,
        *,
        skip_unused_logprobs: bool = False,
    ) -> APIFuture[ForwardBackwardOutput]:
        """Compute a loss, summed over all tokens and datums, and add its gradient to the run's.

        The batch may be of any size. If any part of it fails, the next `optim_step` applies nothing and fails.

        Args:
            data: Datums with the inputs that the loss needs.
            loss_fn: The name of the loss.
            loss_fn_config: The loss's options, such as `{"clip_high_threshold": 1.28}`.
            skip_unused_logprobs: Return 0 for the logprobs that the loss does not read, such as a prompt's.
                That saves their vocabulary projection.
        """
        try:
            chunks = encode.batch(data, loss_fn, loss_fn_config, skip_unused_logprobs=skip_unused_logprobs)
            return APIFuture(self._submit_batch(chunks))
        except BaseException as error:
            return self._abandon(error)

    def forward_backward_custom(self, data: Iterable[Datum], loss_fn: CustomLossFn) -> APIFuture[ForwardBackwardOutput]:
        """Add the gradient of any differentiable function of the target logprobs. This needs torch.

        `loss_fn(data, logprobs)` gets a tensor for each datum and returns `(loss, metrics)`. It runs here, in
        a background thread, between a forward pass and a backward pass on the service. Later calls on this
        run wait for it, so it must not wait for one of them.
        """
        try:
            return APIFuture(CustomCall(self._writer, encode.datums(data), loss_fn).promise)
        except BaseException as error:
            return self._abandon(error)

    def optim_step(
        self, optim_params: AdamParams | None = None, *, adam_params: AdamParams | None = None
    ) -> APIFuture[OptimStepResponse]:
        """Take one AdamW step on the gradient summed since the last, and clear that gradient.

        It applies nothing and fails if there is no gradient, if the gradient is not finite, or if a
        `forward_backward` has failed since the last step. The run stays usable.
        """

        def build() -> ops.Operation:
            if optim_params is not None and adam_params is not None:
                raise BadRequestError("optim_params and adam_params are two names for one argument; pass one")
            return encode.optim_step(adam_params if optim_params is None else optim_params)

        return APIFuture(self._submit(build).then(lambda result: OptimStepResponse(dict(result.metrics))))

    def zero_grad(self) -> APIFuture[None]:
        """Clear the gradient, and forget any failed `forward_backward` that would make the next step fail."""
        return APIFuture(self._submit(lambda: ops.Operation(zero_grad=ops.ZeroGrad())).then(lambda _: None))

    def save_state(
        self,
        name: str,
        ttl_seconds: int | None = None,
        overwrite: bool = False,
        user_metadata: Mapping[str, str] | None = None,
    ) -> APIFuture[SaveWeightsResponse]:
        """Store the adapter, the optimizer and any pending gradient as `tinsmith://RUN/weights/NAME`."""
        saved = self._save(runs_pb2.CHECKPOINT_KIND_TRAINING, name, ttl_seconds, overwrite, user_metadata)
        return APIFuture(saved.then(lambda result: SaveWeightsResponse(result.path)))

    def save_weights_for_sampler(
        self,
        name: str,
        ttl_seconds: int | None = None,
        user_metadata: Mapping[str, str] | None = None,
        *,
        overwrite: bool = False,
    ) -> APIFuture[SaveWeightsForSamplerResponse]:
        """Store the adapter alone as `tinsmith://RUN/sampler_weights/NAME`."""
        saved = self._save(runs_pb2.CHECKPOINT_KIND_SAMPLER, name, ttl_seconds, overwrite, user_metadata)
        return APIFuture(saved.then(lambda result: SaveWeightsForSamplerResponse(result.path)))

    def save_weights_external(
        self,
        name: str,
        ttl_seconds: int | None = None,
        age_encryption_recipients: Sequence[str] | None = None,
        *,
        overwrite: bool = False,
        user_metadata: Mapping[str, str] | None = None,
    ) -> APIFuture[SaveWeightsExternalResponse]:
        """Store the adapter alone as `tinsmith://RUN/external_weights/NAME`, to be downloaded in PEFT's format.

        With recipients, which are age's X25519 public keys (`age1...`), its downloads are encrypted to them.
        """
        kind, recipients = runs_pb2.CHECKPOINT_KIND_EXTERNAL, age_encryption_recipients
        recipients = [recipients] if isinstance(recipients, str) else recipients
        saved = self._save(kind, name, ttl_seconds, overwrite, user_metadata, age_recipients=recipients)
        return APIFuture(saved.then(lambda result: SaveWeightsExternalResponse(result.path)))

    def save_weights_and_get_sampling_client(
        self, name: str | None = None, *, kind: Literal["snapshot", "inflight"] = "snapshot"
    ) -> SamplingClient:
        """A sampler on the weights as they are after all earlier calls. It can be used at once.

        Without a name, the weights are freed when the client is garbage-collected. With a name, they are also saved
        as a sampler checkpoint, replacing any of that name.

        A `snapshot` keeps these weights. `inflight` publishes them, and every in-flight sampler of the run moves on
        to the last that were published, even in the middle of a sample.
        """
        if kind not in ("snapshot", "inflight"):
            raise BadRequestError(f"kind is {show(kind)}; it must be 'snapshot' or 'inflight'")
        if (inflight := kind == "inflight") and name is not None:
            raise BadRequestError("kind is 'inflight', which takes no name, since a checkpoint's weights never change")
        if name is None:
            opened = self._submit(lambda: ops.Operation(freeze_weights=ops.FreezeWeights(hold=True, inflight=inflight)))
        else:
            opened = self._save(runs_pb2.CHECKPOINT_KIND_SAMPLER, name, overwrite=True)
        sampler_id = opened.then(lambda result: result.sampler_id)
        return SamplingClient(self._session, self._run.base_model, sampler_id, self._chat_format, sole=name is None)

    def create_sampling_client(self, model_path: str) -> SamplingClient:
        """Open a sampler on a checkpoint."""
        return open_sampler(self._session, model_path, None)

    def record(
        self,
        name: str | None = None,
        *,
        recipe: str | None = None,
        settings: object = None,
        planned_steps: int | None = None,
        data_fingerprint: str | None = None,
        held_out_fingerprint: str | None = None,
        start_step: int | None = None,
        role: str | None = None,
        sweep: str | None = None,
        series: str | None = None,
    ) -> Recording:
        """Say what this run is for. In a `with` block, the run also records how the block ends.

        That is `finished`, `interrupted` as by Ctrl-C, or `failed` with the exception.

        Args:
            name: Commands take it in place of the run's id. Default: `name` in the run's metadata.
            recipe: The method, such as `sft`.
            settings: A mapping or a dataclass, up to 16 KiB as JSON. Values that JSON lacks are kept as text.
            planned_steps: The step at which the loop is to end, from which the time left follows.
            data_fingerprint: Any text that is the same for the same data, such as a hash.
            held_out_fingerprint: The same for the rows behind the `eval/` metrics.
            start_step: The steps that earlier runs did, if this one resumes them. The rate leaves them out.
            role: Its part in the recipe, such as `policy` or `critic`.
            sweep: A name by which several runs can be compared.
            series: The same for runs that are one piece of work. A name means the newest run of its series.
                Default: that of the run whose state and optimizer this one continues, or else a series of its own.
        """
        names = {"name": name, "recipe": recipe, "role": role, "sweep": sweep, "series": series}
        data = {"data_fingerprint": data_fingerprint, "held_out_fingerprint": held_out_fingerprint}
        record = encode_record(settings, planned_steps=planned_steps, start_step=start_step, **names, **data)
        return Recording(self._session.connection, self.model_id, self._epoch, self._unsent_logs, record)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> APIFuture[None]:
        """Store numbers with the run. A later value replaces one of the same name and step.

        Begin the names of held-out metrics with `eval/`. The run shows the latest of each.
        """
        sent = attempt(lambda: _logs.log_metrics(self._session.connection, self.model_id, step, metrics))
        self._unsent_logs.add(sent)
        sent.add_done_callback(self._unsent_logs.discard)
        return APIFuture(sent)

    def log_rollouts(self, step: int, rollouts: Iterable[Rollout]) -> APIFuture[None]:
        """Store rollouts with the run, which keeps the newest of them, up to 64 MiB."""
        return APIFuture(attempt(lambda: _logs.log_rollouts(self._session.connection, self.model_id, step, rollouts)))

    def get_info(self) -> GetInfoResponse:
        return GetInfoResponse(self.model_id, ModelData(self._run.base_model), self._run.lora.rank)

    def get_tokenizer(self) -> Any:
        """The base model's transformers tokenizer, with the run's chat template."""
        return self._tokenizer()

    def __repr__(self) -> str:
        return f"<TrainingClient {self.model_id} on {self._run.base_model}>"

    def _submit(self, build: Callable[[], ops.Operation]) -> Promise[ops.OperationResult]:
        return attempt(lambda: self._send([encode.require_sendable(build(), "the call")], lambda results: results[0]))

    def _submit_batch(self, chunks: list[ops.Operation]) -> Promise[ForwardBackwardOutput]:
        return self._send(chunks, partial(decode.batch_output, chunks[0].forward_backward.loss_fn))

    def _send(self, operations: list[ops.Operation], merge: Callable[[list[ops.OperationResult]], T]) -> Promise[T]:
        outcomes = self._writer.submit(operations)
        promise = combine(outcomes, merge)
        promise.stop = partial(self._writer.cancel, outcomes)
        return promise

    def _abandon(self, error: BaseException) -> APIFuture[ForwardBackwardOutput]:
        """Report an invalid or interrupted batch to the service, so that the next `optim_step` fails too."""
        self._writer.abandon(error)
        if not isinstance(error, Exception):
            raise error
        promise: Promise[ForwardBackwardOutput] = Promise()
        promise.fail(error)
        return APIFuture(promise)

    def _save(
        self,
        kind: runs_pb2.CheckpointKind.ValueType,
        name: str,
        ttl_seconds: int | None = None,
        overwrite: bool = False,
        user_metadata: Mapping[str, str] | None = None,
        **more: Any,
    ) -> Promise[ops.OperationResult]:
        fields = {"name": name, "ttl_seconds": ttl_seconds, "overwrite": overwrite, "user_metadata": user_metadata}
        return self._submit(
            lambda: ops.Operation(save_checkpoint=encode.build(ops.SaveCheckpoint, kind=kind, **fields, **more))
        )

    forward_async = twin(forward)
    forward_backward_async = twin(forward_backward)
    forward_backward_custom_async = twin(forward_backward_custom)
    optim_step_async = twin(optim_step)
    save_state_async = twin(save_state)
    save_weights_for_sampler_async = twin(save_weights_for_sampler)
    save_weights_external_async = twin(save_weights_external)
    get_info_async = twin(get_info)
    save_weights_and_get_sampling_client_async = awaited_twin(save_weights_and_get_sampling_client)
    create_sampling_client_async = threaded_twin(create_sampling_client)
