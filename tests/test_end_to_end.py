"""The main job: load lineitem through the inbox, change it, and have five readers agree with SQL.

TARNFS_SCALE sets the TPC-H scale.
"""

import os

import pandas
import polars
import pytest
from harness import lineitem, readers
from harness.readers import quoted

SCALE = float(os.environ.get("TARNFS_SCALE", "0.01"))
SAME_KEY = "t.l_orderkey = d.l_orderkey AND t.l_linenumber = d.l_linenumber"

# Each is a file's name in the inbox, and its rows as a query on the rows so far.
DROPS = [
    (
        "prices.parquet",
        """SELECT * REPLACE ((l_extendedprice + 1)::decimal(15,2) AS l_extendedprice,
           l_receiptdate + 1 AS l_receiptdate) FROM t WHERE l_orderkey % 101 = 0""",
    ),
    (
        "moved_and_new.csv",
        """SELECT * REPLACE ('X' AS l_returnflag, 'moved, "twice"' AS l_comment)
           FROM t WHERE l_orderkey % 202 = 0
           UNION ALL SELECT * REPLACE (-l_orderkey AS l_orderkey)
           FROM t WHERE l_orderkey % 997 = 1""",
    ),
    ("delete/keys.csv", "SELECT l_orderkey, l_linenumber FROM t WHERE l_partkey % 211 = 0"),
    (
        "late_and_fresh.jsonl",
        """SELECT * REPLACE ('late or fresh' AS l_comment,
           l_receiptdate + (l_linenumber - 3) AS l_receiptdate)
           FROM t WHERE l_orderkey % 303 = 0""",
    ),
]


def apply_in_sql(sql, name):
    if name.startswith("delete/"):
        sql.execute(f"DELETE FROM t USING d WHERE {SAME_KEY}")
        return
    sql.execute(f"DELETE FROM t USING d WHERE {SAME_KEY} AND d.l_receiptdate >= t.l_receiptdate")
    sql.execute(f"INSERT INTO t SELECT d.* FROM d ANTI JOIN t ON {SAME_KEY}")


@pytest.mark.parametrize("views", ["lazy", "compact"])
def test_five_readers_give_the_rows_that_sql_computes(tarnfs, any_warehouse, views, tmp_path):
    warehouse, minio = any_warehouse
    source = lineitem.generate(tmp_path, SCALE)
    table = f"{warehouse}/tpch/lineitem"
    tarnfs.sh(
        f"tarnfs create {table} --like lineitem.parquet --key {lineitem.KEY}"
        " --ordering l_receiptdate --partition-by l_returnflag"
    )
    mount = tarnfs.mount(warehouse, "--views", views, "--no-maintenance")
    mounted = mount / "tpch/lineitem"
    tarnfs.sh(f"cp lineitem.parquet {mounted}/inbox/")
    sql = readers.connect("avro", "iceberg", minio=minio)
    sql.execute(f"CREATE TABLE t AS FROM {quoted(source)}")
    (tmp_path / "delete").mkdir()
    for name, query in DROPS:
        sql.execute(f"CREATE OR REPLACE TABLE d AS {query}")
        sql.execute(f"COPY d TO {quoted(tmp_path / name)}")
        tarnfs.sh(f"cp {name} {mounted}/inbox/{name}")
        apply_in_sql(sql, name)
    tarnfs.sh(f"cp -r {mounted}/current backup")
    expected = sql.sql(lineitem.fingerprint("t")).fetchall()

    def check(source):
        if not isinstance(source, str):
            sql.register("registered", source)
            source = "registered"
        assert sql.sql(lineitem.fingerprint(source)).fetchall() == expected

    def check_every_reader():
        check(f"read_parquet('{mounted}/current/*/*.parquet')")
        check(pandas.read_parquet(mounted / "current", dtype_backend="pyarrow"))
        check(polars.read_parquet(mounted / "current").to_arrow())
        check(readers.read_with_pyiceberg(table, minio))
        check(f"iceberg_scan({quoted(readers.metadata_file(table, minio))})")

    assert len(os.listdir(mounted / "snapshots")) == 1 + len(DROPS)
    check(f"read_parquet('{tmp_path}/backup/*/*.parquet')")
    check_every_reader()
    assert mount.memory() < 1 << 30
    mount.unmount()

    tarnfs("compact", table)
    tarnfs.mount(warehouse, "--views", views, at=mount.path)
    assert '"deleted_rows":0' in (mounted / "files.jsonl").read_text()
    check_every_reader()
