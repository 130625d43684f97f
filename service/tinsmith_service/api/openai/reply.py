"""The reply of a text or chat completion."""

import secrets
import time
from collections.abc import Mapping, Sequence

from pydantic_core import to_json

from tinsmith.errors import TinsmithError
from tinsmith.v1.sampling_pb2 import SampledSequence, SampleResponse

from . import shapes
from .errors import describe
from .events import event
from .forms import Form
from .passages import ChoiceReader, Passage, read_prompt


class ChoicesReply:
    def __init__(self, form: Form, sampler_id: str) -> None:
        self._form, self.order = form, form.order
        self._head: shapes.Head = {
            "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.order.body.model,
            "system_fingerprint": sampler_id,
        }
        options = self.order.body.stream_options
        self._streams_usage = bool(options and options.include_usage)
        self._readers: dict[int, ChoiceReader] = {}

    def whole(self, responses: Sequence[SampleResponse]) -> bytes:
        choices = []
        for prompt, response in enumerate(responses):
            echo = self._begin(prompt, response)
            for index, sequence in enumerate(response.sequences, prompt * self.order.n):
                choices.append(to_json(self._form.whole(index, echo.then(self._readers.pop(index).read(sequence)))))
        # Choices are serialized one by one. A single call would hold the GIL for long, and would need all their objects
        # in memory at once.
        rest = to_json({**self._head, "object": self._form.whole_object, "usage": self._usage(responses)})
        return b'%s,"choices":[%s]}' % (rest.removesuffix(b"}"), b",".join(choices))

    def opening(self, prompt: int, response: SampleResponse | None) -> bytes:
        echo = self._begin(prompt, response)
        openings = (self._form.opening(index, echo) for index in self._indices(prompt))
        return b"".join(self._chunk([opening]) for opening in openings if opening)

    def events(self, prompt: int, sample: int, part: SampledSequence) -> bytes:
        index = self._indices(prompt)[sample]
        passage = self._readers[index].read(part)
        return self._chunk([self._form.chunk(index, passage)]) if any(passage) else b""

    def closing(self, responses: Sequence[SampleResponse]) -> bytes:
        return (self._chunk([], self._usage(responses)) if self._streams_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: TinsmithError) -> bytes:
        return event({"error": describe(error)}, "error")

    def _indices(self, prompt: int) -> range:
        return range(prompt * self.order.n, (prompt + 1) * self.order.n)

    def _begin(self, prompt: int, response: SampleResponse | None) -> Passage:
        """Creates a reader for each of the prompt's choices. Returns the echoed prompt, or an empty passage."""
        order, continues = self.order, self._form.continues_prompt
        has_offsets = continues and order.top is not None
        passage = read_prompt(order, order.prompts[prompt], response) if order.echo or has_offsets else Passage()
        for index in self._indices(prompt):
            self._readers[index] = ChoiceReader(order, continues, offset=len(passage.text))
        return passage if order.echo else Passage()

    def _chunk(self, choices: list[Mapping[str, object]], usage: shapes.CompletionUsage | None = None) -> bytes:
        chunk = {**self._head, "object": self._form.chunk_object, "choices": choices}
        return event(chunk | {"usage": usage} if self._streams_usage else chunk)

    def _usage(self, responses: Sequence[SampleResponse]) -> shapes.CompletionUsage:
        given = sum(len(prompt.tokens) for prompt in self.order.prompts)
        drawn = sum(sequence.tokens.shape[0] for response in responses for sequence in response.sequences)
        return {
            "prompt_tokens": given,
            "completion_tokens": drawn,
            "total_tokens": given + drawn,
            "prompt_tokens_details": {"cached_tokens": sum(each.prompt_cache_hit_tokens for each in responses)},
        }
