"""An HTTP relay on loopback, whose handler can change or answer any request."""

import http.client
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Request:
    """The names of headers are in lower case, here and in a reply."""

    method: str
    target: str
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""

    def send(self, server: str) -> Reply:
        """Sends it with its own `Host`, so that its signature holds."""
        with closing(http.client.HTTPConnection(urlsplit(server).netloc)) as connection:
            connection.request(self.method, self.target, self.body or None, self.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            return Reply(reply.status, reply.read(), headers)

    def key_id(self) -> str:
        """The AWS key that signed it."""
        return self.headers.get("authorization", "").partition("Credential=")[2].split("/")[0]


def s3_error(status: int, code: str) -> Reply:
    return Reply(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())


@contextmanager
def relay(answer: Callable[[Request], Reply | None]) -> Iterator[str]:
    """Gives the relay's address. Where `answer` gives no reply, the connection is reset."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            reply = answer(Request(self.command, self.path, headers, body))
            if reply is None:
                at_once = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
                self.connection.close()
                self.close_connection = True
                return
            if self.command != "HEAD":
                reply.headers["content-length"] = str(len(reply.body))
            self.send_response_only(reply.status)
            for name, value in reply.headers.items():
                if name not in ("transfer-encoding", "connection"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply.body)

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
