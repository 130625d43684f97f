"""A TCP load balancer, as would stand before the APIs."""

import random
import socket
import threading
from collections import Counter
from contextlib import suppress


class Balancer:
    def __init__(self, apis):
        self._apis, self.connections = apis, Counter()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"grpc://127.0.0.1:{self._listener.getsockname()[1]}"
        _start(self._accept)

    def _accept(self):
        while True:
            _start(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client:
            for api in sorted(self._apis, key=lambda api: (self.connections[api], random.random())):
                with (
                    suppress(OSError),
                    socket.create_connection(("127.0.0.1", int(api.url.rpartition(":")[2]))) as server,
                ):
                    self.connections[api] += 1
                    _start(_pump, client, server)
                    _pump(server, client)
                    self.connections[api] -= 1
                    return


def _pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
