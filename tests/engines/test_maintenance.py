"""What tarnfs writes survives every maintenance action of Iceberg's Java library and of Spark."""

import os
import time
from datetime import UTC, datetime
from itertools import count

import pytest
import released
from harness.tables import Table

from engines.spark import iceberg_catalog, session

NUMBERS = count()
KEYS = range(1, 13)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="module")
def spark(tmp_path_factory, lake):
    settings = iceberg_catalog("hadoop", lake) | {"spark.sql.adaptive.enabled": "false"}
    with session(tmp_path_factory.mktemp("spark"), ["spark-iceberg"], settings) as spark:
        yield spark


def load(spark, location):
    tables = spark._jvm.org.apache.iceberg.hadoop.HadoopTables(spark._jsc.hadoopConfiguration())
    return tables.load(str(location))


def values(spark, location):
    found = spark.read.format("iceberg").load(str(location)).select("id", "value").collect()
    assert len(dict(found)) == len(found)
    return dict(found)


class SharedTable:
    """A table that tarnfs and Java take turns on, beside the values that it should hold."""

    def __init__(self, tarnfs, spark, lake, *flags):
        self.spark, self.name = spark, f"db.t{next(NUMBERS)}"
        self.location = lake / self.name.replace(".", "/")
        self.table = Table(tarnfs, self.location, *flags, tarnfs__writers_take_turns="true")
        self.model, self.times = {}, count(1)

    def upsert(self, *keys):
        ts = next(self.times)
        self.table.put([(key, "abc"[key % 3], ts, f"at {ts}") for key in keys])
        self.model |= dict.fromkeys(keys, f"at {ts}")

    def churn(self):
        """Gives three data files dead rows in one commit, and then one of them more."""
        self.upsert(*KEYS)
        self.upsert(1, 2, 3)
        self.table.put([(4, "b", 1000, "")], "--delete")
        del self.model[4]
        self.upsert(20)

    def java(self):
        return load(self.spark, self.location)

    def call(self, procedure, *options):
        arguments = ", ".join([f"table => '{self.name}'", *options])
        return self.spark.sql(f"CALL lake.system.{procedure}({arguments})").collect()

    def check(self):
        assert values(self.spark, self.location) == self.model
        assert {row[0]: row[3] for row in self.table.rows()} == self.model
        assert self.table("verify")["problems"] == []


def expire_with_library(java):
    java.expireSnapshots().expireOlderThan(int(time.time() * 1000) + 1000).retainLast(1).commit()
    assert len(list(java.snapshots())) == 1


def expire_one_at_a_time(shared):
    """Naming a snapshot, like having a tag, makes the library trace what is still reachable."""
    for snapshot in list(shared.java().snapshots())[:-1]:
        expiry = shared.java().expireSnapshots().expireSnapshotId(snapshot.snapshotId())
        expiry.cleanExpiredMetadata(True).commit()


def expire_after_a_rollback(shared):
    before, target = dict(shared.model), shared.table.history()[-1]["id"]
    shared.upsert(5, 6, 7)
    shared.table("rollback", target)
    shared.model = before
    expire_with_library(shared.java())


def expire_after_our_compaction(shared):
    assert shared.table("compact", "--partition", "part=a")["commits"] == 1
    expire_with_library(shared.java())


def rewrite_manifests_with_library(shared):
    java = shared.java()
    by_path = shared.spark._jvm.java.util.function.Function.identity()
    java.rewriteManifests().clusterBy(by_path).commit()
    assert int(java.currentSnapshot().summary()["manifests-replaced"]) > 0


def expire_with_spark(shared):
    now = datetime.now(UTC).strftime("%F %T.%f")
    (done,) = shared.call(
        "expire_snapshots", f"older_than => TIMESTAMP '{now}'", "retain_last => 1"
    )
    assert done.deleted_manifest_lists_count == 3


def remove_orphans(shared):
    for listing in ("false", "true"):
        stray = shared.location / "data/stray.parquet"
        stray.touch()
        # Spark refuses to look at files younger than a day.
        for file in shared.location.rglob("*"):
            os.utime(file, (1e9, 1e9))
        shared.call("remove_orphan_files", f"prefix_listing => {listing}")
        assert not stray.exists()


def rewrite_some_data(shared):
    options = "options => map('rewrite-all', 'true', 'remove-dangling-deletes', 'true')"
    (done,) = shared.call("rewrite_data_files", "where => 'part = \"a\"'", options)
    assert done.rewritten_data_files_count == 2


