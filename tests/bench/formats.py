"""Scans, upserts and compaction of Hudi and Delta tables, beside each format's usual engines."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
from engines.hudi_jobs import WRITE
from engines.worker import Spark, spark_worker
from harness import lineitem
from harness.readers import connect, quoted
from hudi import HudiReadOptions, HudiTable

from bench.growth import count, small_drop, small_table
from bench.rig import Figure, Rig, check_same, medians, run, timed, timed_alone, views
from bench.writes import SAME_KEY

MODES = ["merge-on-read", "copy-on-write"]
WORK = "Upsert 10,000 random rows"


def upserted(
    rig: Rig, batches: list[Path], *flags: str, scale: float | None = None
) -> tuple[Path, float, object]:
    """A table after some upserts, their median time, and its fingerprint."""
    rig.create(table := rig.new_path(), *flags)
    with rig.mount(table) as mount:
        run("cp", rig.source(scale), mount / "inbox")
        seconds = statistics.median(
            timed_alone(run, "cp", batch, mount / "inbox") for batch in batches
        )
        return table, seconds, rig.fingerprint(views(mount / "current"))


def upsert_delta(rig: Rig) -> Iterator[Figure]:
    def merge(batch: Path) -> None:
        merger = deltalake.DeltaTable(table).merge(
            pq.read_table(batch), SAME_KEY, source_alias="d", target_alias="t"
        )
        merger.when_matched_update_all().when_not_matched_insert_all().execute()

    batches, table = [rig.changed_rows(10_000) for _ in range(rig.runs)], rig.new_path()
    deltalake.write_deltalake(table, rig.sql.sql(f"FROM {quoted(rig.source())}").to_arrow_reader())
    theirs = statistics.median(timed_alone(merge, batch) for batch in batches)
    expected = rig.fingerprint(f"read_parquet({deltalake.DeltaTable(table).file_uris()})")
    for mode, target in zip(MODES, [0.05, 0.7], strict=True):
        _, ours, rows = upserted(rig, batches, "--format", "delta", "--write-mode", mode)
        check_same(rows, expected)
        yield Figure(f"{WORK}, Delta {mode}", ours, "delta-rs `merge`", theirs, target)


def scan_delta(rig: Rig) -> Iterator[Figure]:
    def by_delta_rs() -> object:
        query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(table))
        return fingerprint_of(
            rig, pa.RecordBatchReader.from_stream(query.execute("SELECT * FROM t"))
        )

    def by_duckdb() -> object:
        return sql.sql(lineitem.fingerprint(f"delta_scan({quoted(table)})")).fetchall()

    rig.load_updated(table := rig.new_path(), "--format", "delta")
    with rig.mount(table) as mount, connect("delta") as sql:
        readers = [lambda: rig.fingerprint(views(mount / "current")), by_duckdb, by_delta_rs]
        rows, *others = (read() for read in readers)
        check_same([rows, rows], others)
        ours, *theirs = medians([tuple(map(timed, readers)) for _ in range(rig.runs)])
    fastest, peer = min(zip(theirs, ["DuckDB `delta_scan`", "delta-rs"], strict=True))
    yield Figure(
        "Hash every column of Delta with deletion vectors, again", ours, peer, fastest, 0.8
    )


def scan_hudi(rig: Rig) -> Iterator[Figure]:
    """Spark hashes in its own way, so only its count is compared. Its first scan is not timed.

    It is the slower peer, and takes minutes a scan on a larger table, so it runs up to scale 1.
    """

    def by_hudi_rs() -> object:
        batches = iter(HudiTable(str(table)).read_stream(HudiReadOptions(projection=names)))
        first = next(batches)
        rows = pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], batches))
        return fingerprint_of(rig, rows)

    def by_spark() -> object:
        query = f"SELECT count(*) AS n, bit_xor(xxhash64({', '.join(names)})) AS hash FROM t"
        [row] = spark.read(table, query=query)
        return dict(row)["n"]

    def fresh() -> float:
        with rig.mount(table) as mount:
            seconds = timed(rig.fingerprint, views(mount / "current"))
            check_same(rig.fingerprint(views(mount / "current")), expected)
            return seconds

    rig.load_updated(table := rig.new_path(), "--format", "hudi")
    names = pq.read_schema(rig.source()).names
    expected = by_hudi_rs()
    with ExitStack() as servers:
        peers = {"hudi-rs": by_hudi_rs}
        if rig.scale <= 1:
            spark = servers.enter_context(tuned_spark(rig))
            check_same(by_spark(), pq.read_metadata(rig.source()).num_rows)
            peers["Spark, Hudi 1.1"] = by_spark
        runs = [(fresh(), *map(timed, peers.values())) for _ in range(rig.runs)]
    ours, *theirs = medians(runs)
    fastest, peer = min(zip(theirs, peers, strict=True))
    yield Figure("Hash every column of Hudi with logs, fresh mount", ours, peer, fastest, 0.5)


def fingerprint_of(rig: Rig, rows: pa.RecordBatchReader) -> object:
    rig.sql.register("peer", rows)
    try:
        return rig.fingerprint("peer")
    finally:
        rig.sql.unregister("peer")


def tuned_spark(rig: Rig) -> AbstractContextManager[Spark]:
    """Unlike the tests' sessions, this one has the optimising compiler and both cores."""
    (home := rig.new_path()).mkdir()
    settings = {
        "spark.driver.memory": "8g",
        "spark.driver.extraJavaOptions": f"-Dderby.system.home={home}",
        "spark.sql.shuffle.partitions": "2",
        "spark.default.parallelism": "2",
    }
    return spark_worker(home, "hudi-1", settings)


