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
from http.client import HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any, NamedTuple

from .upstreams import Upstream

_PATH = re.compile(r"/([\w-]+)/v1(/[^?]*).*")
_SAMPLING = ("/chat/completions", "/completions", "/responses", "/messages")
_COUNTING = "/messages/count_tokens"
_AGENTS_FAULT = (400, 413, 422)
_JSON, _EVENTS = "application/json", "text/event-stream"


class Answer(NamedTuple):
    status: int
    body: bytes
    kind: str = _JSON
    fault: str = ""
    """How the model's server failed, if it did."""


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
    _is_over: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def begin_turn(self, role: str) -> bool:
        """False if the role has none left."""
        with self._lock:
            allowed = self.turns[role] < self.max_turns
            self.out_of_turns |= not allowed
            self.turns[role] += allowed
            return allowed

    def end_turn(self, role: str, sent: bytes, request: dict[str, Any], answer: Answer) -> None:
        with self._lock:
            if self._is_over:  # The end of an episode fails the calls that its agent left behind.
                return
            if answer.status == 200:
                self.exchanges.setdefault(role, []).append((request, answer.body))
                self.faults.pop(sent, None)
            else:
                self.turns[role] -= 1
                self.faults |= {sent: answer.fault} if answer.fault else {}

    def close(self) -> bool:
        """Ends the episode. False if a call is still under way."""
        with self._lock:
            self._is_over = True
            return self.turns.total() == sum(map(len, self.exchanges.values()))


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
    allow_reuse_address = False  # On Windows it would let another program take the port.
    lines: dict[str, Line]

    def server_bind(self) -> None:
        """Without `HTTPServer`'s look-up of the host's name, which can take half a minute on macOS."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True
    _has_begun = False

    def do_POST(self) -> None:
        answer = self._answer(self._body())
        if not self._has_begun:
            self._begin(answer.status, answer.kind, len(answer.body))
        elif answer.status != 200:
            answer = answer._replace(body=b"event: error\ndata: %s\n\n" % answer.body)
        self._write(answer.body)

    do_GET = do_POST

    def _answer(self, sent: bytes) -> Answer:
        """The traffic is up to date before the agent has any of its reply, after which it may end the episode."""
        path = _PATH.fullmatch(self.path)
        if not (path and (line := self.server.lines.get(path[1])) and (traffic := line.traffic)):
            return _refusal(403, "no episode is under way at this URL")
        if path[2] == "/models":
            models = [{"id": role, "object": "model"} for role in traffic.upstreams]
            return Answer(200, json.dumps({"object": "list", "data": models}).encode())
        if path[2] not in (*_SAMPLING, _COUNTING):
            return _refusal(404, f"an episode has no {path[2]}; give that client a base URL and a key of its own")
        try:
            request = {**json.loads(sent)}
        except (ValueError, TypeError, RecursionError):
            return _refusal(400, "the request's body must be a JSON object")
        role = named if (named := str(request.get("model"))) in traffic.upstreams else next(iter(traffic.upstreams))
        if path[2] == _COUNTING:
            return self._forward(traffic.upstreams[role], path[2], request)
        if not traffic.begin_turn(role):
            return _refusal(400, f"{role} has had its {traffic.max_turns} turns, which --max-turns sets")
        traffic.end_turn(role, sent, request, answer := self._forward(traffic.upstreams[role], path[2], request))
        return answer

    def _forward(self, upstream: Upstream, path: str, request: dict[str, Any]) -> Answer:
        try:
            with upstream.send(path, request) as reply:
                status, kind = reply.status, reply.headers.get("Content-Type", _JSON)
                body = self._events(reply) if status == 200 and kind.startswith(_EVENTS) else reply.read()
        except (OSError, HTTPException) as error:
            return _failure(str(error))
        if body is None:
            return _refusal(400, "the agent hung up")
        if status == 200 and (reported := _reported_error(body)):
            return _failure(reported)
        if status == 200 or status in _AGENTS_FAULT:
            return Answer(status, body, kind)
        fault = f"the model's server answered {status}: {body[:300].decode(errors='replace')}"
        return Answer(status, body, kind, fault)

    def _events(self, reply: HTTPResponse) -> bytes | None:
        """A whole stream, since only its end shows whether it failed. None if the agent hung up.

        Comments pass at once, since they keep the agent's client from timing out.
        """
        body = bytearray()
        while piece := reply.read1():
            body += piece
            if piece.startswith(b":"):
                if not self._has_begun:
                    self._begin(200, _EVENTS)
                if not self._write(b": waiting\n\n"):
                    return None
        return bytes(body)

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline().split(b";")[0], 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _begin(self, status: int, kind: str, length: int | None = None) -> None:
        self._has_begun = True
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


def _reported_error(body: bytes) -> str:
    """The error in a reply of status 200, which a stream gives as its last event."""
    for text in re.findall(rb"^data:(.*)", body, re.M)[-2:] or [body]:  # `[DONE]` may follow.
        with suppress(ValueError, AttributeError, RecursionError):
            if (event := json.loads(text)).get("error") or event.get("type") in ("error", "response.failed"):
                return json.dumps(event.get("error") or event)[:300]
    return ""


def _failure(cause: str) -> Answer:
    return _refusal(502, fault := f"the model's server failed: {cause}")._replace(fault=fault)


def _refusal(status: int, message: str) -> Answer:
    """In a form that both OpenAI's and Anthropic's clients read."""
    error = {"type": "invalid_request_error" if status < 500 else "api_error", "message": message}
    return Answer(status, json.dumps({"type": "error", "error": error}).encode())
