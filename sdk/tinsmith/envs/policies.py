"""Policies: a sampler of the service, which works on tokens, or an OpenAI-style endpoint, which works on messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ..chat import Message, Renderer, Tool
from ..clients.sampling import SamplingClient
from ..clients.service import ServiceClient
from ..errors import BadRequestError, RequestFailedError
from ..models import Endpoint, RendererOf, context_length, is_endpoint, open_sampler
from ..types import SamplingParams
from .session import EnvError
from .template import Template
from .trajectory import Role, Segment, Trajectory


class Policy(Protocol):
    """Each call adds to the episode's segments. Threads share a policy."""

    def begin(self, episode: Trajectory, system: str, task: str) -> None: ...

    def act(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool] = ()) -> str | None:
        """The policy's reply, or None if the context has no room for one. The system prompt describes `tools` too."""

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        """Add an observation's `parts`. Returns False and adds nothing if they do not fit in the context."""


def open_policy(service: ServiceClient | None, name: str, renderer_of: RendererOf = Renderer) -> Policy:
    """A base model, a checkpoint's path, or `https://HOST/v1#MODEL`, which needs no service."""
    if is_endpoint(name):
        return Remote(Endpoint(name))
    sampler = open_sampler(service, name)
    assert service
    return Served(sampler, context_length(service, sampler.get_base_model()), renderer_of)


class Served:
    """A policy on the service's sampler.

    Each turn's prompt extends the last turn's tokens, so it hits the prefix cache.
    """

    def __init__(self, sampler: SamplingClient, context: int, renderer_of: RendererOf = Renderer) -> None:
        self._sampler, self._context = sampler, context
        self._template = Template(renderer_of(sampler.get_tokenizer()))

    def begin(self, episode: Trajectory, system: str, task: str) -> None:
        episode.segments += self._template.opening(system, task)

    def act(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool] = ()) -> str | None:
        bridge = [self._template.to_assistant] if episode.turns else []
        prompt = episode.tokens + [token for segment in bridge for token in segment.tokens]
        if len(prompt) + (params.max_tokens or 1) > self._context:
            if not episode.turns:
                episode.error = f"{len(prompt)} tokens and {params.max_tokens} more exceed a context of {self._context}"
            return None
        if params.stop is None and self._template.end_tokens:
            params = replace(params, stop=self._template.end_tokens)
        [sample] = self._sampler.sample(prompt, 1, params).result().sequences
        text = self._template.decode(sample.tokens)
        episode.segments += [*bridge, Segment("action", text, sample.tokens, sample.logprobs)]
        episode.used_tokens += len(prompt) + len(sample.tokens)
        episode.weight_version = sample.weight_version
        return text

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        added = [self._template.after(episode.segments[-1]), *(self._template.text(*part) for part in parts)]
        if fits := len(episode.tokens) + sum(len(segment.tokens) for segment in added) <= self._context:
            episode.segments += added
        return fits


class Remote:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._has_worked = endpoint, False

    def begin(self, episode: Trajectory, system: str, task: str) -> None:
        episode.segments += [Segment("context", system), Segment("context", task)]

    def act(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool] = ()) -> str | None:
        system, *rest = episode.segments
        messages: list[Message] = [{"role": "system", "content": system.text}]
        for segment in rest:
            role = "assistant" if segment.role == "action" else "user"
            before = messages.pop()["content"] if messages[-1]["role"] == role else ""
            messages.append({"role": role, "content": before + segment.text})
        # Some endpoints refuse an empty message.
        messages = [message | {"content": message["content"] or "(empty)"} for message in messages]
        try:
            text, used_tokens = self._endpoint.reply(messages, params, tools)
        except BadRequestError as error:
            episode.error = error.message  # Endpoints have no common way to say that a request is too long.
            return None
        except RequestFailedError as error:
            if self._has_worked:  # If no call has worked, the URL or key is wrong, and every episode would fail.
                raise EnvError(error.message) from None
            raise
        self._has_worked = True
        episode.segments.append(Segment("action", text))
        episode.used_tokens += used_tokens
        return text

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        episode.segments += [Segment(*part) for part in parts]
        return True
