"""Spark with Delta 3.3 reads what tarnfs writes, takes turns with it, and races with it."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from xml.etree import ElementTree

import pyarrow.parquet as pq
import pytest
from harness.ledger import KINDS, Ledger, as_rows
from harness.readers import read_delta_with_duckdb, read_with_delta_rs, rows
from harness.tables import Table, csv

from engines import cases
from engines.servers import hdfs
from engines.spark import collect
from engines.worker import spark_worker, values

FEATURES = {
    "plain": {},
    "vectors": {"enableDeletionVectors": "true"},
    "everything": {
        "enableDeletionVectors": "true",
        "columnMapping.mode": "name",
        "enableInCommitTimestamps": "true",
        "checkpointPolicy": "v2",
        "enableChangeDataFeed": "true",
    },
}


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with spark_worker(tmp_path_factory.mktemp("spark"), "spark-delta") as worker:
        yield worker


def merge(spark, path, source):
    spark.sql(
        f"MERGE INTO delta.`{path}` t USING ({values(source)}) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    )


@pytest.mark.parametrize("kind", ["delta", "delta-cow"])
def test_three_readers_and_the_change_feed_agree_at_every_version(
    tarnfs, warehouse, tmp_path, spark, kind
):
    table = Table(tarnfs, warehouse / "t", *KINDS[kind], "--set", "delta.enableChangeDataFeed=true")
    inbox, ledger, versions = (
        tarnfs.mount(warehouse, "--no-maintenance") / "t/inbox",
        Ledger(1, moves_keys=True),
        {},
    )
    for step in range(1, 13):
        ledger.drop(inbox, tmp_path) if step % 5 else table("compact")
        versions[int(table.history()[-1]["id"])] = ledger.rows()
    replayed = rows([])
    for version, expected in versions.items():
        assert spark.read(table.location, {"versionAsOf": str(version)}) == expected
        assert rows(read_with_delta_rs(table.location, version)) == expected
        assert rows(read_delta_with_duckdb(table.location, version)) == expected
        feed = {
            "readChangeFeed": "true",
            "startingVersion": str(version),
            "endingVersion": str(version),
        }
        came, went = (
            spark.read(
                table.location,
                feed,
                f"SELECT id, part, ts, value FROM t WHERE _change_type IN {kinds}",
            )
            for kinds in [("insert", "update_postimage"), ("delete", "update_preimage")]
        )
        assert went <= replayed
        assert (replayed := replayed - went + came) == expected
    # A filter is answered from the files' statistics.
    assert spark.read(table.location, query="SELECT count(*) AS n, max(id) AS most FROM t") == rows(
        [{"n": len(ledger.live), "most": max(ledger.live)}]
    )


def streamed(spark, path):
    stream = spark.readStream.format("delta").option("startingVersion", 0).load(path)
    stream.writeStream.format("memory").queryName("streamed").trigger(
        availableNow=True
    ).start().awaitTermination()
    return collect(spark.table("streamed"))


def test_decimals_with_dictionaries_read_in_spark(tarnfs, warehouse, spark):
    expected = cases.repeated_decimals(tarnfs, [warehouse / "t"], "--format=delta")
    assert spark.read(warehouse / "t") == rows(expected)


def test_a_stream_gets_each_appended_row_once_across_a_compaction(tarnfs, warehouse, spark):
    table, appended = (
        Table(tarnfs, warehouse / "t", "--format", "delta"),
        [(key, "a", 1, "x") for key in range(4)],
    )
    for row in appended:
        table.put([row])
        table("compact")
    assert spark.call(streamed, table.location) == as_rows(appended)


@pytest.mark.parametrize("features", FEATURES)
def test_spark_and_tarnfs_take_turns_on_sparks_table(tarnfs, warehouse, tmp_path, spark, features):
    path, ledger = warehouse / "t", Ledger(2, moves_keys=True)
    properties = "".join(
        f", 'delta.{name}' = '{value}'" for name, value in FEATURES[features].items()
    )
    spark.sql(
        f"CREATE TABLE delta.`{path}` "
        "(id bigint NOT NULL, part string, ts bigint, value string) USING delta"
        f" PARTITIONED BY (part) TBLPROPERTIES ('delta.checkpointInterval' = '3' {properties})"
    )
    spark.sql(f"ALTER TABLE delta.`{path}` ADD CONSTRAINT fit CHECK (ts > 0 AND id < 1000)")
    tarnfs("adopt", path, "--key", "id", "--ordering", "ts", "--set", "tarnfs.grace=0s")
    mounted = tarnfs.mount(warehouse, "--no-maintenance", "--refresh", "0s") / "t"
    for turn in range(1, 7):
        ledger.drop(mounted / "inbox", tmp_path)
        merge(spark, path, ledger.upserts())
        ledger.drop(mounted / "inbox", tmp_path)
        if turn % 3 == 1:
            spark.sql(f"OPTIMIZE delta.`{path}`")
            spark.sql(f"VACUUM delta.`{path}` RETAIN 0 HOURS")
        elif turn % 3 == 2:
            tarnfs("compact", path)
            tarnfs("expire", path, "--older-than", "0s", "--retain-last", "1")
        assert spark.read(path) == rows(pq.read_table(mounted / "current.parquet")) == ledger.rows()
    assert "fit" in tarnfs.fails("put", path, "-", stdin="id,ts\n1000,1\n")
    assert json.loads(tarnfs("verify", path, "--json"))["problems"] == []


def test_spark_follows_renamed_columns_and_local_times(tarnfs, warehouse, spark):
    path = warehouse / "t"
    tarnfs(
        "create",
        path,
        "--format",
        "delta",
        "--columns",
        'id bigint, "Order Date" timestamp, gone int',
        "--key",
        "id",
    )
    tarnfs("put", path, "-", stdin="id,Order Date,gone\n1,2025-01-02 03:04:05,7\n")
    tarnfs("alter", path, "rename-column", "Order Date", "placed")
    tarnfs("alter", path, "drop-column", "gone")
    tarnfs("alter", path, "add-column", "gone", "string")
    found = spark.read(
        path, query="SELECT typeof(placed) AS kind, string(placed) AS placed, gone FROM t"
    )
    assert found == rows([{"kind": "timestamp_ntz", "placed": "2025-01-02 03:04:05", "gone": None}])


def test_spark_and_tarnfs_race_on_hdfs(tarnfs, tmp_path):
    """On a local disk Spark's own commit is not atomic, so the race is run where it is."""
    (home := tmp_path / "hdfs").mkdir()
    with hdfs(home) as cluster:
        tarnfs.env["HADOOP_CONF_DIR"] = str(cluster.home)
        table = Table(tarnfs, "hdfs://lake/wh/t", "--format", "delta")
        table.put([(key, "a", 0, "first") for key in range(2)])
        inbox = tarnfs.mount("hdfs://lake/wh") / "t/inbox"
        site = {
            f"spark.hadoop.{it.findtext('name')}": it.findtext("value")
            for it in ElementTree.parse(cluster.home / "hdfs-site.xml").getroot()
        }
        with spark_worker(tmp_path, "spark-delta", site) as spark, ThreadPoolExecutor() as pool:

            def retried(work, *arguments):
                while True:
                    try:
                        return work(*arguments)
                    except RuntimeError as error:
                        assert "concurrent" in str(error).lower()
                        conflicts.append(error)

            def theirs():
                for step in range(1, 7):
                    retried(
                        merge,
                        spark,
                        table.location,
                        [(0, "a", step, "spark"), (1000 + step, "a", step, "spark")],
                    )
                    retried(
                        spark.sql,
                        f"OPTIMIZE delta.`{table.location}`"
                        if step % 2
                        else f"VACUUM delta.`{table.location}` RETAIN 1 HOURS",
                    )

            conflicts, step = [], 0
            other = pool.submit(theirs)
            while not other.done():
                step += 1
                Path(inbox / f"{step}.csv").write_text(
                    csv([(1, "a", step, "ours"), (2000 + step, "a", step, "ours")])
                )
                # Spark starts again after each conflict, so it needs ever longer gaps to win.
                wait([other], timeout=0.5 * (1 + len(conflicts)))
            other.result()
            expected = [(0, "a", 6, "spark"), (1, "a", step, "ours")]
            expected += [(1000 + n, "a", n, "spark") for n in range(1, 7)] + [
                (2000 + n, "a", n, "ours") for n in range(1, step + 1)
            ]
            assert conflicts
            assert spark.read(table.location) == rows(table.records()) == as_rows(expected)
