"""The relay, between the real OpenAI client and a server whose bytes a test writes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from tests.support.chats import user
from tinsmith.programs.relay import Relay, Traffic
from tinsmith.programs.upstreams import Upstream

TIN = b"data: %s\n\n" % json.dumps({"choices": [{"delta": {"content": 'An "error"'}}]}).encode()
WAITING, DONE = b": waiting for a worker\n\n", b"data: [DONE]\n\n"
ERROR = b'event: error\ndata: {"error": {"message": "a worker died"}}\n\n'


class Streaming(BaseHTTPRequestHandler):
    """Each item of a reply is a chunk, a function to call, or None to break the connection."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for item in [*self.server.replies.pop(0), b""]:
            if item is None:
                return
            item() if callable(item) else self.wfile.write(b"%x\r\n%s\r\n" % (len(item), item))


@pytest.fixture
def episode():
    with ThreadingHTTPServer(("127.0.0.1", 0), Streaming) as server, Relay() as relay, relay.line() as line:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.replies, upstream = [], Upstream(f"http://127.0.0.1:{server.server_port}/v1", "key", 20)
        line.traffic = Traffic({"agent": upstream, "user": upstream}, max_turns=1)
        with openai.OpenAI(base_url=f"{line.url}/v1", api_key="none", max_retries=0) as client:
            yield client, server.replies, line.traffic
        server.shutdown()


def ask(client):
    chunks = client.chat.completions.create(model="any", messages=[user("Tin?")], stream=True)
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


@pytest.mark.parametrize("start", [[], [WAITING]])
@pytest.mark.parametrize("end", [ERROR, None])
def test_a_stream_that_ends_badly_is_the_servers_fault_until_a_retry_is_answered(episode, start, end):
    client, replies, traffic = episode
    replies += [[*start, TIN, end], [*start, TIN, DONE]]
    with pytest.raises(openai.APIError, match="the model's server"):
        ask(client)
    assert traffic.faults and not traffic.exchanges
    assert ask(client) == 'An "error"'
    assert not traffic.faults and len(traffic.exchanges["agent"]) == 1 and traffic.close()


def test_a_call_that_outlives_its_episode_is_noticed_and_changes_nothing(episode):
    client, replies, traffic = episode
    begun, over = threading.Event(), threading.Event()
    replies.append([WAITING, TIN, begun.set, over.wait, ERROR])
    with ThreadPoolExecutor() as threads, suppress(openai.APIError):
        call = threads.submit(ask, client)
        begun.wait()
        was_idle = traffic.close()
        over.set()
        call.result()
    assert not was_idle and not traffic.faults


def test_the_roles_are_the_models(episode):
    assert [model.id for model in episode[0].models.list()] == ["agent", "user"]