def upsert_hudi(rig: Rig) -> Iterator[Figure]:
    """Spark's first upsert is not timed, so that its JVM is warm."""
    batches = [rig.changed_rows(10_000) for _ in range(rig.runs + 1)]
    with tuned_spark(rig) as spark:
        for mode, target in zip(MODES, [0.05, 0.33], strict=True):
            table = rig.new_path()
            options = {
                "hoodie.table.name": "t",
                "hoodie.embed.timeline.server": "false",
                "hoodie.compact.inline": "false",
                f"{WRITE}.table.type": mode.upper().replace("-", "_"),
                f"{WRITE}.recordkey.field": lineitem.KEY,
            }
            spark.write(
                table,
                f"SELECT * FROM parquet.`{rig.source()}`",
                options | {f"{WRITE}.operation": "bulk_insert"},
            )
            times = [
                timed_alone(
                    spark.write,
                    table,
                    f"SELECT * FROM parquet.`{batch}`",
                    options | {f"{WRITE}.operation": "upsert"},
                )
                for batch in batches
            ]
            own, ours, rows = upserted(
                rig, batches, "--format", "hudi", "--format-version", "9", "--write-mode", mode
            )
            yield Figure(
                f"{WORK}, Hudi {mode}",
                ours,
                "Spark, Hudi 1.1",
                statistics.median(times[1:]),
                target,
            )
            if mode == "merge-on-read":
                every_log = "hoodie.compact.inline.max.delta.commits=1"
                theirs = timed_alone(
                    spark.sql,
                    f"CALL run_compaction(op => 'scheduleandexecute', "
                    f"path => '{table}', options => '{every_log}')",
                )
                # One commit is the bulk insert, and the other is the compaction.
                check_same(len(list(table.glob(".hoodie/timeline/*_*.commit"))), 2)
                yield Figure(
                    "Compaction, Hudi",
                    timed_alone(rig.tarnfs, "compact", own),
                    "Spark, Hudi 1.1",
                    theirs,
                    0.33,
                )
            with rig.mount(table) as mount:
                check_same(rows, rig.fingerprint(views(mount / "current")))


def hudi_by_size(rig: Rig) -> Iterator[Figure]:
    """For sizes at which Spark would take hours, the yardstick is a tenth of the table."""

    def seconds(scale: float) -> list[float]:
        batches = [rig.changed_rows(10_000, scale) for _ in range(rig.runs)]
        flags = ("--format", "hudi", "--format-version", "9", "--write-mode")
        (logged, logging, rows), (_, copying, copied_rows) = (
            upserted(rig, batches, *flags, mode, scale=scale) for mode in MODES
        )
        check_same(rows, copied_rows)
        return [logging, copying, timed_alone(rig.tarnfs, "compact", logged)]

    works = [*(f"{WORK}, Hudi {mode}" for mode in MODES), "Compaction, Hudi"]
    for work, whole, tenth in zip(works, seconds(rig.scale), seconds(rig.scale / 10), strict=True):
        yield Figure(work, whole, "a tenth of the table", tenth, None)


def small_commits_by_format(rig: Rig) -> Iterator[Figure]:
    for name, target in [("Hudi", 2), ("Delta", None)]:
        with rig.mount(small_table(rig, "--format", name.lower()), maintenance=True) as mount:
            seconds = [small_drop(mount, number) for number in range(1005)]
            check_same(count(rig, mount), 1006 * 5)
        tenth, thousandth = statistics.median(seconds[5:15]), statistics.median(seconds[995:])
        yield Figure(f"The thousandth small commit, {name}", thousandth, "the tenth", tenth, target)


WORKLOADS = [
    scan_delta,
    scan_hudi,
    upsert_delta,
    upsert_hudi,
    hudi_by_size,
    small_commits_by_format,
]
