"""Loading, upserting and compacting lineitem. A drop is timed until `cp` returns."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from harness import lineitem
from harness.readers import quoted

from bench.rig import Figure, Rig, check_same, medians, run, stored, timed, timed_alone, views

SAME_KEY = "t.l_orderkey = d.l_orderkey AND t.l_linenumber = d.l_linenumber"


def attach_ducklake(rig: Rig, codec: str = "snappy") -> None:
    """Makes `lake` a new DuckLake."""
    catalog, data = quoted(f"ducklake:{rig.new_path('.ducklake')}"), quoted(rig.new_path())
    rig.sql.execute(f"DETACH DATABASE IF EXISTS lake; ATTACH {catalog} AS lake (DATA_PATH {data})")
    rig.sql.execute(f"CALL lake.set_option('parquet_compression', {quoted(codec)})")


def load(rig: Rig) -> Iterator[Figure]:
    described = rig.sql.sql(f"DESCRIBE FROM {quoted(rig.source())}").fetchall()
    types = ", ".join(f"{quoted(column[0])}: {quoted(column[1])}" for column in described)
    text = rig.copy_to(f"FROM {quoted(rig.source())}", ".csv")
    for form, file, reader in [
        ("Parquet", rig.source(), quoted(rig.source())),
        ("CSV", text, f"read_csv({quoted(text)}, columns = {{{types}}}, header = true)"),
    ]:
        runs: list[tuple[float, ...]] = []
        for _ in range(rig.runs):
            rig.create(table := rig.new_path())
            with rig.mount(table) as mount:
                seconds = [timed_alone(run, "cp", file, mount / "inbox")]
            for codec in ("zstd", "snappy"):
                attach_ducklake(rig, codec)
                seconds.append(
                    timed_alone(rig.sql.execute, f"CREATE TABLE lake.t AS FROM {reader}")
                )
            runs.append(tuple(seconds))
            check_same(rig.fingerprint(stored(table)), rig.fingerprint("lake.t"))
        ours, zstd, snappy = medians(runs)
        yield Figure(f"First load from {form}", ours, "DuckLake, zstd", zstd, 0.8)
        yield Figure(f"First load from {form}", ours, "DuckLake, Snappy", snappy, None)


def upsert_seconds(rig: Rig, scale: float, batches: list[Path]) -> tuple[float, Path]:
    """The median time of an upsert, and the table after all of them."""
    rig.create(table := rig.new_path())
    with rig.mount(table) as mount:
        run("cp", rig.source(scale), mount / "inbox")
        [seconds] = medians([(timed(run, "cp", batch, mount / "inbox"),) for batch in batches])
    return seconds, table


def upsert(rig: Rig) -> Iterator[Figure]:
    batches = [rig.changed_rows(10_000) for _ in range(rig.runs)]
    ours, table = upsert_seconds(rig, rig.scale, batches)
    firsts: list[tuple[float, ...]] = []
    for batch in batches:
        with rig.mount(table) as mount:
            firsts.append((timed(run, "cp", batch, mount / "inbox"),))
    attach_ducklake(rig)
    rig.sql.execute(f"CREATE TABLE lake.t AS FROM {quoted(rig.source())}")
    merge = f"""MERGE INTO lake.t t USING {{}} d ON {SAME_KEY}
        WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT"""
    [theirs] = medians([(timed(rig.sql.execute, merge.format(quoted(b))),) for b in batches])
    check_same(rig.fingerprint(stored(table)), rig.fingerprint("lake.t"))
    work = "Upsert 10,000 random rows"
    yield Figure(work, ours, "DuckLake `MERGE`", theirs, 0.1)
    [first] = medians(firsts)
    yield Figure(
        "The first on a fresh mount, with no index", first, "DuckLake `MERGE`", theirs, 1.0
    )
    if rig.scale > 1:
        small, _ = upsert_seconds(rig, 1, [rig.changed_rows(10_000, 1) for _ in batches])
        yield Figure(work, ours, "tarnfs at scale 1", small, 2)


def compact(rig: Rig) -> Iterator[Figure]:
    runs: list[tuple[float, ...]] = []
    for _ in range(rig.runs):
        rig.load_updated(table := rig.new_path())
        output = rig.new_path(".parquet")
        rewrite = f"COPY (FROM {stored(table)}) TO {quoted(output)} (COMPRESSION zstd)"
        theirs = timed_alone(rig.sql.execute, rewrite)
        runs.append((timed_alone(rig.tarnfs, "compact", table), theirs))
        check_same(rig.fingerprint(stored(table)), rig.fingerprint(quoted(output)))
        shutil.rmtree(table)
        output.unlink()
    ours, theirs = medians(runs)
    yield Figure("Compaction", ours, "DuckDB `COPY`, zstd", theirs, 0.6)


def large_drops(rig: Rig) -> Iterator[Figure]:
    # Two thirds of scale 10 is 5.2 GB as CSV. Scrambled keys make it sort on disk.
    scrambled = "SELECT * REPLACE (l_orderkey * 7919 % 100000007 AS l_orderkey) FROM"
    for work, query, suffix, flags in [
        ("a 5 GB CSV", f"{scrambled} {quoted(rig.source(10))} WHERE l_orderkey < 4e7", ".csv", []),
        (
            "a drop across 2,526 partitions",
            f"FROM {quoted(rig.source(1))}",
            ".parquet",
            ["--partition-by", "l_shipdate"],
        ),
    ]:
        rig.create(table := rig.new_path(), *flags)
        with rig.mount(table) as mount:
            run("cp", rig.copy_to(query, suffix), mount / "inbox")
            peak = mount.memory() / 2**20
            ours = rig.sql.sql(lineitem.fingerprint(views(mount / "current"))).fetchall()
        check_same(ours, rig.fingerprint(f"({query})"))
        yield Figure(f"Memory to commit {work}", peak, "`--memory-limit`", 1024, 1.0, "MiB")


WORKLOADS = [load, upsert, compact, large_drops]
