"""A TrainingClient's calls. Each takes one `seq_id`, which is its sequence number in the run's journal."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import runs_pb2
from tinsmith.v1 import service_pb2 as pb

from ...core.common import in_thread_if_large
from ...core.training.sessions import EPOCH
from ...core.validation.checks import in_range
from ..decoding import decode
from ..rpcs import BULKY
from ..web import Context, RequestContext, takes
from .batches import read_batch
from .futures import created
from .protocol import Body, Counter, Int, Json, Metadata, Tagged, new_router, not_offered
from .v1 import wire_pb2 as wire

router = new_router()


class Optimizer(Body):
    model_config = ConfigDict(extra="allow")

    type: str = "adamw"

    def refusal(self) -> BadRequestError:
        return not_offered(f"the optimizer {show(self.model_dump())}", "use AdamW, through AdamParams")


class Lora(Body):
    rank: Int | None = None
    seed: Int | None = None
    train_attn: bool | None = None
    train_mlp: bool | None = None
    train_unembed: bool | None = None

    def config(self) -> runs_pb2.LoraConfig:
        """Tinker's SDK sends true for each part that its caller did not mention, so true means our default."""
        return runs_pb2.LoraConfig(**{name: value for name, value in self if value is not True})


class NewRun(Tagged):
    session_id: str
    model_seq_id: Counter
    base_model: str = ""
    user_metadata: Metadata = Field(default_factory=dict)
    optimizer_config: Optimizer = Optimizer()


class CreateModel(NewRun):
    lora_config: Lora = Lora()


class LoadWeights(NewRun):
    path: Annotated[str, Field(min_length=1)]
    optimizer: bool


class GetInfo(Tagged):
    model_id: str


class Call(Tagged):
    model_id: str
    seq_id: Counter


class Adam(Body):
    learning_rate: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    eps: float | None = None
    weight_decay: float | None = None
    grad_clip_norm: float | None = None


class OptimStep(Call):
    adam_params: Adam = Adam()
    optimizer_params: Optimizer | None = None


class Save(Call):
    path: str | None = None
    ttl_seconds: Int | None = None
    user_metadata: Metadata = Field(default_factory=dict)

    def checkpoint(self, kind: runs_pb2.CheckpointKind.ValueType, overwrite: bool = False) -> ops.Operation:
        save = ops.SaveCheckpoint(
            kind=kind,
            name=self.path or "",
            overwrite=overwrite,
            ttl_seconds=self.ttl_seconds,
            user_metadata=self.user_metadata,
        )
        return ops.Operation(save_checkpoint=save)


class SaveState(Save):
    overwrite: bool = False


class SaveForSampler(Save):
    sampling_session_seq_id: Counter | None = None
    """Ignored, since it changes when the SDK retries. The sampler is identified by the id of its weights instead."""
    kind: Literal["snapshot", "inflight"] = "snapshot"


class SaveExternal(Save):
    age_encryption_recipients: list[str] = Field(default_factory=list)


@router.post("/forward_backward")
@takes(BULKY)
async def forward_backward(context: Context) -> Json:
    body = await context.request.body()
    batch = await decode(wire.Batch, body, BULKY.max_bytes)
    request = _request(batch.model_id, batch.seq_id)
    into, refusal = request.operations[0].forward_backward, None
    try:
        await in_thread_if_large(len(body), lambda: read_batch(batch, into))
    except BadRequestError as error:
        into.Clear()
        refusal = error
    into.forward_only = batch.forward_only
    return await _submit(context, request, refusal)


@router.post("/optim_step")
async def optim_step(context: Context, body: OptimStep) -> Json:
    step = ops.Operation(optim_step=ops.OptimStep(**body.adam_params.model_dump()))
    refusal = body.optimizer_params.refusal() if body.optimizer_params else None
    return await _submit(context, _request(body.model_id, body.seq_id, step), refusal)


@router.post("/save_weights_for_sampler")
async def save_weights_for_sampler(context: Context, body: SaveForSampler) -> Json:
    refusal = None
    if body.path is None and body.ttl_seconds is None and not body.user_metadata:
        save = ops.Operation(freeze_weights=ops.FreezeWeights(inflight=body.kind == "inflight"))
    else:
        save = body.checkpoint(runs_pb2.CHECKPOINT_KIND_SAMPLER, overwrite=True)
        if body.kind == "inflight":
            refusal = BadRequestError("kind is 'inflight', which takes no path, ttl_seconds or user_metadata")
    return await _submit(context, _request(body.model_id, body.seq_id, save), refusal)


@router.post("/save_weights")
async def save_weights(context: Context, body: SaveState) -> Json:
    save = body.checkpoint(runs_pb2.CHECKPOINT_KIND_TRAINING, body.overwrite)
    return await _submit(context, _request(body.model_id, body.seq_id, save))


@router.post("/save_weights_external")
async def save_weights_external(context: Context, body: SaveExternal) -> Json:
    save = body.checkpoint(runs_pb2.CHECKPOINT_KIND_EXTERNAL)
    save.save_checkpoint.age_recipients.extend(body.age_encryption_recipients)
    return await _submit(context, _request(body.model_id, body.seq_id, save))


@router.post("/create_model")
async def create_model(context: Context, body: CreateModel) -> Json:
    return await _create(context, body, pb.CreateRunRequest(lora=body.lora_config.config()))


@router.post("/load_weights")
async def load_weights(context: Context, body: LoadWeights) -> Json:
    return await _create(context, body, pb.CreateRunRequest(state_path=body.path, with_optimizer=body.optimizer))


@router.post("/get_info")
async def get_info(context: Context, body: GetInfo) -> Json:
    run = (await context.call("GetRun", pb.GetRunRequest(run_id=body.model_id))).run
    # Without a tokenizer_id, the SDK would guess one from the shape of the name.
    model_data = {"model_name": run.base_model, "tokenizer_id": run.base_model}
    lora = {"is_lora": True, "lora_rank": run.lora.rank}
    return {"model_id": run.id, "model_name": run.base_model, "model_data": model_data, **lora}


async def _create(context: RequestContext, body: NewRun, request: pb.CreateRunRequest) -> Json:
    if body.optimizer_config.type != "adamw" or body.optimizer_config.model_extra:
        raise body.optimizer_config.refusal()
    request.base_model = body.base_model
    request.user_metadata.update(body.user_metadata)
    run = await context.core.sessions.create_run(context.caller, body.session_id, body.model_seq_id, request)
    return {"request_id": created(run.id), "model_id": run.id}


def _request(run_id: str, sequence: int, operation: ops.Operation | None = None) -> pb.SubmitOperationsRequest:
    in_range("seq_id", sequence, 1)
    request = pb.SubmitOperationsRequest(run_id=run_id, epoch=EPOCH, operations=[operation or ops.Operation()])
    request.operations[0].sequence = sequence
    return request


async def _submit(
    context: RequestContext, request: pb.SubmitOperationsRequest, refusal: BadRequestError | None = None
) -> Json:
    """A refusal is reported through the operation's future, like any other failure."""
    status = await context.core.operations.submit_next(context.caller, request, refusal)
    return {"request_id": status.id, "model_id": request.run_id}
