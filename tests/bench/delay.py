"""A loopback proxy that holds back each HTTP request, as a distant store would.

Run as `python -m bench.delay PORT UPSTREAM_PORT SECONDS`.
"""

import contextlib
import os
import socket
import socketserver
import sys
import threading
import time

METHODS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")
PORT, UPSTREAM, DELAY = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])


def send_replies(server: socket.socket, client: socket.socket) -> None:
    """Splices, so that the proxy takes little of the CPU that is being measured."""
    out, into = os.pipe()
    with contextlib.suppress(OSError):
        while left := os.splice(server.fileno(), into, 1 << 20):
            while left:
                left -= os.splice(out, client.fileno(), left)
        client.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


class Handler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", UPSTREAM)) as server:
            for end in (server, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=send_replies, args=(server, self.request))
            replies.start()
            with contextlib.suppress(OSError):
                while data := self.request.recv(1 << 20):
                    if data.startswith(METHODS):
                        time.sleep(DELAY)
                    server.sendall(data)
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            replies.join()


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 256
    daemon_threads = True


Server(("127.0.0.1", PORT), Handler).serve_forever()