def sort_all_data(shared):
    order = "strategy => 'sort', sort_order => 'value, id DESC'"
    (done,) = shared.call("rewrite_data_files", order, "options => map('rewrite-all', 'true')")
    assert done.rewritten_data_files_count == 7


def rewrite_deletes(shared):
    (done,) = shared.call("rewrite_position_delete_files", "options => map('rewrite-all', 'true')")
    # The action leaves a table alone once all its deletes are vectors.
    version = shared.java().operations().current().formatVersion()
    assert done.rewritten_delete_files_count == {2: 3, 3: 0}[version]


def rewrite_manifests_with_spark(shared):
    (done,) = shared.call("rewrite_manifests")
    assert done.rewritten_manifests_count > 1


def compute_statistics(shared):
    for procedure in ("compute_table_stats", "compute_partition_stats"):
        ((path,),) = shared.call(procedure)
        assert os.path.exists(path.removeprefix("file:"))


def delete_rows_with_spark(shared):
    """In version 3, Spark puts the vectors of several data files in one Puffin file."""
    shared.table("alter", "set", "write.delete.mode=merge-on-read")
    shared.spark.sql(f"DELETE FROM lake.{shared.name} WHERE id IN (10, 11, 12)")
    shared.model = {key: value for key, value in shared.model.items() if key not in (10, 11, 12)}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "action",
    [
        pytest.param(lambda shared: expire_with_library(shared.java()), id="expire_with_library"),
        expire_one_at_a_time,
        expire_after_a_rollback,
        expire_after_our_compaction,
        rewrite_manifests_with_library,
        expire_with_spark,
        remove_orphans,
        rewrite_some_data,
        sort_all_data,
        rewrite_deletes,
        rewrite_manifests_with_spark,
        compute_statistics,
        delete_rows_with_spark,
    ],
)
def test_rows_survive_an_action_and_then_a_drop_and_an_expiry(tarnfs, spark, lake, action, version):
    shared = SharedTable(tarnfs, spark, lake, "--format-version", version)
    shared.churn()
    action(shared)
    shared.check()

    shared.upsert(4, 8)
    # The delete of this key has a later ordering value, and is still remembered.
    del shared.model[4]
    shared.upsert(21)
    expire_with_library(shared.java())
    shared.check()


def test_a_table_with_shared_vectors_survives_expiry_once_it_is_mended(tarnfs, spark):
    with released.unpacked():
        location = released.WAREHOUSE / "v3"
        expected = values(spark, location) | {13: "new"}
        tarnfs("tag", location, "loaded", "--delete")
        tarnfs("put", location, "-", stdin="id,part,ts,value\n13,b,1,new\n")
        expire_with_library(load(spark, location))
        assert values(spark, location) == expected
        tarnfs("verify", location)


@pytest.mark.parametrize("version", [2, 3])
def test_spark_reads_a_copy_on_write_table(tarnfs, spark, lake, version):
    flags = ["--format-version", version, "--write-mode", "copy-on-write"]
    shared = SharedTable(tarnfs, spark, lake, *flags)
    shared.churn()
    shared.check()
    assert spark.table(f"lake.{shared.name}.all_delete_files").count() == 0
    expire_with_library(shared.java())
    shared.check()


def test_metadata_tables_work_after_a_bucket_count_has_changed(tarnfs, spark, lake):
    shared = SharedTable(tarnfs, spark, lake)
    for key, term in enumerate(
        ["bucket(4,id)", "bucket(8,id)", "truncate(2,value)", "bucket(4,id)"]
    ):
        shared.table("alter", "partition-by", term)
        shared.upsert(key)
    for metadata_table in ("files", "entries", "partitions"):
        assert len(spark.table(f"lake.{shared.name}.{metadata_table}").collect()) >= 3
    shared.check()


def test_a_commit_by_path_from_java_stops_drops_until_the_writers_take_turns(tarnfs, spark, lake):
    shared = SharedTable(tarnfs, spark, lake)
    shared.table("alter", "unset", "tarnfs.writers-take-turns")
    shared.churn()
    expire_with_library(shared.java())
    mounted = tarnfs.mount(shared.location)
    with pytest.raises(OSError, match="Read-only"):
        (mounted / "inbox/more.csv").write_text("id,ts\n30,1\n")
    shared.table("alter", "set", "tarnfs.writers-take-turns=true")
    shared.upsert(30)
    shared.check()
