"""Reading a table on local disk."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.readers import connect, quoted

from bench.rig import Figure, Rig, check_same, medians, run, stored, timed, views

PEER = "DuckDB `iceberg_scan`"


def scan(rig: Rig) -> Iterator[Figure]:
    peer = stored(rig.table)
    runs: list[tuple[float, ...]] = []
    for _ in range(rig.runs):
        with rig.mount(rig.table) as mount:
            ours = views(mount / "current")
            runs.append(tuple(timed(rig.fingerprint, source) for source in (ours, ours, peer)))
            check_same(rig.fingerprint(ours), rig.fingerprint(peer))
    first, second, theirs = medians(runs)
    yield Figure("Hash every column, again", second, PEER, theirs, 0.7 if rig.scale < 10 else 0.8)
    yield Figure("Hash every column, fresh mount", first, PEER, theirs, 1.2)


def key_queries(rig: Rig) -> Iterator[Figure]:
    def answer(query: str, answers: list[object]) -> float:
        """A new session has nothing of the table in its caches."""
        with connect("avro", "iceberg") as sql:
            return timed(lambda: answers.append(sql.sql(query).fetchall()))

    # One key in four of TPC-H's range is in use, the first of each 32 among them.
    key = int(rig.scale * 100_000) * 32 + 1
    for work, query in [
        ("One order by key", f"FROM {{}} WHERE l_orderkey = {key} ORDER BY l_linenumber"),
        (
            "`min`, `max` and `count` of the key",
            "SELECT min(l_orderkey), max(l_orderkey), count(l_orderkey) FROM {}",
        ),
    ]:
        runs: list[tuple[float, ...]] = []
        for _ in range(rig.runs):
            answers: list[object] = []
            with rig.mount(rig.table) as mount:
                sources = (views(mount / "current"), stored(rig.table))
                runs.append(tuple(answer(query.format(it), answers) for it in sources))
            check_same(*answers)
            check_same(bool(answers[0]), True)
        ours, theirs = medians(runs)
        yield Figure(f"{work}, fresh mount", ours, PEER, theirs, 1.0)


def view_size(rig: Rig) -> Iterator[Figure]:
    def megabytes(directory: Path) -> float:
        return sum(file.stat().st_size for file in directory.glob("*.parquet")) / 1e6

    rig.create(table := rig.new_path())
    rig.tarnfs("put", table, rig.source())
    changed = f"SELECT * REPLACE ('changed' AS l_comment) FROM {quoted(rig.source())}"
    rig.tarnfs("put", table, rig.copy_to(f"{changed} LIMIT 10 OFFSET 1000"))
    with rig.mount(table) as mount:
        shown = megabytes(mount / "current")
        check_same(rig.fingerprint(views(mount / "current")), rig.fingerprint(stored(table)))
    work = "Size of `current/` after 10 neighbouring rows are updated"
    yield Figure(work, shown, "its stored size", megabytes(table / "data"), 1.15, "MB")


def hive_scan(rig: Rig) -> Iterator[Figure]:
    def first_scan(form: str) -> float:
        with rig.mount(rig.table) as mount:
            seconds = timed(rig.fingerprint, views(mount / form))
            check_same(rig.fingerprint(views(mount / form)), expected)
            return seconds

    expected = rig.fingerprint(stored(rig.table))
    runs = [tuple(map(first_scan, ("current.hive", "current"))) for _ in range(rig.runs)]
    hive, plain = medians(runs)
    yield Figure("Hash every column of `current.hive`, fresh mount", hive, "`current`", plain, None)


def copy(rig: Rig) -> Iterator[Figure]:
    runs: list[tuple[float, ...]] = []
    for _ in range(rig.runs):
        ours, theirs = rig.new_path(), rig.new_path(".parquet")
        export = f"COPY (FROM {stored(rig.table)}) TO {quoted(theirs)}"
        with rig.mount(rig.table) as mount:
            copied = timed(run, "cp", "-r", mount / "current", ours)
        runs.append((copied, timed(rig.sql.execute, export)))
        check_same(rig.fingerprint(views(ours)), rig.fingerprint(quoted(theirs)))
        shutil.rmtree(ours)
        theirs.unlink()
    copied, exported = medians(runs)
    yield Figure("`cp -r current` with updates", copied, "DuckDB `COPY`", exported, 0.3)


def view_cpu(rig: Rig) -> Iterator[Figure]:
    def daemon_seconds(kind: str) -> float:
        with rig.mount(rig.table, "--views", kind) as mount:
            run("cat", *(mount / "current").iterdir())
            fields = Path(f"/proc/{mount.pid}/stat").read_text().rpartition(") ")[2].split()
            check_same(rig.fingerprint(views(mount / "current")), expected)
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    expected = rig.fingerprint(stored(rig.table))
    runs = [tuple(map(daemon_seconds, ("lazy", "compact"))) for _ in range(rig.runs)]
    lazy, compact = medians(runs)
    yield Figure("Daemon CPU to read every lazy view", lazy, "compact views", compact, 0.25)


def many_readers(rig: Rig) -> Iterator[Figure]:
    def read_from(reader: int) -> int:
        """Each starts at another place, so that they do not share their merging."""
        total = 0
        for file in files[reader % len(files) :] + files[: reader % len(files)]:
            size = file.stat().st_size
            with file.open("rb", buffering=0) as view:
                view.seek(size * reader // 16)
                while view.tell() < size * (reader + 1) // 16:
                    total += len(view.read(min(1 << 20, size * (reader + 1) // 16 - view.tell())))
        return total

    with rig.mount(rig.table) as mount, ThreadPoolExecutor(16) as pool:
        files = sorted((mount / "current").iterdir())
        check_same(sum(pool.map(read_from, range(16))), sum(file.stat().st_size for file in files))
        peak = mount.memory() / 2**20
    yield Figure("Memory with 16 readers", peak, "`--memory-limit`", 1024, 1.0, "MiB")


WORKLOADS = [scan, key_queries, view_size, hive_scan, copy, view_cpu, many_readers]
