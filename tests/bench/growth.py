"""What happens as commits, writers, tables and files pile up."""

import json
import os
import random
import shutil
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import readers
from harness.product import Mount, wait_for

from bench.rig import Figure, Rig, check_same, medians, run, timed, views


def small_table(rig: Rig, *flags: str) -> Path:
    table = rig.new_path()
    rig.tarnfs("create", table, "--columns", "id bigint, value bigint", "--key", "id", *flags)
    return table


def small_drop(mount: Mount, number: int) -> float:
    """Updates five rows and adds five."""
    rows = "".join(f"{key},{number}\n" for key in range(number * 5, number * 5 + 10))
    return timed((mount / f"inbox/{number}.csv").write_text, f"id,value\n{rows}")


def count(rig: Rig, mount: Mount) -> int:
    return int(rig.sql.sql(f"SELECT count(*) FROM {views(mount / 'current')}").fetchall()[0][0])


def small_commits(rig: Rig) -> Iterator[Figure]:
    with rig.mount(small_table(rig), maintenance=True) as mount:
        seconds = [small_drop(mount, number) for number in range(1005)]
        check_same(count(rig, mount), 1006 * 5)
    tenth, thousandth = statistics.median(seconds[5:15]), statistics.median(seconds[995:])
    yield Figure("The thousandth small commit", thousandth, "the tenth", tenth, 2)

    def per_drop(writers: int) -> float:
        with rig.mount(small_table(rig)) as mount, ThreadPoolExecutor(writers) as pool:
            took = timed(lambda: list(pool.map(small_drop, [mount] * 320, range(320))))
            check_same(count(rig, mount), 321 * 5)
        return took / 320

    together, alone = medians([(per_drop(16), per_drop(1)) for _ in range(rig.runs)])
    yield Figure("Time a drop with 16 writers", together, "one writer", alone, 0.25)


def lineitem_drop(mount: Mount, chance: random.Random, keys: list[tuple[int, int]]) -> float:
    rows = "".join(f"{a},{b},{chance.random()}\n" for a, b in chance.sample(keys, 10))
    header = "l_orderkey,l_linenumber,l_comment\n"
    return timed((mount / "inbox/small.csv").write_text, header + rows)


def some_keys(rig: Rig) -> list[tuple[int, int]]:
    query = f"SELECT l_orderkey, l_linenumber FROM '{rig.source()}' WHERE l_partkey % 50 = 0"
    return sorted(rig.sql.sql(query).fetchall())


def soak(rig: Rig) -> Iterator[Figure]:
    def usage() -> tuple[float, float, float]:
        cache = mount.status()["cache"]["used_bytes"]
        descriptors = len(os.listdir(f"/proc/{mount.pid}/fd"))
        return mount.memory("VmRSS") / 2**20, descriptors, cache / 2**20

    def scan(table: Path) -> float:
        with rig.mount(table) as mount:
            return timed(rig.fingerprint, views(mount / "current"))

    def is_settled() -> bool:
        before = (mount / "history.jsonl").read_bytes()
        time.sleep(60)
        return (mount / "history.jsonl").read_bytes() == before

    # Retention that the run outlasts, as a table fed for months outlasts the default.
    retention = ["--set", "tarnfs.grace=10s", "--set", "tarnfs.max-snapshots=500"]
    rig.create(table := rig.new_path(), *retention)
    chance, keys, samples = random.Random(1), some_keys(rig), []
    # The cache must hold the key index, which takes about 50 MiB for each unit of scale.
    cache = f"{256 * max(rig.scale, 1):.0f}MiB"
    with rig.mount(table, "--cache-size", cache, maintenance=True) as mount:
        run("cp", rig.source(), mount / "inbox")
        for number in range(9000):
            lineitem_drop(mount, chance, keys)
            if number % 50 == 0:
                samples.append(usage())
        wait_for(is_settled, "maintenance to finish", 600)
        rig.tarnfs("create", fresh := rig.new_path(), "--from", table)
        with rig.mount(fresh) as other:
            check_same(*(rig.fingerprint(views(m / "current")) for m in (mount, other)))
    tended, loaded = medians([(scan(table), scan(fresh)) for _ in range(rig.runs)])
    yield Figure("Scan after 9,000 small upserts", tended, "freshly loaded", loaded, 1.2)
    # Each is the most within 500 upserts, so that both have a compaction in them.
    first, last = (map(max, zip(*part, strict=True)) for part in (samples[10:20], samples[-10:]))
    measures = [("Memory", "MiB", 1.2), ("Descriptors", "", 1.2), ("Cache", "MiB", None)]
    for (name, unit, target), late, early in zip(measures, last, first, strict=True):
        work = f"{name} after 9,000 small upserts, keeping 500 snapshots"
        yield Figure(work, late, "after 1,000", early, target, unit)


