"""Tables in a real Hive Metastore, beside Spark's Iceberg, Hudi and Delta writers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from harness.product import wait_for
from harness.readers import read_views, rows

from engines.orders import meanwhile
from engines.spark import collect, iceberg_catalog, session
from engines.test_rest import TestCatalog

__all__ = ["TestCatalog"]


@pytest.fixture
def catalog(metastore, warehouse):
    return metastore, warehouse, b"alter_table"


@pytest.fixture(scope="module")
def spark(tmp_path_factory, metastore):
    settings = iceberg_catalog("hive", metastore) | {
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.hadoop.hive.metastore.uris": metastore,
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    }
    libraries = ["spark-iceberg", "spark-delta", "hudi-0"]
    with session(tmp_path_factory.mktemp("spark"), libraries, settings) as spark:
        yield spark


@contextmanager
def locked(spark, metastore, database, table, agent):
    """Holds a table's lock through Hive's own client. Gives a function that counts its locks."""
    hive = spark._jvm.org.apache.hadoop.hive
    api = hive.metastore.api
    configuration = hive.conf.HiveConf()
    configuration.set("hive.metastore.uris", metastore)
    client = hive.metastore.HiveMetaStoreClient(configuration)
    component = api.LockComponent(api.LockType.EXCLUSIVE, api.LockLevel.TABLE, database)
    component.setTablename(table)
    request = api.LockRequest([component], "someone", "somewhere")
    request.setAgentInfo(agent)
    lock = client.lock(request).getLockid()

    def ids():
        return [held.getLockid() for held in client.showLocks(api.ShowLocksRequest()).getLocks()]

    try:
        yield lambda: len(ids())
    finally:
        if lock in ids():
            client.unlock(lock)


def test_icebergs_own_catalog_and_tarnfs_race_on_a_table(tarnfs, warehouse, metastore, spark):
    spark.sql(f"CREATE DATABASE theirs LOCATION 'file:{warehouse}/theirs'")
    retries = (
        "TBLPROPERTIES ('commit.retry.num-retries' = '200', 'commit.retry.max-wait-ms' = '200')"
    )
    spark.sql(f"CREATE TABLE lake.theirs.t (writer string, n int) USING iceberg {retries}")
    table = tarnfs.mount(warehouse, "--catalog", metastore, "--refresh", "0s") / "theirs/t"
    dropped = []

    def drop(step):
        (table / "inbox/a.csv").write_text(f"writer,n\ntarnfs,{step}\n")
        dropped.append({"writer": "tarnfs", "n": step})
        # Spark takes longer to commit than a drop does, so it needs a gap to win in.
        time.sleep(step % 4 / 4)

    with meanwhile(drop):
        for n in range(8):
            spark.sql(f"INSERT INTO lake.theirs.t VALUES ('spark', {n})")
    expected = rows([*dropped, *({"writer": "spark", "n": n} for n in range(8))])
    assert collect(spark.table("lake.theirs.t")) == expected
    assert rows(read_views(table / "current")) == expected


def test_a_commit_waits_for_another_engines_lock(tarnfs, warehouse, metastore, spark):
    target = ["locks.t", "--catalog", metastore, "--warehouse", warehouse]
    tarnfs("create", *target, "--columns", "n int")
    with ThreadPoolExecutor(1) as pool:
        with locked(spark, metastore, "locks", "t", "Iceberg-1") as count:
            put = pool.submit(tarnfs, "put", *target, "-", stdin="n\n1\n")
            wait_for(lambda: count() == 2, "tarnfs to queue for the lock")
            assert not wait([put], timeout=3).done
            assert spark.table("lake.locks.t").count() == 0
        put.result()
    assert spark.table("lake.locks.t").count() == 1
    assert count() == 0


def test_a_killed_tarnfs_does_not_hold_its_lock_for_good(tarnfs, warehouse, metastore, spark):
    """Takes two minutes, which is how long a lock must go unrenewed."""
    target = ["abandoned.t", "--catalog", metastore, "--warehouse", warehouse]
    tarnfs("create", *target, "--columns", "n int")
    with locked(spark, metastore, "abandoned", "t", "tarnfs-killed") as count:
        tarnfs("put", *target, "-", stdin="n\n1\n")
        assert count() == 0


def test_hudi_and_delta_tables_mount_and_plain_ones_do_not(tarnfs, warehouse, metastore, spark):
    spark.sql(f"CREATE DATABASE mixed LOCATION 'file:{warehouse}/mixed'")
    spark.sql("CREATE TABLE mixed.plain (n int) USING parquet")
    first = spark.sql("SELECT * FROM VALUES (1, 'a'), (2, 'b') AS t(id, v)")
    second = spark.sql("SELECT 2 AS id, 'new' AS v")
    first.write.format("delta").option("path", f"{warehouse}/d").saveAsTable("mixed.delta")
    spark.sql("UPDATE mixed.delta SET v = 'new' WHERE id = 2")
    hudi = {
        "hoodie.table.name": "hudi",
        "hoodie.metadata.enable": "false",
        "hoodie.embed.timeline.server": "false",
        "hoodie.datasource.write.table.type": "MERGE_ON_READ",
        "hoodie.datasource.write.recordkey.field": "id",
        "hoodie.datasource.write.precombine.field": "v",
        "hoodie.datasource.hive_sync.enable": "true",
        "hoodie.datasource.hive_sync.mode": "hms",
        "hoodie.datasource.hive_sync.metastore.uris": metastore,
        "hoodie.datasource.hive_sync.database": "mixed",
        "hoodie.datasource.hive_sync.table": "hudi",
    }
    for frame in (first, second):
        frame.write.format("hudi").options(**hudi).mode("append").save(f"{warehouse}/h")

    database = tarnfs.mount(warehouse, "--catalog", metastore) / "mixed"
    names = set(os.listdir(database))
    assert {"delta", "hudi_rt"} <= names and "plain" not in names
    assert not (database / "plain").exists() and not (database / "DELTA").exists()
    for name in names:
        found = rows(read_views(database / name / "current"))
        assert found == rows([{"id": 1, "v": "a"}, {"id": 2, "v": "new"}]), name


def test_a_delta_table_that_is_moved_or_dropped_is_followed(tarnfs, warehouse, metastore, spark):
    spark.sql(f"CREATE DATABASE moved LOCATION 'file:{warehouse}/moved'")
    table = tarnfs.mount(warehouse, "--catalog", metastore, "--refresh", "0s") / "moved/t"
    for name in ("blue", "green"):
        write_deltalake(warehouse / name, pa.table({"name": [name]}))
        spark.sql("DROP TABLE IF EXISTS moved.t")
        spark.sql(f"CREATE TABLE moved.t USING delta LOCATION 'file:{warehouse}/{name}'")
        assert (table / "current.csv").read_text().split() == ["name", name]
    spark.sql("DROP TABLE moved.t")
    assert not (table / "current").exists()
