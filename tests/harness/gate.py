"""A relay on loopback, in front of a store, that can hold back or refuse chosen requests."""

import contextlib
import itertools
import re
import socket
import threading
from typing import Literal


class Gate:
    """Passes everything until `stall` or `refuse` names a pattern of requests."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.pattern: re.Pattern[bytes] | None = None
        self.action = "request"
        self.status = b""
        self.matches = itertools.count()
        self.opened = threading.Event()
        # Set once a request or a reply is being held.
        self.met = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(
        self, pattern: bytes, what: Literal["request", "reply"] = "request", after: int = 0
    ) -> None:
        """The first `after` requests that match are let through."""
        self.matches = itertools.count(-after)
        self.opened.clear()
        self.met.clear()
        self.action, self.pattern = what, re.compile(pattern)

    def refuse(self, pattern: bytes) -> None:
        self.action, self.pattern = "refuse", re.compile(pattern)

    def answer(self, pattern: bytes, status: bytes) -> None:
        """Answers with an HTTP status in the store's place."""
        self.action, self.status, self.pattern = "answer", status, re.compile(pattern)

    def open(self) -> None:
        self.pattern, self.matches = None, itertools.count()
        self.opened.set()

    def close(self) -> None:
        self.open()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", self.port))
                held = threading.Event()
                for ends in [(client, server), (server, client)]:
                    threading.Thread(target=self._relay, args=(*ends, held), daemon=True).start()

    def _relay(self, source: socket.socket, sink: socket.socket, held: threading.Event) -> None:
        """One direction of a connection. `held` passes from a request to its reply."""
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (pattern := self.pattern) and pattern.match(data) and next(self.matches) >= 0:
                    if self.action == "answer":
                        headers = b"Content-Length: 0\r\nConnection: close\r\n\r\n"
                        source.sendall(b"HTTP/1.1 %s\r\n%s" % (self.status, headers))
                    if self.action in ("refuse", "answer"):
                        break
                    if self.action == "reply":
                        held.set()
                    else:
                        self._wait()
                elif held.is_set() and data.startswith(b"HTTP/"):
                    self._wait()
                sink.sendall(data)
        # However one end went, the other must not be left waiting.
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def _wait(self) -> None:
        self.met.set()
        self.opened.wait()
