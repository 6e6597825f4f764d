"""Trino reads the mount through its Hive connector, and shares tables through its Iceberg one."""

import pyarrow as pa
import pytest
from harness.product import wait_for
from harness.readers import read_views, rows

from engines import cases
from engines.coordinator import QueryError, coordinator
from engines.orders import SCHEMA, Orders, meanwhile


@pytest.fixture(scope="module")
def engine(tmp_path_factory, metastore):
    with coordinator("trino", tmp_path_factory.mktemp("trino"), metastore) as node:
        yield node


def declare(tarnfs, engine, directory, name):
    engine.run(tarnfs("ddl", directory, "--dialect", engine.engine, "--name", f"declared.{name}"))
    return f"declared.{name}"


def comes_to_give(engine, sql, expected):
    """Waits out the moment that --hive-sync takes."""
    answers = []

    def is_expected():
        try:
            answers.append(engine.query(sql))
        except QueryError as error:
            answers.append(error)
        return answers[-1] == expected

    try:
        wait_for(is_expected, sql)
    except TimeoutError:
        assert answers[-1] == expected


class TestHiveConnector:
    """What Presto must do too."""

    @pytest.mark.parametrize("views", ["lazy", "compact"])
    def test_current_and_a_snapshot_give_their_rows(self, tarnfs, warehouse, engine, views):
        orders = Orders(tarnfs, warehouse / views / "orders")
        orders.churn(12_000 if views == "lazy" else 600)
        earlier = orders.rows()
        table = tarnfs.mount(warehouse, "--views", views) / f"{views}/orders"
        snapshot = declare(tarnfs, engine, table / "refs/main", f"{views}_snapshot")
        orders.upsert(range(3, 300, 4), table / "inbox")

        engine.run(tarnfs("ddl", table / "current", "--dialect", engine.engine))
        current = f"tarnfs_{views}.orders"
        assert engine.read(current, SCHEMA) == orders.rows()
        assert engine.read(snapshot, SCHEMA) == earlier

        one_day = [row for row in orders.model.values() if row["dt"].day == 16]
        sql = f"SELECT sum(id) FROM {current} WHERE dt = DATE '2025-01-16'"
        assert engine.query(sql) == [(sum(row["id"] for row in one_day),)]
        assert engine.rows_read <= len(one_day)

    @pytest.mark.parametrize("views", ["lazy", "compact"])
    def test_the_hive_form_gives_the_same_rows(self, tarnfs, warehouse, engine, metastore, views):
        orders = cases.foreign_pages(tarnfs, warehouse / f"form_{views}/t")
        orders.upsert(range(7000, 7100))
        odd_types = cases.types_hive_lacks(tarnfs, warehouse / f"form_{views}/types")
        tarnfs.mount(warehouse, "--views", views, "--hive-sync", metastore)
        name, types = f"tarnfs_form_{views}.t", f"tarnfs_form_{views}.types"
        comes_to_give(engine, f"SELECT count(*) FROM {types}", [(1,)])
        assert engine.read(types, odd_types.schema) == rows(odd_types)
        comes_to_give(
            engine, f"SELECT count(*) FROM {name} WHERE \"$path\" NOT LIKE '%.hive/%'", [(0,)]
        )
        assert engine.read(name, SCHEMA) == orders.rows()
        for condition, holds in [
            ("amount > 2000", lambda row: (row["amount"] or 0) > 2000),
            ("region = '北京'", lambda row: row["region"] == "北京"),
            (
                "wall >= TIMESTAMP '2025-01-15 01:00:00'",
                lambda row: row["wall"] and row["wall"].hour,
            ),
        ]:
            found = engine.query(f"SELECT count(*) FROM {name} WHERE {condition}")
            assert found == [(sum(1 for row in orders.model.values() if holds(row)),)], condition

    def test_hive_sync_moves_a_table_between_forms(self, tarnfs, warehouse, engine, metastore):
        cases.load(tarnfs, warehouse / "moved/t", pa.table({"id": [0, 1]}))
        sql = "SELECT regexp_extract(\"$path\", 'current[^/]*'), id FROM tarnfs_moved.t"
        for form, directory in [("plain", "current"), ("hive", "current.hive")]:
            flags = ["--hive-sync", metastore, "--hive-sync-form", form]
            mount = tarnfs.mount(warehouse, *flags, at=tarnfs.directory / "lake")
            comes_to_give(engine, sql, [(directory, 1)])
            mount.unmount()

    def test_views_of_other_writers_pages_are_right(self, tarnfs, warehouse, engine):
        orders = cases.foreign_pages(tarnfs, warehouse / "t")
        name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "pages")
        assert engine.read(name, SCHEMA) == orders.rows()
        # A filter is checked against statistics and dictionaries before any row is read.
        for condition, holds in [
            ("id < 2", lambda row: row["id"] < 2),
            ("region = '北京'", lambda row: row["region"] == "北京"),
            ("note IS NULL", lambda row: row["note"] is None),
        ]:
            found = engine.query(f"SELECT count(*) FROM {name} WHERE {condition}")
            assert found == [(sum(map(holds, orders.model.values())),)], condition

    def test_public_tables_with_dead_rows_are_right(self, tarnfs, shared, engine):
        mount = tarnfs.mount(shared / "tables")
        tables = list(cases.public_tables(shared, "lineitem", "deletion_vectors", "dv_partitioned"))
        assert len(tables) >= 3
        for number, (path, expected) in enumerate(tables):
            name = declare(tarnfs, engine, mount / path, f"public_{number}")
            assert engine.read(name, expected.schema) == rows(expected), path

    def test_types_that_hive_lacks_read_as_declared(self, tarnfs, warehouse, engine):
        expected = cases.types_hive_lacks(tarnfs, warehouse / "t")
        table = tarnfs.mount(warehouse, "--refresh", "0s") / "t"
        name = declare(tarnfs, engine, table, "types")
        assert engine.read(name, expected.schema) == rows(expected)

    def test_hostile_names_stay_names(self, tarnfs, warehouse, engine, tmp_path):
        expected = cases.hostile_names(tarnfs, warehouse / "t", [*cases.HOSTILE_NAMES, "a,b"])
        mount = tarnfs.mount(warehouse, at=tmp_path / "it's")
        name = declare(tarnfs, engine, mount / "t/current", "hostile")
        expected = expected.drop_columns("a,b")
        assert engine.read(name, expected.schema) == rows(expected)

    @pytest.mark.parametrize("extra", [[], [""]], ids=["partitioned", "flat"])
    def test_partition_values_come_back(self, tarnfs, warehouse, engine, metastore, extra):
        space = f"values{len(extra)}"
        expected = cases.partition_values(
            tarnfs, warehouse / space / "t", cases.PARTITION_VALUES + extra
        )
        mount = tarnfs.mount(warehouse, "--hive-sync", metastore)
        comes_to_give(engine, f"SELECT count(*) FROM tarnfs_{space}.t", [(len(expected),)])
        for name in [f"tarnfs_{space}.t", declare(tarnfs, engine, mount / space / "t", space)]:
            assert engine.read(name, expected.schema) == rows(expected), name

    def test_queries_succeed_during_drops_and_compaction(self, tarnfs, warehouse, engine):
        orders = Orders(tarnfs, warehouse / "t")
        orders.upsert(range(900))
        table = tarnfs.mount(warehouse) / "t"
        name = declare(tarnfs, engine, table, "busy")

        def change(step):
            orders.upsert(range(step % 9, 900, 9), table / "inbox")
            if step % 3 == 2:
                tarnfs("compact", warehouse / "t")
                tarnfs("expire", warehouse / "t", "--older-than", "0s", "--retain-last", "1")

        with meanwhile(change) as changes:
            queries = 0
            while len(changes) < 9 or queries < 9:
                sql = f"SELECT count(*), count(DISTINCT id) FROM {name}"
                assert engine.query(sql) == [(900, 900)]
                queries += 1
        assert engine.read(name, SCHEMA) == orders.rows()

    def test_hive_sync_follows_partitions_and_columns(self, tarnfs, warehouse, engine, metastore):
        table = warehouse / "synced/t"
        mount = tarnfs.mount(warehouse, "--hive-sync", metastore)
        columns = ["--columns", "id int, n int, old string, k string"]
        tarnfs("create", table, *columns, "--key", "id", "--partition-by", "k")
        everything = "SELECT * FROM tarnfs_synced.t ORDER BY id"

        def put(csv):
            tarnfs("put", table, "-", stdin=csv)

        comes_to_give(engine, everything, [])
        put("id,n,old,k\n1,1,x,a\n")
        comes_to_give(engine, everything, [(1, 1, "x", "a")])
        tarnfs("alter", table, "add-column", "extra", "string")
        tarnfs("alter", table, "widen-column", "n", "bigint")
        put(f"id,n,extra,k\n1,{2**40},e,a\n2,2,f,b\n")
        comes_to_give(engine, everything, [(1, 2**40, "x", "e", "a"), (2, 2, None, "f", "b")])
        # The metastore refuses this change in place, as a string would follow a number.
        tarnfs("alter", table, "drop-column", "n")
        tarnfs("alter", table, "rename-column", "old", "new")
        comes_to_give(engine, "SELECT new FROM tarnfs_synced.t WHERE id = 1", [("x",)])
        assert engine.query(everything) == [(1, "x", "e", "a"), (2, None, "f", "b")]
        put("id,k\n1,b\n")
        tarnfs("compact", table)
        comes_to_give(engine, 'SELECT * FROM tarnfs_synced."t$partitions"', [("b",)])
        assert engine.query("SHOW TABLES FROM tarnfs_synced") == [("t",)]
        assert mount.errors() == ""

    def test_hive_sync_leaves_others_tables_alone(self, tarnfs, warehouse, engine, metastore):
        engine.run("CREATE SCHEMA tarnfs_taken;\nCREATE TABLE tarnfs_taken.t (theirs int);\n")
        for name in ("t", "u"):
            cases.load(tarnfs, warehouse / "taken" / name, pa.table({"id": [0, 1]}))
        mount = tarnfs.mount(warehouse, "--hive-sync", metastore)
        comes_to_give(engine, "SELECT id FROM tarnfs_taken.u", [(1,)])
        assert "tarnfs_taken.t was not registered" in mount.errors()

        (warehouse / "taken").rename(warehouse.parent / "gone")
        comes_to_give(engine, "SHOW TABLES FROM tarnfs_taken", [("t",)])
        assert engine.query("SELECT theirs FROM tarnfs_taken.t") == []


