"""An episode: an address and a key for an agent, and the record of the calls that it makes there."""

from contextlib import suppress
from dataclasses import replace
from typing import Self

import numpy as np

from .._transport.connection import Connection
from ..errors import EpisodeLostError, NotFoundError, RequestFailedError
from ..protocol.versions import unpack_versions
from ..protocol.wire import unpack_tensor
from ..types import Drawn, EpisodeRecord, RecordedCall, RecordedSequence, TensorData
from ..v1 import episodes_pb2 as pb
from ..v1.operations_pb2 import Datum
from ..v1.sampling_pb2 import STOP_REASON_STOP
from ._twins import twin


class Episode:
    """As a context manager, it is closed at the end of the block."""

    def __init__(self, connection: Connection, request: pb.OpenEpisodeRequest, sampler: object) -> None:
        opened, service = connection.call(connection.stub.OpenEpisode, request), connection.endpoint
        self._connection, self._id = connection, opened.episode_id
        self._sampler: object | None = sampler
        """Keeps the sampler open until the episode is closed."""
        self._record: EpisodeRecord | None = None
        beside = f"http{'s' * service.secure}://{replace(service, port=opened.http_port).target}/v1"
        self.base_url = opened.base_url or beside
        """For OpenAI's clients. Anthropic's take it without the final `/v1`."""
        self.api_key = opened.key
        self.ca = service.ca
        """The certificates to trust at `base_url`, if not the public ones."""

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's clients at this episode."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }

    def finish(self) -> EpisodeRecord:
        """Close the episode and return its record. Raises `EpisodeLostError` if the record is not whole."""
        if self._record is None:
            request = pb.FinishEpisodeRequest(episode_id=self._id)
            try:
                self._record = _record(self._connection.call(self._connection.stub.FinishEpisode, request))
            except (NotFoundError, RequestFailedError) as error:
                self.close()
                raise EpisodeLostError(error.message) from None
            self.close()
        return self._record

    def close(self) -> None:
        """End the key, and delete the service's copy of the record."""
        if self._sampler is not None:
            with suppress(NotFoundError):
                self._connection.call(self._connection.stub.DeleteEpisode, pb.DeleteEpisodeRequest(episode_id=self._id))
            self._sampler = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    finish_async = twin(finish)
    close_async = twin(close)


def _record(response: pb.FinishEpisodeResponse) -> EpisodeRecord:
    sequences, calls = list(map(_sequence, response.data)), []
    listed = [sequence.tokens.tolist() for sequence in sequences]
    for call in response.calls:
        tokens, reply = listed[call.datum], slice(call.prompt_length, call.prompt_length + call.reply_length)
        if call.HasField("logprobs"):
            sequences[call.datum].logprobs[reply] = unpack_tensor(call.logprobs)
        calls.append(
            RecordedCall(
                prompt=tokens[: reply.start],
                tokens=tokens[reply],
                logprobs=sequences[call.datum].logprobs[reply].tolist(),
                stop_reason="stop" if call.stop_reason == STOP_REASON_STOP else "length",
                weight_version=call.weight_version,
                token_versions=unpack_versions(call.versions) or [call.weight_version] * call.reply_length,
            )
        )
    return EpisodeRecord(calls, sequences, response.overflowed)


def _sequence(datum: Datum) -> RecordedSequence:
    """A datum's rows belong to the tokens that they predict, so the first token has none."""
    first = {"target_tokens": unpack_tensor(datum.model_input)[0], "mask": 0, "logprobs": 0}
    inputs = {name: unpack_tensor(tensor) for name, tensor in datum.loss_fn_inputs.items()}
    tokens, mask, logprobs = (np.insert(inputs[name], 0, first[name]) for name in first)
    drawn = Drawn(logprobs.tolist(), TensorData(inputs["draws"])) if "draws" in inputs else None
    return RecordedSequence(tokens, mask, logprobs, drawn)
