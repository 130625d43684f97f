"""Validates a sample request and fills in its defaults."""

import numpy as np

from tinsmith.errors import BadRequestError
from tinsmith.protocol.draws import MAX_BIAS, MAX_BIASES, RANGES, Allowance
from tinsmith.protocol.experts import most_tokens, record_words
from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1 import sampling_pb2 as pb
from tinsmith_store.tables import Model

from .checks import MAX_NAME, check_token_ids, in_range, refuse_unknown_fields, sequence_length, set_defaults

MAX_BUNDLE = 65_536
MAX_SAMPLES = 10_000
MAX_TOP_LOGPROBS = 256
MAX_STOP_TOKENS = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_CONSTRAINT_BYTES = 1 << 20
MAX_LOGPROBS = 1 << 25
"""The most logprobs in one response, assuming that every sample runs to `max_tokens`."""


def complete_sample(request: pb.SampleRequest, model: Model, seed: int) -> int:
    """Returns the most logprobs that its response can hold.

    Afterwards `prompt_logprobs_last_n` is the number of prompt tokens to score, which may be 0.
    """
    refuse_unknown_fields(request)
    in_range("the length of request_id", len(request.request_id), 0, MAX_NAME)
    length = sequence_length("prompt", request.prompt, model)
    set_defaults(request, num_samples=1)
    in_range("num_samples", request.num_samples, 1, MAX_SAMPLES)
    for name in ("topk_prompt_logprobs", "topk_sample_logprobs"):
        in_range(name, getattr(request, name), 0, min(MAX_TOP_LOGPROBS, model.vocab_size))
    in_range("prompt_alt_tokens_k", request.prompt_alt_tokens_k, 0, MAX_TOP_LOGPROBS)
    per_prompt_row = request.prompt_alt_tokens_k + _target_width(request, length, model)

    scores_prompt = request.include_prompt_logprobs or request.topk_prompt_logprobs > 0
    if request.HasField("prompt_logprobs_last_n"):
        if not scores_prompt:
            raise BadRequestError("prompt_logprobs_last_n needs include_prompt_logprobs or topk_prompt_logprobs")
        in_range("prompt_logprobs_last_n", request.prompt_logprobs_last_n, 1)
    request.prompt_logprobs_last_n = min(request.prompt_logprobs_last_n or length, length - 1) if scores_prompt else 0

    # The seed is set here, so that a request which is run again after a crash draws the same tokens.
    set_defaults(request.params, seed=seed)
    _complete_params(request.params, length, scores_prompt or per_prompt_row > 0 or request.include_score, model)
    logprobs = request.num_samples * request.params.max_tokens * (1 + request.topk_sample_logprobs)
    logprobs += request.prompt_logprobs_last_n * (1 + request.topk_prompt_logprobs) + (length - 1) * per_prompt_row
    if logprobs > MAX_LOGPROBS:
        raise BadRequestError(
            f"the response could hold {logprobs} logprobs and the limit is {MAX_LOGPROBS}; "
            "lower num_samples, max_tokens, the top-k logprobs, or the targets and alternatives of the prompt"
        )
    return logprobs


def most_drawn_bytes(request: pb.SampleRequest, model: Model) -> int:
    """The most that the samples of a completed request can have in `drawn`, with its `prompt_draws`."""
    params, samples = request.params, request.num_samples
    greedy = params.temperature == 0 or params.top_k == 1
    truncated = not greedy and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0)
    constrained = not greedy and params.HasField("constraint")
    penalized = params.frequency_penalty or params.presence_penalty or params.repetition_penalty not in (0, 1)
    shaped = not greedy and (truncated or constrained or penalized or params.logit_bias or params.temperature != 1)
    expert_bytes = (model.anatomy or {}).get("expert_bytes", 0)
    if params.skip_draws or not (shaped or expert_bytes):
        return 0
    room = Allowance.of(samples, params.max_tokens, model.vocab_size, len(params.logit_bias), truncated, constrained)
    words = samples * (params.max_tokens + sum(room))
    if expert_bytes:
        for records, tokens in (1, len(unpack_tensor(request.prompt))), (samples, params.max_tokens):
            words += records * record_words(min(tokens, most_tokens(records, expert_bytes)), expert_bytes)
    return 4 * words


