"""An episode's record. Its calls form sequences, and a call stores only the tokens that it adds to its sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from tinsmith.errors import QuotaExceededError
from tinsmith.protocol import experts
from tinsmith.protocol.wire import pack_tensor, unpack_tensor
from tinsmith.v1.episodes_pb2 import FinishEpisodeResponse
from tinsmith.v1.sampling_pb2 import Drawn, SampledSequence, StopReason, VersionSpan
from tinsmith_store.storage import quota
from tinsmith_store.tables import ROW_BYTES, Episode, EpisodeCall

from .histories import History, longest_extended

MAX_CALLS = 1000
MAX_BYTES = 8 << 20
MAX_DRAWN_BYTES = 24 << 20
"""Counted apart from the tokens. With both limits reached, a record still fits one message."""
MAX_EXPERT_BYTES = 16 << 20
"""A call whose experts would take the draws beyond this is recorded without them."""
_TOKEN, _LOGPROB = np.dtype("<i4"), np.dtype("<f4")


class Parent(NamedTuple):
    """The earlier call that a prompt extends."""

    position: int
    sequence: int
    tokens: list[int]
    """Its prompt and its sampled tokens."""
    characters: int
    """How much of the new prompt's text those tokens stand for."""


class Call(NamedTuple):
    parent: Parent | None
    prompt: Sequence[int]
    reply: SampledSequence
    weight_version: str
    histories: Sequence[History]
    prompt_draws: np.ndarray | None = None


def find_parent(session: Session, episode_id: str, prompt: str) -> Parent | None:
    own = EpisodeCall.episode_id == episode_id
    query = select(EpisodeCall.position, EpisodeCall.sequence, EpisodeCall.histories).where(own)
    rows = session.execute(query.order_by(EpisodeCall.position))
    if (found := longest_extended(prompt, ((History(*each), row) for row in rows for each in row.histories))) is None:
        return None
    characters, (position, sequence, _) = found
    earlier = own, EpisodeCall.sequence == sequence, EpisodeCall.position <= position
    parts = select(EpisodeCall.context, EpisodeCall.tokens).where(*earlier).order_by(EpisodeCall.position)
    tokens = b"".join(part for row in session.execute(parts) for part in row)
    return Parent(position, sequence, np.frombuffer(tokens, _TOKEN).tolist(), characters)


def append(session: Session, episode: Episode, call: Call) -> None:
    """Add a call to the end of its parent's sequence. If another call is there already, it begins a new sequence."""
    ends = select(EpisodeCall.sequence, func.max(EpisodeCall.position)).where(EpisodeCall.episode_id == episode.id)
    last = dict(session.execute(ends.group_by(EpisodeCall.sequence)).all())
    parent = call.parent if call.parent and last[call.parent.sequence] == call.parent.position else None
    sizes = select(func.sum(func.length(EpisodeCall.drawn))).where(EpisodeCall.episode_id == episode.id)
    drawn_before = session.scalar(sizes) or 0
    row = EpisodeCall(
        episode_id=episode.id,
        position=max(last.values(), default=-1) + 1,
        sequence=parent.sequence if parent else len(last),
        histories=list(call.histories),
        stop_reason=call.reply.stop_reason,
        weight_version=call.weight_version,
        context=np.array(call.prompt[len(parent.tokens) if parent else 0 :], _TOKEN).tobytes(),
        tokens=unpack_tensor(call.reply.tokens).astype(_TOKEN).tobytes(),
        logprobs=unpack_tensor(call.reply.logprobs).astype(_LOGPROB).tobytes(),
        drawn=_drawn(call, parent, MAX_EXPERT_BYTES - drawn_before) if call.reply.HasField("drawn") else None,
        versions=[[span.weight_version, span.tokens] for span in call.reply.versions],
    )
    size, drawn = ROW_BYTES + len(row.context) + len(row.tokens) + len(row.logprobs), len(row.drawn or b"")
    for what, count, limit in (
        ("calls", row.position + 1, MAX_CALLS),
        ("bytes", episode.size_bytes - drawn_before + size, MAX_BYTES),
        ("bytes of draws", drawn_before + drawn, MAX_DRAWN_BYTES),
    ):
        if count > limit:
            raise QuotaExceededError(f"an episode's record may hold {limit} {what}, and this one is full", limit=limit)
    quota.require_room(session, episode.tenant_id, size + drawn)
    episode.size_bytes += size + drawn
    session.add(row)
    session.flush()


def read(session: Session, episode: Episode) -> FinishEpisodeResponse:
    record = FinishEpisodeResponse(overflowed=episode.overflowed)
    sequences: dict[int, _Sequence] = {}
    for row in session.scalars(select(EpisodeCall).filter_by(episode_id=episode.id).order_by(EpisodeCall.position)):
        sequence = sequences.setdefault(row.sequence, _Sequence([], [], [], []))
        reply, logprobs = np.frombuffer(row.tokens, _TOKEN), np.frombuffer(row.logprobs, _LOGPROB)
        sequence.extend(np.frombuffer(row.context, _TOKEN))
        call = record.calls.add(
            datum=row.sequence,
            prompt_length=sum(map(len, sequence.tokens)),
            reply_length=len(reply),
            stop_reason=StopReason.ValueType(row.stop_reason),
            weight_version=row.weight_version,
            versions=[VersionSpan(weight_version=version, tokens=count) for version, count in row.versions or ()],
        )
        if row.drawn:
            call.logprobs.CopyFrom(pack_tensor(logprobs))
            logprobs = unpack_tensor((drawn := Drawn.FromString(row.drawn)).logprobs)
            sequence.draws.append(unpack_tensor(drawn.draws))
        sequence.extend(reply, logprobs)
    for sequence in sequences.values():
        tokens, mask, logprobs = map(np.concatenate, sequence[:3])
        inputs = {"target_tokens": tokens[1:], "mask": mask[1:], "logprobs": logprobs[1:]}
        if any(map(len, sequence.draws)):
            inputs["draws"] = np.concatenate(sequence.draws)
        packed = {name: pack_tensor(values) for name, values in inputs.items()}
        record.data.add(model_input=pack_tensor(tokens[:-1]), loss_fn_inputs=packed)
    return record


def _drawn(call: Call, parent: Parent | None, room: int) -> bytes:
    """With the experts of the tokens that the call adds. The parent's last token is computed only now."""
    words = unpack_tensor(call.reply.drawn.draws)
    if call.prompt_draws is not None:
        words = np.concatenate([experts.after(call.prompt_draws, len(parent.tokens) - 1 if parent else 0), words])
    words = words if words.nbytes <= room else experts.split_off(words)[1]
    return Drawn(logprobs=call.reply.drawn.logprobs, draws=pack_tensor(words)).SerializeToString()


class _Sequence(NamedTuple):
    tokens: list[np.ndarray]
    mask: list[np.ndarray]
    logprobs: list[np.ndarray]
    draws: list[np.ndarray]

    def extend(self, tokens: np.ndarray, logprobs: np.ndarray | None = None) -> None:
        """Tokens without logprobs were not sampled."""
        self.tokens.append(tokens)
        self.mask.append(np.full(len(tokens), logprobs is not None, _LOGPROB))
        self.logprobs.append(np.zeros(len(tokens), _LOGPROB) if logprobs is None else logprobs)
