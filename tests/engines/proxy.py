"""A proxy that loses a real catalog's replies."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from select import select
from urllib.parse import urlsplit


class LossyProxy(socketserver.ThreadingTCPServer):
    """Passes bytes both ways. After `lose_reply_to(marker)`, the next request that holds the
    marker reaches the server, and its sender is cut off once the server starts to answer."""

    daemon_threads = True

    def __init__(self, target: str) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.target = urlsplit(target)
        self.uri = f"{self.target.scheme}://127.0.0.1:{self.server_address[1]}"
        self.marker: bytes | None = None
        self.lost = 0

    def lose_reply_to(self, marker: bytes) -> None:
        self.marker = marker

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        server = socket.create_connection(("127.0.0.1", self.target.port or 0))
        doomed = False
        with server, suppress(ConnectionError):
            while True:
                source = select([request, server], [], [])[0][0]
                data = source.recv(1 << 16)
                if source is request and self.marker and self.marker in data:
                    doomed, self.marker = True, None
                if source is server and doomed:
                    self.lost += 1
                    return
                if not data:
                    return
                (server if source is request else request).sendall(data)


@contextmanager
def lossy(target: str) -> Iterator[LossyProxy]:
    with LossyProxy(target) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
