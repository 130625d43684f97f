"""What passes between rank 0 and another replica, without a second process."""

from unittest.mock import Mock

import numpy as np
import pytest

from tinsmith_worker.engine.out_of_memory import DeviceLost
from tinsmith_worker.ranks.data import remote as remotes
from tinsmith_worker.ranks.data.link import LOST, Message
from tinsmith_worker.ranks.data.wire import decode, encode


@pytest.mark.parametrize("shapes", [[(0,)], [(2,), (0, 3)], [()]])
def test_empty_arrays_arrive(shapes):
    text, data, _ = encode([np.ones(shape) for shape in shapes])
    assert [array.shape for array in decode(text, data)[0]] == shapes


def test_no_question_waits_on_a_lost_link(monkeypatch):
    ready = Message("answer", {"request": 0, "outcome": (1, None)})
    monkeypatch.setattr(remotes, "Link", lambda group, rank, deliver: Mock(start=lambda: deliver(ready)))
    before = (remote := remotes.Remote(None, 1, Mock())).ask("read")
    remote._deliver(Message(LOST, {"cause": "the link has failed"}))
    assert all(isinstance(future.exception(0), DeviceLost) for future in (before, remote.ask("update")))
