"""Spark, with Hudi 0.12, 0.15 and 1.1, reads what tarnfs writes and takes turns with it.

TARNFS_ROUNDS sets how many turns each takes.
"""

import datetime
import decimal
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.ledger import Ledger, as_rows
from harness.readers import rows
from harness.tables import Table

from engines import cases
from engines.hudi_jobs import SERVICES, WRITE, as_created, check_snapshot, job
from engines.worker import spark_worker, values

ROUNDS = int(os.environ.get("TARNFS_ROUNDS", "50"))
# The table versions that each release writes, its own last.
VERSIONS = {"hudi-0.12": [5], "hudi-0": [6], "hudi-1": [6, 8, 9]}
TYPES = {"MERGE_ON_READ": "merge-on-read", "COPY_ON_WRITE": "copy-on-write"}
QUERY = "hoodie.datasource.query.type"


@pytest.fixture(scope="module", params=VERSIONS)
def spark(request, tmp_path_factory):
    # Its instants are ahead of UTC.
    with spark_worker(
        tmp_path_factory.mktemp("spark"), request.param, zone="Asia/Shanghai"
    ) as worker:
        yield worker


def created(tarnfs, location, version, mode="merge-on-read", **properties):
    return Table(
        tarnfs,
        location,
        "--format",
        "hudi",
        "--format-version",
        version,
        "--write-mode",
        mode,
        **properties,
    )


def completion_time(table, instant):
    """What a query names a commit by: from Hudi 1.0, the time at which it completed."""
    names = [file.name for file in Path(table.location).glob(f".hoodie/timeline/{instant}_*commit")]
    return names[0][18:35] if names else instant


@pytest.mark.parametrize("mode", TYPES.values())
def test_every_kind_of_query_gives_the_models_rows(tarnfs, tmp_path, spark, mode):
    for version in VERSIONS[spark.library]:
        table = created(tarnfs, tmp_path / f"v{version}/t", version, mode)
        path, ledger, history = Path(table.location), Ledger(version, moves_keys=True), []
        inbox = tarnfs.mount(path.parent, "--no-maintenance") / "t/inbox"
        for step in range(6):
            ledger.drop(inbox, tmp_path)
            history.append((table.history()[-1]["id"], dict(ledger.live)))
            if step == 2:
                table("compact")
        check_snapshot(spark, path, ledger.rows())
        for instant, live in history[1::2]:
            assert spark.read(path, {"as.of.instant": instant}) == as_rows(live.values()), version
        optimized = pq.read_table(inbox.parent / "read-optimized.parquet")
        assert spark.read(path, {QUERY: "read_optimized"}) == rows(optimized)

        (instant, before), (_, after) = history[3], history[-1]
        since = {
            QUERY: "incremental",
            "hoodie.datasource.read.begin.instanttime": completion_time(table, instant),
        }
        assert spark.read(path, since) == as_rows(
            row for key, row in after.items() if before.get(key) != row
        ), version

        table("rollback", history[1][0])
        check_snapshot(spark, path, as_rows(history[1][1].values()))
        table("alter", "drop-partition", "part=a")
        check_snapshot(spark, path, as_rows(row for row in history[1][1].values() if row[1] != "a"))


def take_turns(tarnfs, spark, path, options, rounds, ledger):
    inbox = tarnfs.mount(path.parent, "--no-maintenance", "--refresh", "0s") / path.name / "inbox"
    for turn in range(1, rounds + 1):
        ledger.drop(inbox, tarnfs.directory)
        if turn % 4 == 0:
            tarnfs("compact", path)
        if turn % 6 == 0:
            tarnfs("expire", path, "--older-than", "0s", "--retain-last", "3")
        if turn % 3:
            spark.write(path, values(ledger.upserts()), options)
        else:
            spark.write(path, values(ledger.deletes()), options | {f"{WRITE}.operation": "delete"})
        assert rows(pq.read_table(inbox.parent / "current.parquet")) == ledger.rows(), turn
        if turn % 5 == 0 or turn == rounds:
            ledger.drop(inbox, tarnfs.directory)
            check_snapshot(spark, path, ledger.rows())
    assert json.loads(tarnfs("verify", path, "--json"))["problems"] == []


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("table_type", TYPES)
def test_spark_and_tarnfs_take_turns_on_sparks_table(tarnfs, warehouse, spark, table_type):
    path, ledger = warehouse / "t", Ledger(1)
    options = (
        job(table_type) | SERVICES | {"hoodie.compact.inline": str(table_type == "MERGE_ON_READ")}
    )
    spark.write(path, values(ledger.upserts(20)), options)
    tarnfs(
        "adopt",
        path,
        "--lock",
        "sole",
        "--set",
        "tarnfs.grace=0s",
        "--set",
        "hoodie.keep.min.commits=4",
    )
    take_turns(
        tarnfs,
        spark,
        path,
        options,
        ROUNDS if table_type == "MERGE_ON_READ" else ROUNDS // 4,
        ledger,
    )
    assert "files" in (path / ".hoodie/hoodie.properties").read_text()

    # A long run of tarnfs alone compacts and archives the metadata table too.
    inbox = tarnfs.mount(warehouse, "--no-maintenance") / "t/inbox"
    for _ in range(25):
        ledger.drop(inbox, tarnfs.directory)
    tarnfs("compact", path)
    tarnfs("expire", path, "--older-than", "0s", "--retain-last", "2")
    assert len(list(path.glob(".hoodie/**/*commit"))) < 40
    check_snapshot(spark, path, ledger.rows())
    assert spark.call(archived_commits, str(path), spark.library) > 10
    take_turns(tarnfs, spark, path, options, 2, ledger)


