"""Finding one row by its key, and what the audit log costs a reader."""

import csv
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from harness.product import Mount
from harness.readers import quoted

from bench.rig import Figure, Rig, check_same, medians, run, stored, timed, views

KEYS_A_RUN = 20
Key = tuple[int, int]


def sampled_keys(rig: Rig, scale: float, count: int) -> list[Key]:
    """Keys from all over the table, in no order."""
    keys = f"SELECT l_orderkey, l_linenumber FROM {quoted(rig.source(scale))}"
    return rig.sql.sql(f"{keys} ORDER BY hash(l_orderkey, l_linenumber) LIMIT {count}").fetchall()


def look_up(rig: Rig, mount: Mount, table: Path, keys: list[Key]) -> tuple[float, float]:
    """The median seconds of each side. No key is asked for twice, so no answer is cached."""
    times: list[tuple[float, ...]] = []
    for order, line in keys:
        query = f"FROM {stored(table)} WHERE l_orderkey = {order} AND l_linenumber = {line}"
        start = time.perf_counter()
        ours = (mount / f"lookup/l_orderkey={order}/l_linenumber={line}.csv").read_text()
        between = time.perf_counter()
        theirs = rig.sql.execute(query).fetchall()
        times.append((between - start, time.perf_counter() - between))
        check_same(list(csv.reader(ours.splitlines()))[1:], [list(map(str, it)) for it in theirs])
    ours_seconds, their_seconds = medians(times)
    return ours_seconds, their_seconds


def lookup(rig: Rig) -> Iterator[Figure]:
    """Runs at the given scale, and at ten times that."""
    work, first_seconds = "Look up a row by its key", []
    for scale in (rig.scale, 10 * rig.scale):
        rig.create(table := rig.new_path())
        keys = sampled_keys(rig, scale, 2 * KEYS_A_RUN * rig.runs)
        with rig.mount(table) as mount:
            run("cp", rig.source(scale), mount / "inbox")
            run("cp", rig.changed_rows(int(scale * 60_000), scale), mount / "inbox/changes.parquet")
            ours, theirs = look_up(rig, mount, table, keys[::2])
        yield Figure(f"{work}, scale {scale:g}", ours, "DuckDB `iceberg_scan`", theirs, 0.2)
        first_seconds.append(ours)
        with rig.mount(table) as mount:
            ours, theirs = look_up(rig, mount, table, keys[1::2])
        yield Figure("The same with no index cached", ours, "DuckDB `iceberg_scan`", theirs, 0.2)
    small, large = first_seconds
    yield Figure(f"{work}, scale {10 * rig.scale:g}", large, f"scale {rig.scale:g}", small, 2)


def audit(rig: Rig) -> Iterator[Figure]:
    def scans(*flags: str | Path) -> tuple[float, float]:
        with rig.mount(rig.table, *flags) as mount:
            first, *later = (timed(rig.fingerprint, views(mount / "current")) for _ in range(4))
            check_same(rig.fingerprint(views(mount / "current")), expected)
        return first, statistics.median(later)

    expected, log = rig.fingerprint(stored(rig.table)), rig.new_path(".jsonl")
    runs: list[tuple[float, ...]] = [scans("--audit-log", log) + scans() for _ in range(rig.runs)]
    check_same('"event":"open"' in log.read_text(), True)
    first, again, plain_first, plain_again = medians(runs)
    work = "Hash every column with `--audit-log`"
    yield Figure(f"{work}, fresh mount", first, "without it", plain_first, 1.05)
    yield Figure(f"{work}, again", again, "without it", plain_again, 1.05)


WORKLOADS = [lookup, audit]
