"""A loopback server between agents and their models.

An agent's process keeps one URL for life, so a client that it made on import reaches each episode in turn. The relay
chooses the role, holds the keys, and sees whether a failure was the model's server's.
"""

import json
import re
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .upstreams import Upstream

_PATH = re.compile(r"/([\w-]+)/v1(/[^?]*).*")
_SAMPLING = ("/chat/completions", "/completions", "/responses", "/messages")
_OTHERS = ("/models", "/messages/count_tokens")
_AGENTS_FAULT = (400, 413, 422)


@dataclass
class Traffic:
    """One episode's calls."""

    upstreams: Mapping[str, Upstream]
    """By role. A call goes to the role that its `model` names, or else to the first."""
    max_turns: int
    turns: Counter[str] = field(default_factory=Counter)
    """The calls of each role that were answered, or are under way."""
    exchanges: dict[str, list[tuple[dict[str, Any], bytes]]] = field(default_factory=dict)
    """Each role's answered requests, with the bodies of their replies."""
    faults: dict[bytes, str] = field(default_factory=dict)
    """The requests that a server failed to answer, unless it answered a retry."""
    out_of_turns: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_busy(self) -> bool:
        with self.lock:
            return self.turns.total() > sum(map(len, self.exchanges.values()))


@dataclass
class Line:
    url: str
    traffic: Traffic | None = None

    @property
    def environment(self) -> dict[str, str]:
        """The secret is in the URL, so an agent that sets a key of its own works too. No key of its is passed on."""
        keys = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "unused")
        openai = dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{self.url}/v1")
        return keys | openai | dict.fromkeys(["ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"], self.url)


class Relay(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._server = self.enter_context(_Server(("127.0.0.1", 0), _Handler))
        self._server.lines = {}
        threading.Thread(target=self._server.serve_forever, args=[0.05], name="relay", daemon=True).start()
        self.callback(self._server.shutdown)

    @contextmanager
    def line(self) -> Iterator[Line]:
        secret = secrets.token_urlsafe(16)
        self._server.lines[secret] = line = Line(f"http://127.0.0.1:{self._server.server_port}/{secret}")
        try:
            yield line
        finally:
            del self._server.lines[secret]


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    lines: dict[str, Line]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        sent, path = self._body(), _PATH.fullmatch(self.path)
        line = self.server.lines.get(path[1]) if path else None
        if not (path and line and (traffic := line.traffic)):
            return self._refuse(403, "no episode is under way at this URL")
        if path[2] not in (*_SAMPLING, *_OTHERS):
            return self._refuse(404, f"an episode has no {path[2]}; give that client a base URL and a key of its own")
        try:
            request = {**json.loads(sent)} if self.command == "POST" else None
        except (ValueError, TypeError, RecursionError):
            return self._refuse(400, "the request's body must be a JSON object")
        named = str((request or {}).get("model"))
        role = named if named in traffic.upstreams else next(iter(traffic.upstreams))
        is_turn = request is not None and path[2] in _SAMPLING
        with traffic.lock:
            refused = is_turn and traffic.turns[role] >= traffic.max_turns
            traffic.out_of_turns |= refused
            traffic.turns[role] += is_turn and not refused
        if refused:
            return self._refuse(400, f"{role} has had its {traffic.max_turns} turns, which --max-turns sets")
        return self._forward(traffic, role, path[2], request, sent if is_turn else None)

    do_GET = do_POST

    def _forward(
        self, traffic: Traffic, role: str, path: str, request: dict[str, Any] | None, turn: bytes | None
    ) -> None:
        """The traffic is up to date before the agent has the end of its reply, after which it may end the episode."""
        status, kind, body, fault, begun = 502, "application/json", b"", "", False
        try:
            with traffic.upstreams[role].send(path, request) as reply:
                status, kind = reply.status, reply.headers.get("Content-Type", kind)
                if begun := kind.startswith("text/event-stream"):
                    self._note(traffic, role, request, turn, b"")
                    self._begin(status, kind)
                    while piece := reply.read1():
                        if not self._write(piece):
                            break
                    return
                body = reply.read()
            if status != 200 and status not in _AGENTS_FAULT:
                fault = f"the model's server answered {status}: {body[:300].decode(errors='replace')}"
        except (OSError, HTTPException) as error:
            fault = f"the model's server failed: {error}"
            status, body = 502, _error(fault)
        if status == 200:
            self._note(traffic, role, request, turn, body)
        elif turn:
            with traffic.lock:
                traffic.turns[role] -= 1
                traffic.faults |= {turn: fault} if fault else {}
        if not begun:
            self._begin(status, kind, len(body))
            self._write(body)

    def _note(self, traffic: Traffic, role: str, request: Any, turn: bytes | None, reply: bytes) -> None:
        if turn:
            with traffic.lock:
                traffic.exchanges.setdefault(role, []).append((request, reply))
                traffic.faults.pop(turn, None)

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _refuse(self, status: int, message: str) -> None:
        self._begin(status, "application/json", len(body := _error(message)))
        self._write(body)

    def _begin(self, status: int, kind: str, length: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if length is not None:
            self.send_header("Content-Length", str(length))
        with suppress(OSError):
            self.end_headers()

    def _write(self, piece: bytes) -> bool:
        """Whether the agent still listens."""
        with suppress(OSError):
            self.wfile.write(piece)
            return True
        return False

    def log_message(self, *_: Any) -> None:
        pass


def _error(message: str) -> bytes:
    """In a form that both OpenAI's and Anthropic's clients read."""
    return json.dumps({"type": "error", "error": {"type": "invalid_request_error", "message": message}}).encode()
