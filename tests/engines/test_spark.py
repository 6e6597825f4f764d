"""Spark reads and writes the mount as plain Parquet, and shares tables through a REST catalog."""

import contextlib
import hashlib
import importlib
import json
import os
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from harness.drops import create
from harness.product import wait_for
from harness.readers import read_views, rows

from engines import cases
from engines.orders import Orders, meanwhile, statements
from engines.spark import collect, iceberg_catalog, session


@pytest.fixture(scope="module")
def spark(tmp_path_factory, rest):
    home = tmp_path_factory.mktemp("spark")
    with session(home, ["spark-iceberg"], iceberg_catalog("rest", rest)) as spark:
        yield spark


def declare(tarnfs, spark, directory, dialect, name):
    name = f"{dialect}_dialect.{name}"
    for statement in statements(tarnfs("ddl", directory, "--dialect", dialect, "--name", name)):
        spark.sql(statement)
    return spark.table(name)


def test_the_mount_reads_as_parquet_and_as_a_table(tarnfs, warehouse, spark):
    orders = Orders(tarnfs, warehouse / "t")
    orders.churn(12_000)
    table = tarnfs.mount(warehouse) / "t"
    assert collect(spark.read.parquet(f"{table}/current")) == orders.rows()
    assert collect(spark.read.parquet(f"{table}/current.flat")) == orders.rows()
    assert collect(spark.read.parquet(f"{table}/current.hive")) == orders.rows()
    for dialect in ("spark", "hive"):
        assert collect(declare(tarnfs, spark, table, dialect, "orders")) == orders.rows(), dialect
    assert collect(declare(tarnfs, spark, table / "current.hive", "spark", "old")) == orders.rows()


def test_the_year_one_reads_with_default_settings(tarnfs, warehouse, spark):
    columns = {"id": [0, 1], "day": [date.min] * 2, "at": [datetime(1, 1, 1, tzinfo=UTC)] * 2}
    cases.load(tarnfs, warehouse / "t", pa.table(columns))
    table = tarnfs.mount(warehouse) / "t"
    for form in ("current", "current.hive", "current.parquet"):
        frame = spark.read.parquet(str(table / form)).selectExpr("string(day)", "string(at)")
        assert list(map(tuple, frame.collect())) == [("0001-01-01", "0001-01-01 00:00:00")], form


@pytest.mark.parametrize("vectorized", [True, False])
def test_views_of_other_writers_pages_are_right(tarnfs, warehouse, spark, vectorized):
    orders = cases.foreign_pages(tarnfs, warehouse / "t")
    spark.conf.set("spark.sql.parquet.enableVectorizedReader", vectorized)
    try:
        frame = spark.read.parquet(str(tarnfs.mount(warehouse) / "t/current"))
        assert collect(frame) == orders.rows()
        wanted = rows(row for row in orders.model.values() if row["region"] == "北京")
        assert collect(frame.where("region = '北京'")) == wanted
        assert frame.where("id < 2").count() == 1
    finally:
        spark.conf.unset("spark.sql.parquet.enableVectorizedReader")


def test_public_tables_with_dead_rows_are_right(tarnfs, shared, spark):
    mount = tarnfs.mount(shared / "tables")
    tables = list(cases.public_tables(shared, "delet", "dv_"))
    assert len(tables) >= 8
    for path, expected in tables:
        assert collect(spark.read.parquet(f"{mount / path}/current.flat")) == rows(expected), path


@pytest.mark.parametrize("dialect", ["spark", "hive"])
def test_hostile_names_and_values_come_back(tarnfs, warehouse, spark, tmp_path, dialect):
    expected = {
        "names": cases.hostile_names(tarnfs, warehouse / "names", cases.HOSTILE_NAMES),
        "partitioned": cases.partition_values(
            tarnfs, warehouse / "partitioned", cases.PARTITION_VALUES
        ),
        "flat": cases.partition_values(tarnfs, warehouse / "flat", ["", None]),
    }
    if dialect == "hive":
        expected["names"] = cases.as_in_hive_form(expected["names"])
    mount = tarnfs.mount(warehouse, at=tmp_path / "it's;$a")
    for name, contents in expected.items():
        frame = declare(tarnfs, spark, mount / name, dialect, name)
        assert collect(frame) == rows(contents), name


