"""Spark reads and writes a table of its own after tarnfs has relocated, reverted and purged it."""

import shutil

import pytest
from harness.readers import rows
from harness.tables import Table
from harness.traces import beneath, holding

from engines.hudi_jobs import check_snapshot, job
from engines.spark import collect, iceberg_catalog, session
from engines.worker import spark_worker, values

SECRET = "zSECRET"
START = [(key, "ab"[key % 2], 1, SECRET if key == 9 else "first") for key in range(1, 10)]
UPDATES = [(1, "b", 2, "second"), (2, "a", 2, "second"), (9, "b", 2, f"{SECRET} again")]
EXPECTED = [*UPDATES[:2], *START[2:8]]
LAST = [(3, "b", 3, "last")]


def records(found):
    return rows(dict(zip(["id", "part", "ts", "value"], row, strict=True)) for row in found)


def repaired_copy(tarnfs, original, location):
    """Moves a table, undoes a bad commit in it, and purges one key."""
    table = Table.at(tarnfs, shutil.copytree(original, location))
    shutil.rmtree(original)
    table("relocate")
    table.put([(4, "b", 99, "bad"), (20, "a", 99, "bad")])
    table("revert", "main")
    return table


def purge(tarnfs, table):
    assert holding(beneath(table.location), SECRET)
    tarnfs("purge", table.location, "-", "--yes", stdin="id\n9\n")
    assert holding(beneath(table.location), SECRET) == []


def merge(name, source):
    return (
        f"MERGE INTO {name} t USING ({values(source)}) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    )


def test_iceberg(tarnfs, tmp_path, warehouse):
    with session(tmp_path, ["spark-iceberg"], iceberg_catalog("hadoop", warehouse)) as spark:
        for version in (2, 3):
            old, new = f"lake.db.old{version}", f"lake.db.new{version}"
            spark.sql(
                f"CREATE TABLE {old} (id bigint NOT NULL, part string, ts bigint, value string) "
                f"USING iceberg PARTITIONED BY (part) "
                f"TBLPROPERTIES ('format-version' = '{version}', "
                "'write.merge.mode' = 'merge-on-read', 'write.delete.granularity' = 'partition')"
            )
            spark.sql(f"ALTER TABLE {old} SET IDENTIFIER FIELDS id")
            for part in (START[:4], START[4:]):
                spark.sql(f"INSERT INTO {old} {values(part)}")
            first = spark.sql(
                f"SELECT snapshot_id FROM {old}.history ORDER BY made_current_at"
            ).first()[0]
            spark.sql(merge(old, UPDATES))
            lineage = "SELECT id, _row_id FROM {}" if version == 3 else "SELECT id FROM {}"
            row_ids = collect(spark.sql(lineage.format(old)))
            table = repaired_copy(
                tarnfs, warehouse / f"db/old{version}", warehouse / f"db/new{version}"
            )
            assert collect(spark.table(new)) == records([*EXPECTED, UPDATES[2]])
            assert collect(spark.sql(lineage.format(new))) == row_ids
            # The files that relocation replaced are Spark's, and would otherwise be too recent.
            table("alter", "set", "tarnfs.orphan-age=0s")
            purge(tarnfs, table)
            assert collect(spark.table(new)) == records(EXPECTED)
            assert collect(spark.sql(f"SELECT * FROM {new} VERSION AS OF {first}")) == records(
                START[:4]
            )
            spark.sql(merge(new, LAST))
            spark.sql(f"CALL lake.system.expire_snapshots('{new}', TIMESTAMP '2100-01-01')")
            assert collect(spark.table(new)) == rows(table.records())
            assert LAST[0] in table.rows() and len(table.rows()) == 8


@pytest.mark.parametrize("policy", ["classic", "v2"])
def test_delta(tarnfs, tmp_path, warehouse, policy):
    with spark_worker(tmp_path, "spark-delta") as spark:
        old = f"delta.`{warehouse}/old`"
        spark.sql(
            f"CREATE TABLE {old} USING delta PARTITIONED BY (part) TBLPROPERTIES ("
            "'delta.enableDeletionVectors' = 'true', 'delta.enableChangeDataFeed' = 'true', "
            f"'delta.checkpointInterval' = '2', 'delta.checkpointPolicy' = '{policy}') "
            f"AS {values(START)}"
        )
        for row in UPDATES:
            spark.sql(merge(old, [row]))
        tarnfs("adopt", warehouse / "old", "--key", "id", "--ordering", "ts")
        table = repaired_copy(tarnfs, warehouse / "old", warehouse / "new")
        purge(tarnfs, table)
        assert spark.read(table.location) == records(EXPECTED)
        spark.sql(merge(f"delta.`{table.location}`", LAST))
        assert spark.read(table.location) == rows(table.records()) and LAST[0] in table.rows()


def test_hudi(tarnfs, tmp_path, warehouse):
    with spark_worker(tmp_path, "hudi-0") as spark:
        for batch in (START, UPDATES):
            spark.write(warehouse / "old", values(batch), job())
        tarnfs("adopt", warehouse / "old", "--lock", "sole", "--set", "tarnfs.key-scope=table")
        table = repaired_copy(tarnfs, warehouse / "old", warehouse / "new")
        purge(tarnfs, table)
        check_snapshot(spark, warehouse / "new", records(EXPECTED))
        spark.write(table.location, values(LAST), job())
        assert spark.read(table.location) == rows(table.records()) and LAST[0] in table.rows()
