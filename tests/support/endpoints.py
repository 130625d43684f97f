"""An OpenAI-style endpoint on loopback, whose replies a test writes. It offers no logprobs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.add(self.headers["Authorization"])
        reply = self.server.answer(body)
        message = reply if isinstance(reply, dict) else {"content": reply}
        choice = {"finish_reason": "stop", "message": message}
        usage = {"total_tokens": sum(len(message["content"]) for message in body["messages"])}
        self.send_response(400 if body.get("logprobs") or reply is None or "error" in message else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage, "error": message.get("error")}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def scripted_endpoint(answer):
    """`answer` takes a request's body, and gives a text, a message, or None or `{"error": ...}` to refuse it."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.keys, server.url = answer, set(), f"http://127.0.0.1:{server.server_port}/v1"
        server.name = f"{server.url}#scripted"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