def archived_commits(spark, path, library):
    """Has Hudi itself read the archive."""
    hudi, settings = spark._jvm.org.apache.hudi, spark._jsc.hadoopConfiguration()
    if library != "hudi-0.12":
        settings = hudi.hadoop.fs.HadoopFSUtils.getStorageConf(settings)
    table = hudi.common.table.HoodieTableMetaClient.builder().setConf(settings).setBasePath(path)
    return table.build().getArchivedTimeline().getCommitsTimeline().countInstants()


def test_spark_writes_a_table_that_tarnfs_created_with_its_bloom_index(tarnfs, warehouse, spark):
    for version in VERSIONS[spark.library]:
        table, ledger = created(tarnfs, warehouse / f"v{version}/t", version), Ledger(2, keys=3000)
        table.put(ledger.upserts(2500))
        options = as_created(job(index__type="BLOOM"), version)
        spark.write(table.location, values(ledger.upserts(300)), options)
        take_turns(tarnfs, spark, Path(table.location), options, 2, ledger)
        assert (
            f"hoodie.table.version={version}"
            in Path(table.location, ".hoodie/hoodie.properties").read_text()
        )


def test_spark_runs_a_compaction_that_tarnfs_scheduled_and_keeps_its_tag(tarnfs, warehouse, spark):
    version, ledger = VERSIONS[spark.library][-1], Ledger(3)
    table = created(tarnfs, warehouse / "t", version)
    for _ in range(2):
        table.put(ledger.upserts(30))
    table("tag", "kept")
    kept, instant = ledger.rows(), table("compact", "--schedule")["instant"]
    table.put(ledger.upserts())
    eager = job(
        compact__inline="true",
        compact__inline__max__delta__commits="1",
        cleaner__commits__retained="1",
    )
    for _ in range(3):
        spark.write(table.location, values(ledger.upserts()), as_created(eager, version))
    assert list(warehouse.glob(f"t/.hoodie/**/{instant}*.commit")) and list(
        warehouse.glob("t/.hoodie/**/*.clean")
    )
    assert rows(table.records()) == ledger.rows()
    assert rows(table.records("--snapshot", "kept")) == kept