def _target_width(request: pb.SampleRequest, length: int, model: Model) -> int:
    field = "target_prompt_logprobs"
    if not request.HasField("target_prompt_logprobs"):
        return 0
    ids = unpack_tensor(request.target_prompt_logprobs, field)
    if ids.ndim != 2 or len(ids) != length - 1 or not 1 <= ids.shape[1] <= model.vocab_size:
        raise BadRequestError(
            f"{field} has shape {list(ids.shape)}; it must be [{length - 1}, k], a row for each prompt token "
            f"but the first, with k from 1 to {model.vocab_size}"
        )
    check_token_ids(field, np.where(ids == -1, 0, ids), model)
    return int(ids.shape[1])


def _complete_params(params: pb.SamplingParams, length: int, scores_prompt: bool, model: Model) -> None:
    room = model.context_length - length
    set_defaults(params, max_tokens=max(room, 1), temperature=1, top_k=-1, top_p=1)
    in_range("max_tokens", params.max_tokens, 0 if scores_prompt else 1)
    if params.max_tokens > room:
        raise BadRequestError(
            f"the prompt's {length} tokens and max_tokens {params.max_tokens} exceed "
            f"the context length of {model.context_length}"
        )
    in_range("temperature", params.temperature, *RANGES["temperature"])
    in_range("top_p", params.top_p, 0, 1, above=True)
    if params.top_k < 1 and params.top_k != -1:
        raise BadRequestError(f"top_k is {params.top_k}; it must be at least 1, or -1 to keep every token")
    if params.logprobs_mode not in pb.LogprobsMode.values():
        raise BadRequestError(f"logprobs_mode is {params.logprobs_mode}; it must be raw or processed")
    in_range("the number of stop tokens", len(params.stop_tokens), 0, MAX_STOP_TOKENS)
    check_token_ids("stop", np.array(params.stop_tokens, dtype=np.int64), model)
    in_range("the number of stop strings", len(params.stop_strings), 0, MAX_STOP_STRINGS)
    for index, stop in enumerate(params.stop_strings):
        in_range(f"the length of stop[{index}]", len(stop), 1, MAX_STOP_LENGTH)
    if params.stop_strings and model.tokenizer_blob is None:
        raise BadRequestError(f"stop has strings, but {model.name} has no tokenizer; give token ids")
    _check_steering(params, model)
    _check_constraint(params, model)


def _check_steering(params: pb.SamplingParams, model: Model) -> None:
    in_range("min_p", params.min_p, 0, 1)
    in_range("frequency_penalty", params.frequency_penalty, *RANGES["frequency_penalty"])
    in_range("presence_penalty", params.presence_penalty, *RANGES["presence_penalty"])
    if params.HasField("repetition_penalty"):
        in_range("repetition_penalty", params.repetition_penalty, *RANGES["repetition_penalty"])
    in_range("the number of tokens in logit_bias", len(params.logit_bias), 0, MAX_BIASES)
    for token, bias in params.logit_bias.items():
        in_range("a token id in logit_bias", token, 0, model.vocab_size - 1)
        in_range(f"logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)


def _check_constraint(params: pb.SamplingParams, model: Model) -> None:
    """Its text is read only by the worker, in a process that it can afford to lose."""
    if (kind := params.WhichOneof("constraint")) is None:
        return
    in_range(f"the size of {kind} in bytes", len(getattr(params, kind).encode()), 1, MAX_CONSTRAINT_BYTES)
    if model.tokenizer_blob is None:
        raise BadRequestError(f"{kind} constrains text, but {model.name} has no tokenizer")
    if params.stop_strings and kind != "grammar":  # A grammar may have free text, for a stop string to end.
        raise BadRequestError(f"{kind} cannot go with stop strings, which would end a sample before it matches")
    if params.ignore_eos and not params.stop_tokens:
        raise BadRequestError(f"{kind} needs a stop token to end a sample with, so ignore_eos or stop=[] cannot be set")
