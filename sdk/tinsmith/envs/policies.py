"""Policies: a sampler of the service, which works on tokens, or an OpenAI-style endpoint, which works on messages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Protocol, TypeVar

from ..chat import Message, Renderer, Tool, as_text
from ..chat.reading import ReplyReader
from ..chat.segments import of_sample
from ..clients.sampling import SamplingClient
from ..clients.service import ServiceClient
from ..errors import BadRequestError, RequestFailedError
from ..models import Endpoint, RendererOf, context_length, is_endpoint, open_sampler
from ..types import SampledSequence, SamplingParams
from .native import Native
from .session import EnvError
from .template import Template, with_turns
from .trajectory import Role, Segment, Trajectory

T = TypeVar("T")


class Policy(Protocol):
    """Each call adds to the episode's segments. Threads share a policy."""

    def begin(self, episode: Trajectory, system: str, task: str) -> None: ...

    def act(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool] = ()) -> str | None:
        """The policy's reply, or None if the context has no room for one. The system prompt describes `tools` too."""

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        """Add an observation's `parts`. Returns False and adds nothing if they do not fit in the context."""

    def native(self) -> "Policy":
        """The same model, for episodes that have `messages` and `tools` of their own."""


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
        self._renderer = with_turns(renderer_of(sampler.get_tokenizer()))
        self._template = Template(self._renderer)

    def begin(self, episode: Trajectory, system: str, task: str) -> None:
        episode.segments += self._template.opening(system, task)

    def act(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool] = ()) -> str | None:
        bridge = [self._template.to_assistant] if episode.turns else []
        prompt = episode.tokens + [token for segment in bridge for token in segment.tokens]
        if not (sample := self._sample(episode, prompt, params)):
            return None
        text = self._template.decode(sample.tokens)
        reader = self._renderer.reader_after((bridge or episode.segments)[-1].text)
        episode.segments += [*bridge, _action(episode, text, sample, reader)]
        return text

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        added = [self._template.after(episode.segments[-1]), *(self._template.text(*part) for part in parts)]
        if fits := len(episode.tokens) + sum(len(segment.tokens) for segment in added) <= self._context:
            episode.segments += added
        return fits

    def native(self) -> Policy:
        return Native(self._write)

    def _write(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool]) -> Message | None:
        try:
            prompt = self._renderer.prompt(episode.messages, tools)
            reader = self._renderer.reader(episode.messages, tools)
        except BadRequestError as error:  # A model can write a reply that its template cannot.
            episode.error = error.message
            return None
        if not (sample := self._sample(episode, prompt, params)):
            return None
        results = [segment for segment in episode.segments if not segment.tokens]
        episode.segments = [segment for segment in episode.segments if segment.tokens]
        if prompt[: len(episode.tokens)] != episode.tokens:
            episode.earlier, episode.segments = [*episode.earlier, episode.segments], []
        reply = reader.read(sample.tokens)
        action = _action(episode, as_text(reply), sample, reader)
        episode.segments += [*self._marked(prompt[len(episode.tokens) :], results), action]
        return reply

    def _marked(self, tokens: list[int], results: Sequence[Segment]) -> list[Segment]:
        """`tokens` as segments, in which each of `results` is the last and longest run of its own tokens."""
        runs: list[tuple[Role, list[int]]] = []
        for result in reversed(results):
            own = self._template.text(result.role, result.text).tokens
            after, _, size = SequenceMatcher(None, tokens[::-1], own[::-1], autojunk=False).find_longest_match()
            end = len(tokens) - after
            runs[:0] = [(result.role, tokens[end - size : end]), ("context", tokens[end:])]
            tokens = tokens[: end - size]
        runs.insert(0, ("context", tokens))
        return [Segment(role, self._renderer.vocabulary.decode(run), run) for role, run in runs if run]

    def _sample(self, episode: Trajectory, prompt: list[int], params: SamplingParams) -> SampledSequence | None:
        if len(prompt) + (params.max_tokens or 1) > self._context:
            if not episode.turns:
                episode.error = f"{len(prompt)} tokens and {params.max_tokens} more exceed a context of {self._context}"
            return None
        if params.stop is None and self._template.end_tokens:
            params = replace(params, stop=self._template.end_tokens)
        [sample] = self._sampler.sample(prompt, 1, params).result().sequences
        episode.used_tokens += len(prompt) + len(sample.tokens)
        episode.weight_version = sample.weight_version
        return sample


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
        if (text := self._ask(episode, lambda: self._endpoint.reply(messages, params, tools))) is not None:
            episode.segments.append(Segment("action", text))
        return text

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        episode.segments += [Segment(*part) for part in parts]
        return True

    def native(self) -> Policy:
        return Native(self._write)

    def _write(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool]) -> Message | None:
        episode.segments = episode.segments or [Segment("context", as_text(message)) for message in episode.messages]
        if reply := self._ask(episode, lambda: self._endpoint.chat(episode.messages, params, tools)):
            episode.segments.append(Segment("action", as_text(reply)))
        return reply

    def _ask(self, episode: Trajectory, request: Callable[[], tuple[T, int]]) -> T | None:
        try:
            reply, used_tokens = request()
        except BadRequestError as error:
            episode.error = error.message  # Endpoints have no common way to say that a request is too long.
            return None
        except RequestFailedError as error:
            if self._has_worked:  # If no call has worked, the URL or key is wrong, and every episode would fail.
                raise EnvError(error.message) from None
            raise
        self._has_worked = True
        episode.used_tokens += used_tokens
        return reply


def _action(episode: Trajectory, text: str, sample: SampledSequence, reader: ReplyReader) -> Segment:
    """Its draws leave out what earlier actions have. The last token of an action is computed only in the next turn."""
    ends = accumulate(len(segment.tokens) for segment in episode.segments)
    recorded = max((end - 1 for end, segment in zip(ends, episode.segments, strict=True) if segment.drawn), default=0)
    drawn = sample.drawn.after(recorded) if sample.drawn and recorded else sample.drawn
    return Segment("action", text, sample.tokens, sample.logprobs, drawn, of_sample(reader, sample.tokens))
