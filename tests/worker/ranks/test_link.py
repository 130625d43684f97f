"""What passes between rank 0 and another replica, without a second process."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.support.engines import sample_job
from tinsmith.errors import BadRequestError
from tinsmith_worker.engine import ConstraintError, Moving, Weights
from tinsmith_worker.engine.out_of_memory import DeviceLost
from tinsmith_worker.ranks.data import remote as remotes
from tinsmith_worker.ranks.data import replica as replicas
from tinsmith_worker.ranks.data.link import CLOSED, LOST, Message
from tinsmith_worker.ranks.data.wire import decode, encode


@pytest.mark.parametrize("shapes", [[(0,)], [(2,), (0, 3)], [()]])
def test_empty_arrays_arrive(shapes):
    text, data, _ = encode([np.ones(shape) for shape in shapes])
    assert [array.shape for array in decode(text, data)[0]] == shapes


def crossed(error):
    return decode(*encode(error)[:2])[0]


@pytest.mark.parametrize(
    "error",
    [
        ConstraintError("no such grammar"),
        BadRequestError("no such option"),
        torch.OutOfMemoryError("no room"),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: not enough memory"),
        KeyError("name"),
        OSError(28, "No space left on device"),
        ValueError({1, 2}),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_class_and_its_message(error):
    assert (type(crossed(error)), str(crossed(error))) == (type(error), str(error))


def test_an_error_that_cannot_be_made_again_arrives_as_its_nearest_base_class():
    class LocalError(ConstraintError):
        pass

    undecodable = UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte")
    for error, kind in [(LocalError("no such grammar"), ConstraintError), (undecodable, UnicodeError)]:
        assert (type(crossed(error)), str(crossed(error))) == (kind, str(error))


def test_a_sample_moves_to_newer_weights_once_there_is_room(monkeypatch):
    monkeypatch.setattr(replicas, "Link", Mock())
    monkeypatch.setattr(replicas, "RETRY_SECONDS", 0)
    replica = replicas.Replica(Mock(), None)
    replica._placed = Mock(side_effect=[torch.OutOfMemoryError(), "adapter"])
    replica._jobs[1] = job = sample_job([1, 2])
    job.moving = Moving("run", job.weights)
    replica._deliver(Message("move", {"name": 1, "version": "newer", "adapter": 2}))
    replica._deliver(Message(CLOSED, {}))
    replica.run()
    assert job.moving.latest == Weights("newer", "adapter") and not job.future.done()


def test_no_question_waits_on_a_lost_link(monkeypatch):
    ready = Message("answer", {"request": 0, "outcome": (1, None)})
    monkeypatch.setattr(remotes, "Link", lambda group, rank, deliver: Mock(start=lambda: deliver(ready)))
    before = (remote := remotes.Remote(None, 1, Mock(), Mock())).ask("read")
    remote._deliver(Message(LOST, {"cause": "the link has failed"}))
    assert all(isinstance(future.exception(0), DeviceLost) for future in (before, remote.ask("update")))