def test_the_iceberg_connector_shares_a_table(tarnfs, warehouse, engine, metastore):
    target = ["shared.orders", "--catalog", metastore]
    orders = Orders(tarnfs, *target, "--warehouse", warehouse)
    orders.churn(600)
    name = "iceberg.shared.orders"
    assert engine.read(name, SCHEMA) == orders.rows()

    engine.query(f"""
        MERGE INTO {name} o USING (VALUES 3, 4, 8) AS s(id) ON o.id = s.id
        WHEN MATCHED AND s.id = 8 THEN DELETE
        WHEN MATCHED THEN UPDATE SET note = 'merged'""")
    del orders.model[8]
    orders.model[3]["note"] = orders.model[4]["note"] = "merged"
    table = tarnfs.mount(warehouse, "--catalog", metastore) / "shared/orders"
    assert rows(read_views(table / "current")) == orders.rows()

    orders.upsert([3, 8], table / "inbox")
    assert engine.read(name, SCHEMA) == orders.rows()
    viewed = declare(tarnfs, engine, table, "merged")
    assert engine.read(viewed, SCHEMA) == orders.rows()
    tarnfs("compact", *target)
    assert engine.read(name, SCHEMA) == orders.rows()


def test_the_hudi_connector_reads_decimals_with_dictionaries(tarnfs, warehouse, engine, metastore):
    target = ["decimals.t", "--catalog", metastore, "--warehouse", warehouse]
    flags = ["--format=hudi", "--write-mode=copy-on-write"]
    expected = cases.repeated_decimals(tarnfs, target, *flags)
    assert engine.read("hudi.decimals.t", expected.schema) == rows(expected)


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
def test_the_hudi_connector_reads_our_table(tarnfs, warehouse, engine, metastore, mode):
    name = mode.replace("-", "_") + ".t"
    target = [name, "--catalog", metastore, "--warehouse", warehouse]
    shape = ["--columns=id int, v string, p string", "--key=id", "--partition-by=p"]
    tarnfs("create", *target, "--format=hudi", f"--write-mode={mode}", *shape)
    tarnfs("put", *target, "-", stdin="id,v,p\n1,old,a\n2,old,a\n3,old,b\n")
    tarnfs("put", *target, "-", stdin="id,v,p\n1,new,a\n4,new,c\n")
    tarnfs("put", *target, "--delete", "-", stdin="id\n2\n")
    if mode == "merge-on-read":
        # This connector reads base files only.
        tarnfs("compact", *target)
        name += "_ro"
    found = engine.query(f"SELECT id, v, p FROM hudi.{name} ORDER BY id")
    assert found == [(1, "new", "a"), (3, "old", "b"), (4, "new", "c")]
