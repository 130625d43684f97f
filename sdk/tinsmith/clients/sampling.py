"""Sampling from a version of the weights."""

import uuid
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from typing import Any

from .._transport import decode, encode
from .._transport.connection import Connection
from .._transport.endpoint import resolve
from .._transport.outcome import cancellation
from .._transport.session import Session
from ..futures import APIFuture, ClientFuture, Promise, attempt, kept
from ..protocol.wire import CheckpointPath
from ..types import SampleResponse, SamplingParams
from ..types.inputs import ArrayLike, Tokens
from ..v1 import episodes_pb2, sampling_pb2, service_pb2
from ..v1.text_pb2 import ChatFormat
from ._twins import awaited_twin, twin
from .episodes import Episode


class SamplingClient(ClientFuture):
    """Samples from one frozen version of the weights, or if it is in flight, from the last that its run published."""

    def __init__(
        self, session: Session, base_model: str, sampler_id: Promise[str], chat_format: ChatFormat, sole: bool = False
    ) -> None:
        self._chat_format, self._tokenizer = chat_format, cache(partial(session.tokenizer, base_model, chat_format))
        self._session, self._base_model, self._sampler_id = session, base_model, sampler_id
        self._future, self._hold = APIFuture(sampler_id), session.holds.keep(sampler_id, self, frozen_here=sole)

    @property
    def weight_version(self) -> str:
        """The id that every sample from these weights carries. Waits until the sampler is open."""
        return self._future.result()

    def sample(
        self,
        prompt: Tokens,
        num_samples: int,
        sampling_params: SamplingParams,
        include_prompt_logprobs: bool = False,
        topk_prompt_logprobs: int = 0,
        topk_sample_logprobs: int = 0,
        target_prompt_logprobs: "ArrayLike | None" = None,
        prompt_alt_tokens_k: int = 0,
        prompt_logprobs_last_n: int | None = None,
    ) -> APIFuture[SampleResponse]:
        """Draw samples. Make many calls before you wait for any: they are batched on the worker.

        Args:
            prompt: Token ids.
            num_samples: Each sample has its own random stream.
            sampling_params: Length, temperature, truncation, stops and seed.
            include_prompt_logprobs: Also return the raw logprob of each prompt token.
            topk_prompt_logprobs: Also return this many of the likeliest tokens at each prompt position.
            topk_sample_logprobs: Also return this many of the likeliest tokens at each sampled position.
            target_prompt_logprobs: Token ids, `[len(prompt) - 1, k]`, or -1 for none. Row i is scored in place
                of prompt token i + 1.
            prompt_alt_tokens_k: Also draw this many tokens in place of each prompt token but the first.
            prompt_logprobs_last_n: Give prompt logprobs and their top-k only for the last tokens of the prompt;
                the rest may come from the cache.
        """
        return APIFuture(
            self._request(
                prompt,
                sampling_params,
                target_prompt_logprobs,
                num_samples=num_samples,
                include_prompt_logprobs=include_prompt_logprobs,
                topk_prompt_logprobs=topk_prompt_logprobs,
                topk_sample_logprobs=topk_sample_logprobs,
                prompt_alt_tokens_k=prompt_alt_tokens_k,
                prompt_logprobs_last_n=prompt_logprobs_last_n,
            )
        )

    def compute_logprobs(
        self, prompt: Tokens, prompt_logprobs_last_n: int | None = None
    ) -> APIFuture[list[float | None]]:
        """The logprob of each token given those before it. The first token's is None."""
        fields = {"include_prompt_logprobs": True, "prompt_logprobs_last_n": prompt_logprobs_last_n}
        response = self._request(prompt, SamplingParams(max_tokens=0), None, **fields)
        return APIFuture(response.then(lambda response: response.prompt_logprobs or []))

    def score(self, tokens: Tokens) -> APIFuture[float]:
        """The scalar head's value at the last token: a reward model's score. Equal prefixes are computed once."""
        response = self._request(tokens, SamplingParams(max_tokens=0), None, include_score=True)
        return APIFuture(response.then(lambda response: response.score or 0.0))

    def open_episode(
        self,
        *,
        ttl_seconds: float = 3600,
        temperature: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        skip_draws: bool = False,
    ) -> Episode:
        """Get an address and a key for an agent. These weights answer its calls, and the service records them.

        Args:
            ttl_seconds: When the key stops working and the record is deleted. At most a day.
            temperature: Replaces the agent's own, and turns off its truncation, penalties, bias and seed.
            max_tokens: The most tokens of one reply. The agent may ask for fewer.
            seed: Each call's seed derives from this, and from how many calls came before it.
            skip_draws: Record no draws, for an episode that will not be trained on.
        """
        fields = {"ttl_seconds": ttl_seconds, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
        fields["skip_draws"] = skip_draws
        request = encode.build(episodes_pb2.OpenEpisodeRequest, sampler_id=self.weight_version, **fields)
        return Episode(self._session.connection, request, self)

    def get_tokenizer(self) -> Any:
        """The base model's transformers tokenizer, with the chat template that these weights were trained with."""
        return self._tokenizer()

    def get_base_model(self) -> str:
        return self._base_model

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle holds no API key: the process that loads it finds its own key, as `ServiceClient` does."""
        self._hold.sole = False
        endpoint, chat_format = self._session.connection.endpoint, self._chat_format.SerializeToString()
        return _reconnect, (endpoint.url, endpoint.ca, self._base_model, self.weight_version, chat_format)

    def _opened(self) -> APIFuture[str]:
        return self._future

    def _request(
        self, prompt: Tokens, params: SamplingParams, targets: "ArrayLike | None" = None, **fields: Any
    ) -> Promise[SampleResponse]:
        def start() -> Promise[SampleResponse]:
            parts = {"prompt": encode.tokens(prompt), "params": encode.sampling_params(params)}
            if targets is not None:
                parts["target_prompt_logprobs"] = encode.tensor(targets, "target_prompt_logprobs")
            request = encode.require_sendable(
                encode.build(sampling_pb2.SampleRequest, **parts, **fields), "the request"
            )
            request.request_id, length = uuid.uuid4().hex, request.prompt.shape[0]
            reply: Promise[sampling_pb2.SampleResponse] = Promise(self._sampler_id.waiting_for)

            # An open request keeps this client alive, and so its sampler. Callbacks outlive the request, so the
            # reference is cleared when the request ends.
            samples, client = self._session.samples, [self]
            reply.add_done_callback(lambda _: client.clear())

            def send(opened: Future[str]) -> None:
                if error := opened.exception():
                    reply.fail(error)
                else:
                    request.sampler_id = opened.result()
                    samples.submit(request, reply)

            self._sampler_id.add_done_callback(send)
            promise = reply.then(lambda response: decode.sample_response(response, length))
            promise.stop = lambda: reply.fail(cancellation())
            return promise

        return attempt(start)

    sample_async = awaited_twin(sample)
    compute_logprobs_async = awaited_twin(compute_logprobs)
    score_async = awaited_twin(score)
    open_episode_async = twin(open_episode)
    get_base_model_async = twin(get_base_model)


def open_sampler(session: Session, model_path: str | None, base_model: str | None) -> SamplingClient:
    if model_path is not None:
        CheckpointPath.parse(model_path)  # The service would read an empty path as the bare base model.
    request = encode.build(service_pb2.OpenSamplerRequest, checkpoint_path=model_path, base_model=base_model)
    response = session.connection.call(session.connection.stub.OpenSampler, request)
    return SamplingClient(session, response.base_model, kept(response.sampler_id), response.chat_format)


def _reconnect(url: str, ca: bytes | None, base_model: str, sampler_id: str, chat_format: bytes) -> SamplingClient:
    endpoint = resolve(url, None)
    session = Session(Connection(replace(endpoint, ca=ca or endpoint.ca)))
    return SamplingClient(session, base_model, kept(sampler_id), ChatFormat.FromString(chat_format))
