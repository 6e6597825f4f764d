"""Runs the tarnfs binary as a user would, with its cache and state in a scratch directory."""

import itertools
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Arg = str | Path | int


def binary() -> Path:
    """The binary under test, which scripts/setup names."""
    return Path(os.environ["TARNFS"]).resolve()


def wait_for(condition: Callable[[], T], what: str, seconds: float = 60) -> T:
    """Polls until the condition is truthy. The deadline only ends a test that has hung."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return result


def is_mounted(path: Path) -> bool:
    """Asks the kernel, so that a dead mount counts too."""
    lines = Path("/proc/self/mounts").read_text().splitlines()
    return str(path).replace(" ", "\\040") in (line.split()[1] for line in lines)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def start_time(pid: int) -> str | None:
    """Tells a process from a later one that is given the same id."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19]
    except (FileNotFoundError, ProcessLookupError):
        return None


class Mount:
    """A running mount. `mount / "a/b"` is a path in it."""

    def __init__(self, tarnfs: "Tarnfs", path: Path) -> None:
        self.tarnfs = tarnfs
        self.path = path
        self.pid: int = self.status()["pid"]
        self.started = start_time(self.pid)

    def __truediv__(self, relative: str) -> Path:
        return self.path / relative

    def status(self) -> Any:
        return json.loads((self / ".tarnfs/status.json").read_text())

    def errors(self) -> str:
        return (self / ".tarnfs/errors.log").read_text()

    def metric(self, name: str) -> float:
        """The sum of a metric over its labels; the name is given without `tarnfs_`."""
        lines = (self / ".tarnfs/metrics").read_text().splitlines()
        series = (line.rpartition(" ") for line in lines)
        return sum(float(n) for key, _, n in series if key.split("{")[0] == f"tarnfs_{name}")

    def memory(self, field: str = "VmHWM") -> int:
        """The daemon's peak resident bytes, or another field of its /proc status."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    def unmount(self) -> None:
        self.tarnfs("unmount", self.path)
        wait_for(lambda: not is_running(self.pid), "the daemon to exit")

    def kill(self) -> None:
        """kill -9, which leaves a dead mount."""
        os.kill(self.pid, signal.SIGKILL)
        wait_for(lambda: not is_running(self.pid), "the daemon to die")


class Tarnfs:
    """`tarnfs("put", table, file)` runs a command in `directory` and gives its output."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.mounts: list[Mount] = []
        self.numbers = itertools.count()
        clouds = ("AWS_", "AZURE_", "GOOGLE_", "OSS_", "COS_", "TENCENTCLOUD_", "TARNFS_STORES")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(clouds)}
        google_key = {"private_key": "", "private_key_id": "", "client_email": ""}
        self.env = inherited | {
            "PATH": f"{binary().parent}:{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(directory / "cache"),
            "XDG_STATE_HOME": str(directory / "state"),
            # Without keys a cloud's client asks the cloud's metadata address for some.
            "AZURE_STORAGE_CONNECTION_STRING": "AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:9",
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(google_key | {"disable_oauth": True}),
            "GOOGLE_BASE_URL": "http://127.0.0.1:9",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(directory / "aws-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(directory / "aws-credentials"),
            "AWS_ACCESS_KEY_ID": "dummy-key-id",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_REGION": "us-east-1",
        }

    def run(self, *args: Arg, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
        return self._run([str(binary()), *map(str, args)], stdin)

    def __call__(self, *args: Arg, stdin: str | None = None) -> str:
        return _output(self.run(*args, stdin=stdin))

    def fails(self, *args: Arg, stdin: str | None = None) -> str:
        """Runs a command that must fail without a panic, and gives its message."""
        done = self.run(*args, stdin=stdin)
        if done.returncode <= 0 or "panicked" in done.stderr:
            raise AssertionError(f"{args} exited with {done.returncode}: {done.stderr}")
        return done.stderr

    def sh(self, script: str) -> str:
        """Runs a bash script that stops at the first failure, with tarnfs on its PATH."""
        return _output(self._run(["bash", "-euo", "pipefail", "-c", script], None))

    def mount(self, warehouse: Arg, *flags: Arg, at: Path | None = None) -> Mount:
        path = at or self.directory / f"mnt{next(self.numbers)}"
        if not is_mounted(path):
            path.mkdir(parents=True, exist_ok=True)
        self("mount", warehouse, path, *flags)
        self.mounts.append(Mount(self, path))
        return self.mounts[-1]

    def close(self) -> None:
        """Ends the daemons it started, and clears every mount left in its directory."""
        for mount in self.mounts:
            if is_running(mount.pid) and start_time(mount.pid) == mount.started:
                mount.kill()
        points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        for point in points:
            if Path(point).is_relative_to(self.directory):
                subprocess.run(["fusermount3", "-uzq", point.replace("\\040", " ")], check=False)

    def _run(self, command: list[str], stdin: str | None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=self.directory,
            env=self.env,
            input=stdin or "",
            capture_output=True,
            text=True,
            check=False,
        )


def _output(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode != 0:
        raise AssertionError(f"{done.args} exited with {done.returncode}: {done.stderr}")
    return done.stdout