def test_types_that_hive_lacks_read_as_declared(tarnfs, warehouse, spark):
    expected = cases.types_hive_lacks(tarnfs, warehouse / "t")
    frame = declare(tarnfs, spark, tarnfs.mount(warehouse) / "t", "spark", "types")
    assert collect(frame) == rows(expected)


@pytest.mark.parametrize("levels", [[], ["dt"]], ids=["plain", "partitioned"])
def test_a_job_that_writes_into_an_inbox_is_one_commit(tarnfs, warehouse, spark, levels):
    source, copy = Orders(tarnfs, warehouse / "source"), Orders(tarnfs, warehouse / "copy")
    source.churn(600)
    mount = tarnfs.mount(warehouse)
    frame = spark.read.parquet(str(mount / "source/current")).repartition(3)
    frame.write.partitionBy(*levels).parquet(str(mount / "copy/inbox/job"))
    assert len((mount / "copy/history.jsonl").read_text().splitlines()) == 1
    assert rows(read_views(mount / "copy/current")) == source.rows()
    tarnfs("verify", *copy.target)


def test_a_missing_file_or_a_partition_that_cannot_be_listed_fails_the_query(
    tarnfs, warehouse, spark
):
    rows = "id,v,dt\n" + "".join(f"{n},x,d{n % 3}\n" for n in range(300))
    for name in ["missing", "unlisted"]:
        create(tarnfs, warehouse / name, "--partition-by", "dt,v")
        tarnfs("put", warehouse / name, "-", stdin=rows)
    stored = sorted((warehouse / "missing/data").rglob("*.parquet"))[1]
    aside = stored.rename(warehouse.parent / "aside")
    tarnfs("put", warehouse / "unlisted", "-", stdin=f"id,v,dt\n1,{'y' * 2000},d1\n")
    mount = tarnfs.mount(warehouse, "--no-maintenance")

    def frame(path):
        return spark.read.schema("id bigint").parquet(str(mount / path))

    for path in ["missing/current", "missing/current.flat", "unlisted/current"]:
        with pytest.raises(Exception, match=r"Input/output error|unreadable"):
            frame(path).count()
    # The query is planned while the file has no true size, and runs once it opens again.
    planned = frame("missing/current")
    aside.rename(stored)
    assert frame("missing/current").count() == 300
    with contextlib.suppress(importlib.import_module("py4j.protocol").Py4JJavaError):
        assert planned.count() == 300


def test_two_mounts_serve_identical_bytes(tarnfs, warehouse):
    Orders(tarnfs, warehouse / "t").churn(3000)

    def files(mount):
        return {
            view.relative_to(mount.path): (
                view.stat().st_mtime_ns,
                hashlib.sha256(view.read_bytes()).hexdigest(),
            )
            for view in (mount / "t/current").rglob("*.parquet")
        }

    first, second = (files(tarnfs.mount(warehouse, "--no-maintenance")) for _ in range(2))
    assert len(first) >= 3
    assert first == second