LAYOUTS = {
    "buckets": {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": "3"},
    "composite": {
        f"{WRITE}.recordkey.field": "id,part",
        f"{WRITE}.keygenerator.class": "org.apache.hudi.keygen.ComplexKeyGenerator",
    },
    "unpartitioned": {
        f"{WRITE}.partitionpath.field": "",
        f"{WRITE}.keygenerator.class": "org.apache.hudi.keygen.NonpartitionedKeyGenerator",
    },
    "times": {
        f"{WRITE}.partitionpath.field": "id",
        f"{WRITE}.keygenerator.class": "org.apache.hudi.keygen.TimestampBasedKeyGenerator",
        "hoodie.deltastreamer.keygen.timebased.timestamp.type": "SCALAR",
        "hoodie.deltastreamer.keygen.timebased.timestamp.scalar.time.unit": "days",
        "hoodie.deltastreamer.keygen.timebased.output.dateformat": "yyyyMM",
        "hoodie.deltastreamer.keygen.timebased.timezone": "GMT-5:00",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_keys_paths_and_buckets_are_spelled_as_spark_spells_them(tarnfs, warehouse, spark, layout):
    path, ledger, options = warehouse / "t", Ledger(4), job() | LAYOUTS[layout]
    spark.write(path, values(ledger.upserts(4)), options)
    settings = (
        f"--set={name.replace('deltastreamer.', '')}={value}"
        for name, value in LAYOUTS[layout].items()
        if not name.startswith(WRITE)
    )
    tarnfs("adopt", path, "--lock", "sole", *settings)
    inbox = tarnfs.mount(warehouse, "--no-maintenance") / "t/inbox"
    for _ in range(4):
        ledger.drop(inbox, tarnfs.directory)
    tarnfs("compact", path)
    # Spark now updates every key, and would add a second row for any that it did not find.
    spark.write(path, values(ledger.upserts(40)), options)
    ledger.drop(inbox, tarnfs.directory)
    assert rows(pq.read_table(inbox.parent / "current.parquet")) == ledger.rows()
    found = spark.read(path, query="SELECT ts, value FROM t")
    assert found == rows({"ts": row[2], "value": row[3]} for row in ledger.live.values())


@pytest.mark.parametrize("table_type", TYPES)
def test_decimals_with_dictionaries_read_in_spark_and_survive_its_upsert(
    tarnfs, warehouse, spark, table_type
):
    path, version = warehouse / "t", VERSIONS[spark.library][-1]
    flags = ["--format=hudi", f"--format-version={version}", f"--write-mode={TYPES[table_type]}"]
    expected = cases.repeated_decimals(tarnfs, [path], *flags, "--ordering=id")
    columns = ", ".join(expected.column_names)
    assert spark.read(path, query=f"SELECT {columns} FROM t") == rows(expected)
    options = job(table_type) | LAYOUTS["unpartitioned"] | {f"{WRITE}.precombine.field": "id"}
    spark.write(path, f"SELECT {columns} FROM t WHERE id = 2", as_created(options, version))
    assert spark.read(path, query=f"SELECT {columns} FROM t") == rows(expected)


def test_every_type_and_a_new_column_read_in_spark_and_survive_its_compaction(
    tarnfs, warehouse, spark
):
    columns = {
        "ts": [1, 1],
        "flag": pa.array([True, None]),
        "real": pa.array([1.5, None], pa.float32()),
        "price": pa.array([decimal.Decimal("-12.34"), None], pa.decimal128(9, 2)),
        "huge": pa.array([decimal.Decimal("9" * 28), None], pa.decimal128(38, 10)),
        "day": pa.array([datetime.date(1969, 1, 1), None]),
        "bytes": pa.array([b"\0\xff", None]),
        "tags": pa.array([["é北😀", "b"], []]),
        "scores": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
        "place": pa.array([{"city": "x", "costs": [decimal.Decimal("1.5")]}, None]),
    }
    path, version = warehouse / "t", VERSIONS[spark.library][-1]
    for name, ids in [("first", [1, 2]), ("second", [2, 1])]:
        pq.write_table(pa.table({"id": ids, **columns}), tarnfs.directory / f"{name}.parquet")
    tarnfs(
        "create",
        path,
        "--like",
        "first.parquet",
        "--key",
        "id",
        "--ordering",
        "ts",
        "--format",
        "hudi",
        "--format-version",
        version,
    )
    tarnfs("put", path, "first.parquet")
    tarnfs("put", path, "second.parquet")
    tarnfs("alter", path, "add-column", "moment", "timestamptz")
    tarnfs("put", path, "-", stdin="id,ts,moment\n1,2,2025-01-02T03:04:05.678901Z\n")
    expected = pq.read_table(tarnfs.mount(warehouse, "--no-maintenance") / "t/current.parquet")
    others = ", ".join(["id", *columns])
    query = f"SELECT {others}, unix_micros(moment) AS moment FROM t"
    assert spark.read(path, query=query) == rows(
        expected.set_column(len(columns) + 1, "moment", expected["moment"].cast(pa.int64()))
    )

    unpartitioned = (
        job(compact__inline="true", compact__inline__max__delta__commits="1")
        | LAYOUTS["unpartitioned"]
    )
    spark.write(
        path, f"SELECT {others}, moment FROM t WHERE id = 2", as_created(unpartitioned, version)
    )
    assert list(path.glob(".hoodie/**/*.compaction.requested"))
    assert rows(
        pq.read_table(tarnfs.mount(warehouse, "--no-maintenance") / "t/current.parquet")
    ) == rows(expected)
