"""Tables in a real Hive Metastore, beside Spark's Iceberg, Hudi and Delta writers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from harness.product import wait_for
from harness.readers import read_views, rows

from engines import databases, servers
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


def hive_client(spark, metastore):
    """Hive's own client, in Spark's JVM."""
    hive = spark._jvm.org.apache.hadoop.hive
    configuration = hive.conf.HiveConf()
    configuration.set("hive.metastore.uris", metastore)
    return hive.metastore.HiveMetaStoreClient(configuration)


@contextmanager
def locked(spark, metastore, database, table, agent):
    """Holds a table's lock through Hive's own client. Gives a function that counts its locks."""
    api, client = spark._jvm.org.apache.hadoop.hive.metastore.api, hive_client(spark, metastore)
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


def test_spark_finds_a_delta_table_that_tarnfs_created(tarnfs, warehouse, metastore, spark):
    target = ["ours.delta", "--catalog", metastore, "--warehouse", warehouse]
    tarnfs("create", *target, "--format=delta", "--columns=id int, p string", "--partition-by=p")
    tarnfs("put", *target, "-", stdin="id,p\n1,a\n")
    tarnfs("alter", *target, "add-column", "v", "string")
    spark.sql("INSERT INTO ours.delta VALUES (2, 'b', 'new')")
    expected = rows([{"id": 1, "p": "a", "v": None}, {"id": 2, "p": "b", "v": "new"}])
    assert collect(spark.table("ours.delta")) == expected
    table = tarnfs.mount(warehouse, "--catalog", metastore) / "ours/delta"
    assert rows(read_views(table / "current")) == expected


def test_a_hudi_table_is_registered_as_hive_sync_would(tarnfs, warehouse, metastore, spark):
    target = ["registered.t", "--catalog", metastore, "--warehouse", warehouse]
    shape = ["--columns=id int, v string, p string", "--key=id", "--partition-by=p"]
    tarnfs("create", *target, "--format=hudi", *shape)
    inbox = (
        tarnfs.mount(warehouse, "--catalog", metastore, "--no-maintenance") / "registered/t/inbox"
    )
    (inbox / "1.csv").write_text("id,v,p\n1,old,a\n")
    tarnfs("alter", *target, "add-column", "n", "int")
    (inbox / "2.csv").write_text("id,v,p,n\n1,new,a,1\n2,new,b/c,2\n")

    client = hive_client(spark, metastore)
    for name, first in [("t_ro", ("old", None)), ("t_rt", ("new", 1)), ("t", ("new", 1))]:
        wait_for(
            lambda name=name: len(client.listPartitionNames("registered", name, -1)) == 2, name
        )
        found = spark.sql(f"SELECT v, n, p FROM registered.{name} ORDER BY id").collect()
        assert list(map(tuple, found)) == [(*first, "a"), ("new", 2, "b/c")], name
        assert list(comments(client.getTable("registered", name)))[-3:] == ["id", "v", "n"]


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


def test_spark_reads_tables_under_the_names_that_tarnfs_gave(tarnfs, warehouse, metastore, spark):
    flags = ["--catalog", metastore, "--warehouse", warehouse]
    spark.sql(f"CREATE DATABASE named LOCATION 'file:{warehouse}/named'")
    spark.sql("CREATE TABLE lake.named.iceberg USING iceberg AS SELECT 1 AS id")
    # Hive would move this one with its name, since Spark makes it a managed table.
    spark.sql("CREATE TABLE named.delta USING delta AS SELECT 1 AS id")
    tarnfs("create", "named.hudi", *flags, "--format=hudi", "--columns=id int", "--key=id")
    tarnfs("put", "named.hudi", *flags, "-", stdin="id\n1\n")
    for form in ("iceberg", "delta", "hudi"):
        tarnfs("rename", f"named.{form}", f"renamed.new_{form}", *flags)
    assert sorted(os.listdir(warehouse / "named")) == ["delta", "hudi", "iceberg"]
    names = ["renamed.new_delta", "renamed.new_hudi_rt", "renamed.new_hudi_ro"]
    for name in ["lake.renamed.new_iceberg", *names]:
        assert collect(spark.table(name).select("id")) == rows([{"id": 1}]), name


ACCURATE = "COLUMN_STATS_ACCURATE"


def as_analyzed(spark, record):
    """Gives a table or partition the parameters that Hive's ANALYZE sets, and the context in which
    the metastore keeps them."""
    record.putToParameters(ACCURATE, '{"BASIC_STATS":"true"}')
    record.putToParameters("numRows", "1")
    context = spark._jvm.org.apache.hadoop.hive.metastore.api.EnvironmentContext()
    context.putToProperties("DO_NOT_UPDATE_STATS", "true")
    return record, context


def comments(table):
    return {column.getName(): column.getComment() for column in table.getSd().getCols()}


def test_a_commit_keeps_comments_and_outdates_statistics(tarnfs, warehouse, metastore, spark):
    spark.sql(f"CREATE DATABASE noted LOCATION 'file:{warehouse}/noted'")
    spark.sql("CREATE TABLE lake.noted.t (n int COMMENT 'how many', v string) USING iceberg")
    client = hive_client(spark, metastore)
    table = client.getTable("noted", "t")
    table.getSd().getCols()[1].setComment("only in the metastore")
    client.alter_table_with_environmentContext("noted", "t", *as_analyzed(spark, table))
    assert ACCURATE in client.getTable("noted", "t").getParameters()

    target = ["noted.t", "--catalog", metastore, "--warehouse", warehouse]
    tarnfs("put", *target, "-", stdin="n,v\n1,a\n2,b\n")
    tarnfs("alter", *target, "rename-column", "v", "w")
    table = client.getTable("noted", "t")
    assert comments(table) == {"n": "how many", "w": "only in the metastore"}
    assert ACCURATE not in table.getParameters() and table.getParameters()["numRows"] == "2"


def test_hive_sync_keeps_comments_and_outdates_statistics(tarnfs, warehouse, metastore, spark):
    tarnfs("create", stored := warehouse / "noted/t", "--columns=n int, p int", "--partition-by=p")
    tarnfs("put", stored, "-", stdin="n,p\n1,1\n1,2\n")
    mount = tarnfs.mount(warehouse, "--hive-sync", metastore, "--no-maintenance")
    client, name = hive_client(spark, metastore), ("tarnfs_noted", "t")
    wait_for(lambda: client.tableExists(*name), "the table to be registered")
    # Once a later partition is there, the first pass is over.
    (mount / "noted/t/inbox/a.csv").write_text("n,p\n1,3\n")
    wait_for(lambda: len(client.listPartitionNames(*name, -1)) == 3, "the new partition")
    table = client.getTable(*name)
    table.getSd().getCols()[0].setComment("how many")
    client.alter_table_with_environmentContext(*name, *as_analyzed(spark, table))
    for partition in ("p=1", "p=2"):
        client.alter_partition(*name, *as_analyzed(spark, client.getPartition(*name, partition)))

    def is_accurate(partition):
        return ACCURATE in client.getPartition(*name, partition).getParameters()

    assert is_accurate("p=1")
    (mount / "noted/t/inbox/b.csv").write_text("n,p\n2,1\n")
    wait_for(lambda: not is_accurate("p=1"), "the changed partition to lose its statistics")
    assert is_accurate("p=2") and ACCURATE not in client.getTable(*name).getParameters()
    tarnfs("alter", mount / "noted/t", "add-column", "extra", "int")
    wait_for(lambda: len(comments(client.getTable(*name))) == 2, "the new column")
    assert comments(client.getTable(*name)) == {"n": "how many", "extra": None}


def test_hive_sync_does_without_partitions_that_mysql_refuses(tarnfs, warehouse, spark, tmp_path):
    for name, city in [("later", "Zürich"), ("first", "北京")]:
        tarnfs("create", warehouse / name, "--columns=n int, city string", "--partition-by=city")
        tarnfs("put", warehouse / name, "-", stdin=f"n,city\n1,{city}\n")
    with (
        databases.mysql(tmp_path / "mysql") as mysql,
        servers.metastore(tmp_path / "metastore", mysql) as uri,
    ):
        client = hive_client(spark, uri)
        mount = tarnfs.mount(warehouse, "--hive-sync", uri)
        database = f"tarnfs_{mount.path.name}"

        def is_at(name, directory):
            expected = f"file:{mount / name / directory}.hive"
            found = client.getTableObjectsByName(database, [name])
            return [table.getSd().getLocation() for table in found] == [expected]

        def partitions():
            return list(client.listPartitionNames(database, "later", -1))

        wait_for(lambda: database in client.getAllDatabases(), "the database", 180)
        wait_for(lambda: is_at("later", "current"), "the partitioned table", 180)
        wait_for(lambda: partitions() == ["city=Zürich"], "its partition")
        (mount / "later/inbox/a.csv").write_text("n,city\n2,北京\n")
        for name in ("first", "later"):
            wait_for(partial(is_at, name, "current.flat"), f"{name} without partitions", 180)
            assert list(comments(client.getTable(database, name))) == ["n", "city"]
        assert sorted(client.getAllTables(database)) == ["first", "later"]
        wait_for(lambda: mount.errors().count("Latin-1") == 2, "a note for each table")
        mount.unmount()