@pytest.mark.parametrize("version", ["2", "3"])
def test_iceberg_runtime_writes_and_maintains_a_table_while_drops_land(
    tarnfs, spark, rest, rest_warehouse, version
):
    name = f"sales.v{version}"
    settings = [f"--set=write.{verb}.mode=merge-on-read" for verb in ("update", "delete")]
    flags = ["--format-version", version, "--ordering", "version", *settings]
    orders = Orders(tarnfs, name, "--catalog", rest, create=flags)
    orders.churn(900)
    assert collect(spark.table(f"lake.{name}")) == orders.rows()
    # Spark's compaction rightly fails if the mount's own has replaced the files first.
    mount = tarnfs.mount(rest_warehouse, "--catalog", rest, "--no-maintenance")
    table = mount / name.replace(".", "/")

    # The writers share files but not keys. They take turns in the commits that Spark would refuse
    # to retry, since it checks that nobody has touched the files which it read.
    orders.upsert(range(600, 900, 5), table / "inbox")
    spark.sql(f"UPDATE lake.{name} SET note = 'from Spark' WHERE id BETWEEN 10 AND 20")
    spark.sql(f"DELETE FROM lake.{name} WHERE id BETWEEN 18 AND 30")
    for key in range(10, 31):
        orders.model[key]["note"] = "from Spark"
    orders.model = {key: row for key, row in orders.model.items() if not 18 <= key <= 30}
    orders.upsert([12, 25], table / "inbox")

    def drop(step):
        orders.upsert([600 + step % 300, 1000 + step], table / "inbox")

    with meanwhile(drop):
        for key in range(-4, 0):
            copy = f"SELECT * FROM lake.{name} WHERE id = 40"
            spark.sql(copy).drop("id").selectExpr(f"{key}L AS id", "*").writeTo(
                f"lake.{name}"
            ).append()
    orders.model |= {key: orders.model[40] | {"id": key} for key in range(-4, 0)}
    assert collect(spark.table(f"lake.{name}")) == orders.rows()

    # A delete with an ordering value is remembered in a file that Spark knows nothing of.
    tarnfs("put", "--delete", table, "-", stdin="id,version\n50,1000000\n")
    del orders.model[50]
    maintain(spark, name, json.loads((table / "table.json").read_text())["location"])
    assert collect(spark.table(f"lake.{name}")) == orders.rows()
    wait_for(lambda: len(os.listdir(table / "snapshots")) == 1, "the mount to see the expiry")
    assert rows(read_views(table / "current")) == orders.rows()

    orders.upsert([50, 51], table / "inbox")
    del orders.model[50]
    tarnfs("compact", *orders.target)
    tarnfs("verify", *orders.target)
    assert collect(spark.table(f"lake.{name}")) == orders.rows()


def test_spark_commits_beside_an_unbroken_stream_of_drops(tarnfs, spark, rest, rest_warehouse):
    # Spark made the table, so it gives up a commit after Iceberg's default of four retries.
    spark.sql("CREATE NAMESPACE IF NOT EXISTS lake.feeds")
    spark.sql("CREATE TABLE lake.feeds.t (id bigint) USING iceberg")
    inbox = tarnfs.mount(rest_warehouse, "--catalog", rest) / "feeds/t/inbox"
    with meanwhile(lambda step: (inbox / "drop.csv").write_text(f"id\n{step}\n")) as steps:
        for key in range(-8, 0):
            least = len(steps) + 10
            wait_for(lambda least=least: len(steps) >= least, "the stream to go on")
            spark.sql(f"INSERT INTO lake.feeds.t VALUES ({key})")
    stored = sorted(row.id for row in spark.table("lake.feeds.t").collect())
    assert stored == list(range(-8, stored[-1] + 1))


def maintain(spark, name, location):
    """Spark's own compaction, expiry and orphan cleanup, each as thorough as it can be."""

    def call(procedure, options):
        return spark.sql(f"CALL lake.system.{procedure}(table => '{name}', {options})").collect()

    rewritten = call("rewrite_data_files", "options => map('rewrite-all', 'true')")
    assert rewritten[0].rewritten_data_files_count > 3
    now = datetime.now(UTC).strftime("%F %T.%f")
    expired = call("expire_snapshots", f"older_than => TIMESTAMP '{now}', retain_last => 1")
    assert expired[0].deleted_data_files_count > 3

    stray = f"{location}/data/stray.parquet"
    open(stray, "w").close()
    # Spark refuses to look at files younger than a day.
    for directory, _, files in os.walk(location):
        for file in files:
            os.utime(f"{directory}/{file}", (1e9, 1e9))
    call("remove_orphan_files", "dry_run => false")
    assert not os.path.exists(stray)
