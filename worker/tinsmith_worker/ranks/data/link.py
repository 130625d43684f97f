"""Messages between rank 0 and one other replica. Neither side ever waits for the other's pass to end."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .wire import decode, encode

CLOSED, LOST = "closed", "lost"
"""The kinds of a link's last message: after `close` on either side, or after a failure."""


class Message(NamedTuple):
    kind: str
    about: dict[str, Any]


class Link:
    """Has a thread for each direction. Messages arrive in the order in which they were sent."""

    def __init__(self, group: dist.ProcessGroup, peer: int, deliver: Callable[[Message], None]) -> None:
        """`group` uses gloo. `deliver` is called on the link's own threads."""
        self._group, self._peer, self._deliver = group, peer, deliver
        self._outbox: SimpleQueue[Message] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, args=[move], name="link", daemon=True)
            for move in (self._send_one, self._receive_one)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, kind: str, /, **about: Any) -> None:
        """Any thread may call this, even from a finalizer. Nothing in `about` may be written afterwards."""
        self._outbox.put(Message(kind, about))

    def close(self) -> None:
        """Wait until both sides have delivered all that was sent."""
        self.send(CLOSED)
        for thread in self._threads:
            thread.join()

    def _run(self, move: Callable[[], str]) -> None:
        try:
            while move() != CLOSED:
                pass
        except Exception as error:
            self._deliver(Message(LOST, {"cause": f"the link to rank {self._peer} has failed: {error}"}))

    def _send_one(self) -> str:
        text, data, tensors = encode(tuple(message := self._outbox.get()))
        frame = torch.frombuffer(bytearray(text + data), dtype=torch.uint8)
        for tensor in [torch.tensor([len(text), len(frame)]), frame, *tensors]:
            if tensor.numel():
                dist.send(tensor.cpu().contiguous(), self._peer, self._group)
        return message.kind

    def _receive_one(self) -> str:
        dist.recv(sizes := torch.empty(2, dtype=torch.int64), self._peer, self._group)
        text_size, size = sizes.tolist()
        dist.recv(frame := torch.empty(size, dtype=torch.uint8), self._peer, self._group)
        (kind, about), tensors = decode(frame[:text_size].numpy().tobytes(), frame[text_size:].numpy().tobytes())
        for tensor in tensors:
            if tensor.numel():
                dist.recv(tensor, self._peer, self._group)
        self._deliver(Message(kind, about))
        return str(kind)
