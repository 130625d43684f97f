"""A recipe's loop over the rows of a file."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

import tinsmith
from tinsmith.protocol.wire import is_checkpoint

from ...chat import Rendered
from ...chat.segments import Segments, of_prompt, of_sample
from ...data.preparing import Row, Use
from . import scope
from .config import Config
from .loop import Loop
from .models import about_model, open_alike
from .record import fingerprint
from .reference import Frozen, Reference, Tempered
from .report import Report
from .rows import Files


class Run(Loop):
    config: Config

    def __init__(
        self,
        method: str,
        config: Config,
        service: tinsmith.ServiceClient,
        use: Use,
        room: int = 0,
        digests: Mapping[str, str] = {},
    ) -> None:
        """`room` tokens must fit after each row. `digests` are hashes of inputs besides the data and the template."""
        report = Report(method)
        self.files = Files(config, use, report.say)
        self.base_model, self.renderer, self.length_limit = about_model(config, service, room)
        self.rows = self.files.rows(self.renderer, self.length_limit)
        total_steps = config.steps or -(-len(self.rows.train) // config.batch_size)
        digests = {"data": self.files.digest, **config.template_digests(), **digests}
        super().__init__(report, config, service, total_steps, digests)
        self.chat_format = self.renderer.chat_format(with_tools=self.files.have_tools)
        if held_out := [(row.example.prompt, row.example.replies) for row in self.rows.held_out]:
            self.record.held_out_fingerprint = fingerprint(held_out)

    def steps(self, evaluate: Callable[[], Mapping[str, float]]) -> Iterator[int]:
        return super().steps(evaluate if self.rows.held_out else dict)

    def batch(self) -> list[Row]:
        """This step's rows."""
        size = self.config.batch_size
        return [self.rows.at(position) for position in range((self.step - 1) * size, self.step * size)]

    def segments(self, row: Row, sample: tinsmith.SampledSequence) -> Segments:
        """A row's prompt and a reply to it, for a logged rollout."""
        prompt, tools = row.example.prompt, row.example.tools
        return of_prompt(prompt, tools) + of_sample(self.renderer.reader(prompt, tools), sample.tokens)

    def reference(self, model: str | None = None, temperature: float = 1, remember: bool = False) -> Reference:
        """Frozen weights: by default those that the run starts from."""
        model = model or self.config.model
        sampler = open_alike(self.service, "reference", model, self.base_model, self.renderer)
        if temperature == 1 and remember:
            # A sweep's runs with one seed take the same rows, whose logprobs the first to ask computes for all.
            return scope.shared(("reference", model, self.config.seed), lambda: _InTurn(Frozen(sampler, remember)))
        if temperature == 1 or self._scope.checking:
            return Frozen(sampler)
        create = (
            partial(self.service.create_training_client_from_state, model)
            if is_checkpoint(model)
            else partial(self.service.create_lora_training_client, model, 1)
        )
        return Tempered(self._runs.open(create, keep=False), temperature)


class _InTurn:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._lock = reference, threading.Lock()

    def logprobs(self, sequences: Sequence[Rendered]) -> list[np.ndarray]:
        with self._lock:
            return self._reference.logprobs(sequences)
