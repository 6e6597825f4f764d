"""Starting and stopping the servers, most of them JVMs."""

import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.product import wait_for

SOURCES = Path(__file__).parent / "java"
# These servers live for minutes on few cores, where optimising compilers cost more than they save.
QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]


def java(jars: Sequence[Path], *arguments: object, program: Path | str = "java") -> list[str]:
    """A command that runs with the directories `jars`, and every jar in them, as its classes."""
    classpath = ":".join(f"{directory}:{directory}/*" for directory in jars)
    return [str(program), *QUICK_JVM, "-cp", classpath, *map(str, arguments)]


def system_properties(settings: Mapping[str, object]) -> list[str]:
    return [f"-D{key}={value}" for key, value in settings.items()]


def write_properties(path: Path, settings: Mapping[str, object]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def require_loopback_only() -> None:
    """For servers that listen on every interface, whatever they are told."""
    reachable = [name for _, name in socket.if_nameindex() if name != "lo"]
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if any(route.split()[0] in reachable for route in routes):
        raise RuntimeError("run this through scripts/test-engines, which isolates the network")


class Server:
    """A process that runs in `home`, with its output in `NAME.log` there."""

    def __init__(self, name: str, command: Sequence[object], home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.name = name
        self.log = home / f"{name}.log"
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=home, stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def wait_until(self, ready: Callable[[], object]) -> None:
        def is_ready() -> object:
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.name} ended:\n{self.log.read_text()[-6000:]}")
            return ready()

        wait_for(is_ready, f"{self.name}; see {self.log}", seconds=600)

    def tell(self, line: str) -> None:
        assert self.process.stdin is not None
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()


@contextmanager
def running(name: str, command: Sequence[object], home: Path) -> Iterator[Server]:
    server = Server(name, command, home)
    with server.process:
        try:
            yield server
        finally:
            server.process.kill()