def written_bytes(rig: Rig) -> Iterator[Figure]:
    for setting, flags in [
        ("", []),
        (
            ", keeping 1,000 snapshots",
            ["--set=tarnfs.max-snapshots=1000", "--set=tarnfs.grace=10s"],
        ),
    ]:
        with rig.mount(small_table(rig, *flags), maintenance=True) as mount:
            totals = [0.0]
            for thousand in range(8):
                for key in range(thousand * 1000, thousand * 1000 + 1000):
                    (mount / "inbox/row.csv").write_text(f"id,value\n{key},1\n")
                totals.append(mount.metric("store_written_bytes_total") / 1e6)
            check_same(count(rig, mount), 8000)
        work = f"Bytes written by the eighth thousand of one-row drops{setting}"
        yield Figure(work, totals[8] - totals[7], "the first thousand", totals[1], 3, "MB")


def busy_compaction(rig: Rig) -> Iterator[Figure]:
    def compactions() -> int:
        return (mount / "history.jsonl").read_text().count('"operation":"replace"')

    def slowest_in_100(seconds: list[float]) -> float:
        return statistics.quantiles(seconds, n=100, method="inclusive")[98]

    rig.create(table := rig.new_path())
    chance, keys = random.Random(2), some_keys(rig)
    with rig.mount(table) as mount:
        run("cp", rig.source(), mount / "inbox")
        quiet = [lineitem_drop(mount, chance, keys) for _ in range(200)]
        # Enough dead rows that the next mount rewrites the whole table.
        run("cp", rig.changed_rows(int(rig.scale * 2e6)), mount / "inbox")
    with rig.mount(table, maintenance=True) as mount:
        lineitem_drop(mount, chance, keys)
        busy: list[float] = []
        while not compactions():
            busy += [lineitem_drop(mount, chance, keys) for _ in range(10)]
    work = "99th-percentile drop during compaction"
    yield Figure(work, slowest_in_100(busy), "with none", slowest_in_100(quiet), 3)


def many_tables(rig: Rig) -> Iterator[Figure]:
    table, warehouse = small_table(rig), rig.new_path()
    for number in range(1000):
        shutil.copytree(table, warehouse / f"t{number}")
    start = time.perf_counter()
    with rig.mount(warehouse) as mount:
        check_same(len(os.listdir(mount.path)), 1001)
        yield Figure("Mount and list 1,000 tables", time.perf_counter() - start, "a second", 1, 1)


def many_snapshots(rig: Rig) -> Iterator[Figure]:
    with rig.mount(table := small_table(rig)) as mount:
        small_drop(mount, 0)
    # Snapshots may share a manifest list, so the metadata is lengthened and not committed to.
    file = Path(readers.metadata_file(table))
    metadata = json.loads(file.read_text())
    [last] = metadata["snapshots"]
    for age in range(9999, 0, -1):
        moment = {"snapshot-id": age, "timestamp-ms": last["timestamp-ms"] - age}
        metadata["snapshots"].insert(-1, last | moment)
        metadata["snapshot-log"].insert(-1, moment)
    file.write_text(json.dumps(metadata))
    with rig.mount(table) as mount:
        first, again = (timed(run, "ls", mount / "snapshots") for _ in range(2))
        check_same(len(os.listdir(mount / "snapshots")), 10_000)
    yield Figure("`ls` of 10,000 snapshots, fresh mount", first, "a second", 1, 1)
    yield Figure("The same again", again, "a second", 1, 1)


def many_files(rig: Rig) -> Iterator[Figure]:
    def listings(partitions: int) -> list[float]:
        """Each partition has 20 files."""
        table = rig.new_path()
        rig.tarnfs("create", table, "--columns", "id bigint, part int", "--partition-by", "part")
        rows = rig.copy_to(f"SELECT range AS id, range::int AS part FROM range({partitions})")
        with rig.mount(table) as mount:
            for _ in range(20):
                run("cp", rows, mount / "inbox")
        runs: list[tuple[float, ...]] = []
        for _ in range(rig.runs):
            with rig.mount(table) as mount:
                directories = [mount / f"current/part={n}" for n in (7, 43)]
                runs.append(tuple(timed(run, "ls", "-l", it) for it in directories))
                check_same(len(os.listdir(directories[0])), 20)
        return medians(runs)

    (first, other), (few, _) = listings(5000), listings(50)
    yield Figure("First `ls -l` of a partition among 100,000 files", first, "among 1,000", few, 3)
    yield Figure("Then of another", other, "a second", 1, 1)


WORKLOADS = [
    small_commits,
    soak,
    written_bytes,
    busy_compaction,
    many_tables,
    many_snapshots,
    many_files,
]
