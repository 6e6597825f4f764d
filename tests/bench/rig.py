"""What workloads share: the data, the tables, the clock and the table of results."""

import contextlib
import functools
import itertools
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import lineitem, readers
from harness.minio import Minio
from harness.product import Arg, Mount, Tarnfs, is_running
from harness.readers import quoted

HEADER = (
    "| Work | tarnfs | Peer | Peer's | Ratio | Target | Met | Peak MiB |\n"
    "|---|--:|---|--:|--:|--:|---|--:|"
)


@dataclass
class Figure:
    """Our measure over the peer's. Less is better, so the target is a most."""

    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None
    unit: str = "s"

    def row(self, peak_bytes: int) -> str:
        ratio = self.ours / self.theirs
        met = "" if self.target is None else "yes" if ratio <= self.target else "**no**"
        ours, theirs = (
            f"{n:{'.3g' if n < 100 else '.0f'}} {self.unit}".strip()
            for n in (self.ours, self.theirs)
        )
        cells = [self.work, ours, self.peer, theirs, f"{ratio:.2f}", self.target or "", met]
        return "| " + " | ".join(map(str, [*cells, peak_bytes >> 20 or ""])) + " |"


def timed(job: Callable[..., object], *args: Any) -> float:
    start = time.perf_counter()
    job(*args)
    return time.perf_counter() - start


def timed_alone(job: Callable[..., object], *args: Any) -> float:
    """For work that writes much: what earlier work left unwritten is not charged to it."""
    os.sync()
    return timed(job, *args)


def medians(runs: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def run(*command: Arg) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def check_same(ours: object, theirs: object) -> None:
    if ours != theirs:
        raise AssertionError(f"tarnfs gave {ours}, and its peer {theirs}")


def views(directory: Path) -> str:
    return f"read_parquet({quoted(f'{directory}/**/*.parquet')})"


def stored(table: Path | str, minio: Minio | None = None) -> str:
    return f"iceberg_scan({quoted(readers.metadata_file(table, minio))})"


class Rig:
    def __init__(self, tarnfs: Tarnfs, data: Path, scale: float, runs: int) -> None:
        self.tarnfs = tarnfs
        self.data = data
        self.scale = scale
        self.runs = runs
        self.sql = readers.connect("avro", "iceberg", "ducklake")
        self.sql.execute(f"SET temp_directory = {quoted(tarnfs.directory / 'spill')}")
        self.servers = contextlib.ExitStack()
        self._numbers = itertools.count()
        self._scratch = tarnfs.directory / "scratch"
        self._peak = 0

    def source(self, scale: float | None = None) -> Path:
        scale = scale or self.scale
        (self.data / f"{scale:g}").mkdir(parents=True, exist_ok=True)
        return lineitem.generate(self.data / f"{scale:g}", scale)

    def new_path(self, suffix: str = "") -> Path:
        """A name that is removed when the workload ends."""
        self._scratch.mkdir(exist_ok=True)
        return self._scratch / f"{next(self._numbers)}{suffix}"

    def copy_to(self, query: str, suffix: str = ".parquet") -> Path:
        file = self.new_path(suffix)
        self.sql.execute(f"COPY ({query}) TO {quoted(file)}")
        return file

    def changed_rows(self, count: int, scale: float | None = None) -> Path:
        """A file of rows picked at random, each with a new quantity and comment."""
        seed = next(self._numbers)
        changes = f"(l_quantity + 1)::decimal(15,2) AS l_quantity, 'change {seed}' AS l_comment"
        rows = quoted(self.source(scale))
        # Hashing picks the rows in one pass; twice as many as needed, and then the lowest.
        rank = f"hash(l_orderkey, l_linenumber, {seed}) % {int((scale or self.scale) * 6e6)}"
        return self.copy_to(
            f"SELECT * REPLACE ({changes}) FROM {rows} WHERE {rank} < {2 * count}"
            f" ORDER BY {rank} LIMIT {count}"
        )

    def create(self, table: Arg, *flags: Arg) -> None:
        self.tarnfs("create", table, "--like", self.source(0.01), "--key", lineitem.KEY, *flags)

    def load_updated(self, table: Arg, *flags: Arg) -> None:
        """Makes a table of lineitem with 1% of its rows updated."""
        self.create(table, *flags)
        self.tarnfs("put", table, self.source())
        self.tarnfs("put", table, self.changed_rows(int(self.scale * 60_000)))

    @functools.cached_property
    def table(self) -> Path:
        """The local table that the read workloads share."""
        self.load_updated(self.tarnfs.directory / "lineitem")
        return self.tarnfs.directory / "lineitem"

    @functools.cached_property
    def minio(self) -> Minio:
        minio = Minio(self.tarnfs.directory / "minio")
        self.servers.callback(minio.stop)
        self.tarnfs.env |= minio.env()
        return minio

    @contextlib.contextmanager
    def mount(self, warehouse: Arg, *flags: Arg, maintenance: bool = False) -> Iterator[Mount]:
        """A fresh mount with an empty cache."""
        cache = self.new_path()
        quiet = [] if maintenance else ["--no-maintenance"]
        mount = self.tarnfs.mount(warehouse, "--cache-dir", cache, *quiet, *flags)
        yield mount
        self._peak = max(self._peak, mount.memory())
        mount.unmount()
        shutil.rmtree(cache)

    def fingerprint(self, source: str) -> Any:
        return self.sql.sql(lineitem.fingerprint(source)).fetchall()

    def peak_memory(self) -> int:
        """The most that any daemon of this workload has had resident."""
        running = [mount.memory() for mount in self.tarnfs.mounts if is_running(mount.pid)]
        return max([self._peak, *running])

    def end_workload(self) -> None:
        self._peak = 0
        self.tarnfs.mounts.clear()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def close(self) -> None:
        self.tarnfs.close()
        self.servers.close()
