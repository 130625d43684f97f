"""A SamplingClient's calls."""

import hashlib
from typing import Annotated, Literal

import numpy as np
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, Field, ValidationError

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_tensor, show
from tinsmith.v1 import sampling_pb2
from tinsmith.v1 import service_pb2 as pb

from ...core.common import in_thread_if_large
from ..rpcs import BULKY_JSON
from ..web import Context, takes
from .arrays import INDEX, CellBudget, Cells, shaped
from .protocol import Body, Counter, Int, Json, Tagged, new_router, not_offered, tinker_path
from .samples import Ticket, check_top_size, listed, pack_cells

router = new_router()

Ints = Annotated[list[Int], Field(fail_fast=True)]


class Chunk(Body):
    model_config = ConfigDict(extra="allow")  # So that an image is refused as an image, and not for its fields.

    type: str = "encoded_text"
    tokens: Ints | None = None


class Prompt(Body):
    chunks: Annotated[list[Chunk], Field(fail_fast=True)]

    def tokens(self) -> np.ndarray:
        for chunk in self.chunks:
            if chunk.type != "encoded_text":
                raise not_offered("images or audio", f"the prompt must be text, but has a chunk of {show(chunk.type)}")
            if chunk.model_extra or chunk.tokens is None:
                raise BadRequestError(f"a chunk of text has the fields {show(chunk.model_fields_set)}; give it tokens")
        return np.array([token for chunk in self.chunks for token in chunk.tokens or ()], INDEX)


class Params(Body):
    max_tokens: Int | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | Ints | None = None
    temperature: float | None = None
    top_k: Int | None = None
    top_p: float | None = None

    def to_proto(self) -> sampling_pb2.SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return sampling_pb2.SamplingParams(
            max_tokens=self.max_tokens,
            seed=None if self.seed is None else (self.seed + 2**63) % 2**64 - 2**63,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            stop_strings=[stop for stop in stops if isinstance(stop, str)],
            stop_tokens=[stop for stop in stops if isinstance(stop, int)],
            ignore_eos=self.stop == [],
            skip_draws=True,
        )


class Targets(Body):
    data: Ints
    dtype: Literal["int64"]
    shape: Ints
    sparse_crow_indices: Ints | None = None
    sparse_col_indices: Ints | None = None

    def read(self) -> tuple[np.ndarray, str]:
        """The token ids, and if they were sparse, which cells they came from."""
        field, values = "target_prompt_logprobs", np.array(self.data, INDEX)
        if self.sparse_crow_indices is None and self.sparse_col_indices is None:
            return shaped(field, values, self.shape), ""
        row_starts, columns = (np.array(x or [], INDEX) for x in (self.sparse_crow_indices, self.sparse_col_indices))
        cells = Cells.checked(field, self.shape, row_starts, columns, len(values))
        ids = CellBudget().matrix(field, (cells.shape[0], int(cells.counts.max(initial=1))), -1, INDEX)
        ids[listed(cells, ids.shape[1])] = values
        return ids, pack_cells(cells)


class Sample(Tagged):
    sampling_session_id: str
    seq_id: Counter
    prompt: Prompt
    sampling_params: Params
    num_samples: Int = 1
    prompt_logprobs: bool = False
    prompt_logprobs_last_n: Int | None = None
    topk_prompt_logprobs: Int = 0
    topk_sample_logprobs: Int = 0
    target_prompt_logprobs: Targets | None = None
    prompt_alt_tokens_k: Int = 0
    record_stability_info: bool = False
    """Ignored, since Tinsmith's `stable_reinforce` loss needs no record of the sample."""


class CreateSamplingSession(Tagged):
    session_id: str
    sampling_session_seq_id: Counter
    base_model: str = ""
    model_path: str = ""


@router.post("/asample")
@takes(BULKY_JSON)
async def asample(context: Context) -> Response:
    body = await context.request.body()
    request, packed_cells = await in_thread_if_large(len(body), lambda: _read(body))
    request.sampler_id = await context.core.sessions.sampler_id(context.caller, request.sampler_id)
    # Read these first, since the core modifies the request in place.
    count, name, length = request.num_samples, request.request_id, request.prompt.shape[0]
    ticket = Ticket(await context.core.held_samples.start(context.caller, request), length, packed_cells)
    return JSONResponse({"request_id": str(ticket), "sample_sequence_ids": [f"{name}:{n}" for n in range(count)]})


@router.post("/create_sampling_session")
async def create_sampling_session(context: Context, body: CreateSamplingSession) -> Json:
    request = pb.OpenSamplerRequest(base_model=body.base_model, checkpoint_path=body.model_path)
    name = await context.core.sessions.open_sampler(
        context.caller, body.session_id, body.sampling_session_seq_id, request
    )
    return {"sampling_session_id": name}


@router.get("/samplers/{name}")
async def get_sampler(context: Context, name: str) -> Json:
    base_model, path = await context.core.sessions.sampler_origin(context.caller, name)
    return {"sampler_id": name, "base_model": base_model, "model_path": tinker_path(path) if path else None}


def _read(data: bytes) -> tuple[sampling_pb2.SampleRequest, str]:
    """Parses the body. FastAPI would validate a long prompt on the event loop."""
    try:
        body = Sample.model_validate_json(data)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None
    prompt = body.prompt.tokens()
    check_top_size(len(prompt), body.topk_prompt_logprobs)
    targets, packed_cells = body.target_prompt_logprobs.read() if body.target_prompt_logprobs else (None, "")
    request = sampling_pb2.SampleRequest(
        sampler_id=body.sampling_session_id,
        # The default seed derives from this id, so a retry draws the same tokens and another client does not.
        request_id=hashlib.sha256(f"{body.sampling_session_id}/{body.seq_id}".encode()).hexdigest()[:32],
        prompt=pack_tensor(prompt),
        num_samples=body.num_samples,
        params=body.sampling_params.to_proto(),
        include_prompt_logprobs=body.prompt_logprobs,
        prompt_logprobs_last_n=body.prompt_logprobs_last_n,
        topk_prompt_logprobs=body.topk_prompt_logprobs,
        topk_sample_logprobs=body.topk_sample_logprobs,
        target_prompt_logprobs=None if targets is None else pack_tensor(targets),
        prompt_alt_tokens_k=body.prompt_alt_tokens_k,
    )
    return request, packed_cells
