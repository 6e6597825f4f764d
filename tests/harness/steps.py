"""Kills a command at each of its writes to a bucket in turn, each time from the same start."""

import itertools
import subprocess
from collections.abc import Iterator

import pyarrow.fs

from harness.gate import Gate
from harness.minio import Minio
from harness.product import Arg, Tarnfs, binary, wait_for


def objects(minio: Minio, directory: str) -> dict[str, bytes]:
    """The bytes of every object beneath an s3:// URL, by its bucket and key."""
    store = minio.filesystem()
    selector = pyarrow.fs.FileSelector(directory.removeprefix("s3://"), True, True)
    files = (it.path for it in store.get_file_info(selector) if it.is_file)
    return {path: store.open_input_file(path).read() for path in files}


def restore(minio: Minio, directory: str, saved: dict[str, bytes]) -> None:
    store, now = minio.filesystem(), objects(minio, directory)
    for path in now.keys() - saved.keys():
        store.delete_file(path)
    for path, content in saved.items():
        if now.get(path) != content:
            with store.open_output_stream(path, compression=None) as out:
                out.write(content)


def killed_at_each_write(
    tarnfs: Tarnfs, minio: Minio, gate: Gate, bucket: str, *args: Arg, stride: int = 1
) -> Iterator[int]:
    """Yields how many writes the command had made when it was killed, until a run ends first."""
    saved = objects(minio, bucket)
    for writes in itertools.count(0, stride):
        restore(minio, bucket, saved)
        gate.stall(rb"(PUT|POST|DELETE) ", "reply", after=writes)
        command = [str(binary()), *map(str, args)]
        run = subprocess.Popen(
            command, cwd=tarnfs.directory, env=tarnfs.env, stdout=subprocess.PIPE
        )

        def has_stopped(run: subprocess.Popen[bytes] = run) -> bool:
            return gate.met.is_set() or run.poll() is not None

        wait_for(has_stopped, "the command to write or to end")
        run.kill()
        run.communicate()
        gate.open()
        if not gate.met.is_set():
            assert run.returncode == 0
            return
        yield writes + 1
