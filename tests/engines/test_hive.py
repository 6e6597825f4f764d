"""Hive 2.3 and 3.1 run SQL on the `.hive` form, from `ddl` and from `--hive-sync`."""

from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from harness import hudi_writer
from harness.readers import rows

from engines import cases
from engines.coordinator import QueryError
from engines.hive import AS_A_JOB, hive
from engines.orders import SCHEMA, Orders, order
from engines.test_trino import comes_to_give, declare

ROWWISE_LISTS = {"hive.vectorized.complex.types.enabled": "false"}


@pytest.fixture(scope="module", params=[2, 3], ids=["hive2", "hive3"])
def engine(request, tmp_path_factory):
    with hive(request.param, tmp_path_factory.mktemp("hive")) as engine:
        yield engine


def iceberg_table(tarnfs, location):
    orders = Orders(tarnfs, location)
    orders.churn(900)
    return pa.Table.from_pylist(list(orders.model.values()), SCHEMA)


def delta_table(_, location):
    def orders(keys, version):
        return pa.Table.from_pylist([order(key, version) for key in keys], SCHEMA)

    write_deltalake(location, orders(range(300), 1), partition_by=["dt"])
    merge = DeltaTable(location).merge(orders(range(0, 330, 7), 2), "s.id = t.id", "s", "t")
    merge.when_matched_update_all().when_not_matched_insert_all().execute()
    DeltaTable(location).delete("id < 10")
    updated = range(14, 330, 7)
    kept = [key for key in range(10, 300) if key not in updated]
    return pa.concat_tables([orders(kept, 1), orders(updated, 2)])


def hudi_table(_, location):
    """A log that is yet to be compacted. The public Hudi tables have the other types."""
    partitioned = {
        "table.partition.fields": "b",
        "datasource.write.hive_style_partitioning": "true",
    }
    table = hudi_writer.Table(location, 6, properties=partitioned)
    base = [{"id": key, "ts": 1, "a": "base", "b": "xy"[key // 2]} for key in range(4)]
    table.begin().base("b=x/g", base[:2]).base("b=y/h", base[2:]).commit()
    updated = base[0] | {"ts": 2, "a": "updated"}
    write = table.begin().upsert("b=x/g", [updated])
    write.log("b=y/h", write.deletes({3: None})).commit()
    return pa.Table.from_pylist([updated, base[1], base[2]])


@pytest.mark.parametrize("views", ["lazy", "compact"])
def test_each_format_reads_right_declared_and_registered(tarnfs, warehouse, engine, views):
    builders = {"iceberg": iceberg_table, "delta": delta_table, "hudi": hudi_table}
    tables = {name: build(tarnfs, warehouse / views / name) for name, build in builders.items()}
    mount = tarnfs.mount(warehouse, "--views", views, "--hive-sync", engine.metastore)
    for name, expected in tables.items():
        registered = f"tarnfs_{views}.{name}"
        comes_to_give(engine, f"SELECT 'there' FROM {registered} LIMIT 1", [("there",)])
        assert engine.read(registered, expected.schema) == rows(expected), name
        declared = declare(tarnfs, engine, mount / views / name, f"{views}_{name}")
        assert engine.read(declared, expected.schema) == rows(expected), name
    assert mount.errors() == ""


def test_chunks_of_several_pages_read_right_after_updates(tarnfs, warehouse, engine):
    def lines(keys, word):
        return "id,word,n\n" + "".join(f"{k},{word}{k % 5},{k % 300 or ''}\n" for k in keys)

    tarnfs("create", "wh/t", "--columns", "id bigint, word string, n int", "--key", "id")
    tarnfs("put", "wh/t", "-", stdin=lines(range(40_000), "old"))
    tarnfs("put", "wh/t", "-", stdin=lines(range(0, 40_000, 97), "new"))
    name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "pages")
    expected = pa.Table.from_pylist(
        [
            {"id": k, "word": f"{'old' if k % 97 else 'new'}{k % 5}", "n": k % 300 or None}
            for k in range(40_000)
        ]
    )
    for settings in [{}, AS_A_JOB]:
        assert engine.read(name, expected.schema, settings=settings) == rows(expected)


def test_jobs_give_the_same_rows_and_sums(tarnfs, warehouse, engine):
    expected = iceberg_table(tarnfs, warehouse / "t")
    name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "jobs")
    assert engine.read(name, SCHEMA, settings=AS_A_JOB | ROWWISE_LISTS) == rows(expected)
    # Hive 3 reads flat columns with its vectorized reader.
    flat = expected.drop_columns(["tags", "counts", "point"])
    assert engine.read(name, flat.schema, settings=AS_A_JOB) == rows(flat)
    sums = expected.group_by("dt").aggregate([("amount", "sum"), ("wall", "max")])
    summed = f"(SELECT dt, sum(amount) amount_sum, max(wall) wall_max FROM {name} GROUP BY dt) t"
    assert engine.read(summed, sums.schema) == rows(sums)


def test_hive_3_misreads_a_null_in_a_list_in_its_own_files_too(tarnfs, warehouse, engine):
    engine.query(
        "CREATE TABLE own STORED AS PARQUET AS SELECT 1 id, array('a', cast(NULL AS string)) tags"
    )
    found = engine.query("SELECT tags FROM own WHERE id > 0", AS_A_JOB)
    assert (found == [(["a", None],)]) == (engine.major_version == 2)
    tarnfs("create", warehouse / "t", "--columns", "id int, tags list<string>")
    assert next(iter(ROWWISE_LISTS)) in tarnfs(
        "ddl", tarnfs.mount(warehouse) / "t", "--dialect=hive"
    )


def test_a_filter_skips_no_row_that_it_holds_for(tarnfs, warehouse, engine):
    """Filters meet statistics, which only row groups with no dead rows keep."""
    orders = cases.foreign_pages(tarnfs, warehouse / "t")
    orders.upsert(range(7000, 7100))
    name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "pages")
    assert engine.read(name, SCHEMA) == orders.rows()
    pushed_down = AS_A_JOB | {"hive.optimize.index.filter": "true"}
    for condition, holds in [
        ("id > 7050", lambda row: row["id"] > 7050),
        ("region = '北京'", lambda row: row["region"] == "北京"),
        ("ratio > 1000", lambda row: (row["ratio"] or 0) > 1000),
        ("paid = true", lambda row: row["paid"]),
        ("note IS NULL", lambda row: row["note"] is None),
    ]:
        found = engine.read(name, pa.schema([SCHEMA.field("id")]), condition, pushed_down)
        wanted = ({"id": row["id"]} for row in orders.model.values() if holds(row))
        assert found == rows(wanted), condition


def test_times_and_decimals_at_their_extremes_read_right(tarnfs, warehouse, engine):
    times = ["2025-07-01 12:00:00.000001", "2025-11-02 01:30", "1969-12-31 23:59:59.999999"]
    times += ["1900-01-01", "1600-03-01", "9999-12-31 23:59:59.999999"]
    columns = {
        "id": range(len(times) + 1),
        "at": [datetime(2000, 1, 1), *map(datetime.fromisoformat, times)],
        "day": [date(2000, 1, 1), *(date.fromisoformat(time[:10]) for time in times)],
        "only_deleted": [datetime(2000, 1, 1), *[None] * len(times)],
    }
    for digits in (1, 2, 3, 9, 10, 18, 19, 38):
        most = "9" * digits
        values = map(Decimal, ["0", most, f"-{most}", "0", "1", "-1", "7"])
        columns[f"d{digits}"] = pa.array(values, pa.decimal128(digits, 0))
    expected = cases.load(tarnfs, warehouse / "t", pa.table(columns))
    name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "extremes")
    assert engine.read(name, expected.schema) == rows(expected)


def test_hives_own_calendar_and_clock_limit_it_as_the_manual_says(tarnfs, warehouse, engine):
    skipped_in_los_angeles = datetime(2025, 3, 9, 2, 30)
    columns = {
        "day": [date.min] * 2,
        "first": [datetime.min] * 2,
        "gap": [skipped_in_los_angeles] * 2,
    }
    cases.load(tarnfs, warehouse / "t", pa.table({"id": [0, 1], **columns}))
    name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "limits")
    [(day, first, gap)] = engine.query(f"SELECT `day`, `first`, gap FROM {name}")
    expected = {2: ("0001-01-03", "0001-01-03", "03:30"), 3: ("0001-01-01", "0001-01-01", "02:30")}
    assert (day, first[:10], gap[11:16]) == expected[engine.major_version]


def test_public_tables_read_right(tarnfs, shared, engine):
    mount = tarnfs.mount(shared / "tables")
    tables = list(cases.public_tables(shared, "pos_deletes", "vectors", "dv_", "mor_", "cow_"))
    assert len(tables) >= 15
    for number, (path, expected) in enumerate(tables):
        name = declare(tarnfs, engine, mount / path, f"public_{number}")
        expected = cases.as_in_hive_form(expected)
        assert engine.read(name, expected.schema) == rows(expected), path


def test_types_that_hive_lacks_read_as_declared(tarnfs, warehouse, engine):
    """Hive would not find the escaped level `at`, so the table is declared without partitions."""
    expected = cases.types_hive_lacks(tarnfs, warehouse / "t").drop_columns(["at", "id_bucket"])
    expected = expected.append_column("at", pa.array([datetime(2025, 1, 15, 10, 30)]))
    name = declare(tarnfs, engine, tarnfs.mount(warehouse) / "t", "types")
    assert engine.read(name, expected.schema) == rows(expected)


def test_awkward_names_and_partition_values_come_back(tarnfs, warehouse, engine):
    space, values = warehouse / "awkward", list(filter(None, cases.PARTITION_VALUES))
    names = cases.hostile_names(tarnfs, space / "names", [*cases.HOSTILE_NAMES, "a,b.c:d"])
    tables = {
        "names": cases.as_in_hive_form(names),
        "partitioned": cases.partition_values(tarnfs, space / "partitioned", values),
        "empty": cases.partition_values(tarnfs, space / "empty", ["", "a"]),
        "absent": cases.partition_values(tarnfs, space / "absent", [None, "a"]),
    }
    mount = tarnfs.mount(warehouse, "--hive-sync", engine.metastore)
    for name, expected in tables.items():
        registered = f"tarnfs_awkward.{name}"
        comes_to_give(engine, f"SELECT 'there' FROM {registered} LIMIT 1", [("there",)])
        for table in registered, declare(tarnfs, engine, mount / "awkward" / name, name):
            assert engine.read(table, expected.schema) == rows(expected), table


def test_a_registration_follows_drops_and_columns(tarnfs, warehouse, engine):
    table = warehouse / "synced/t"
    tarnfs("create", table, "--columns", "id int, n int, k string", "--key=id", "--partition-by=k")
    inbox = tarnfs.mount(warehouse, "--hive-sync", engine.metastore) / "synced/t/inbox"
    everything = "SELECT * FROM tarnfs_synced.t"
    comes_to_give(engine, everything, [])
    (inbox / "a.csv").write_text("id,n,k\n1,1,a\n")
    comes_to_give(engine, everything, [("1", "1", "a")])
    tarnfs("alter", table, "add-column", "price", "decimal(5,2)")
    tarnfs("alter", table, "widen-column", "n", "bigint")
    tarnfs("put", table, "-", stdin="id,n,price,k\n2,2,1.25,b\n")
    comes_to_give(engine, everything, [("1", "1", None, "a"), ("2", "2", "1.25", "b")])


def test_hive_fails_on_the_plain_form(tarnfs, warehouse, engine):
    iceberg_table(tarnfs, warehouse / "plain/t")
    tarnfs.mount(warehouse, "--hive-sync", engine.metastore, "--hive-sync-form", "plain")
    comes_to_give(engine, "SHOW TABLES IN tarnfs_plain", [("t",)])
    with pytest.raises(QueryError):
        engine.read("tarnfs_plain.t", SCHEMA)


def test_the_readmes_first_example_is_read_by_hive(tarnfs, engine):
    (tarnfs.directory / "orders.csv").write_text(
        "id,customer,amount,ts,dt\n"
        "1,Acme,120.00,2025-01-15 09:30:00,2025-01-15\n"
        "2,Globex,75.50,2025-01-15 11:05:00,2025-01-15\n"
        "3,Initech,310.25,2025-01-16 08:45:00,2025-01-16\n"
    )
    (tarnfs.directory / "changes.jsonl").write_text(
        '{"id": 2, "amount": 80.00, "ts": "2025-01-16 10:00:00"}\n'
        '{"id": 4, "customer": "Hooli", "amount": 42.00, "ts": "2025-01-16 12:00:00",'
        ' "dt": "2025-01-16"}\n'
    )
    (tarnfs.directory / "cancelled.csv").write_text("id\n1\n")
    tarnfs.sh(
        "tarnfs create wh/sales/orders --like orders.csv --key id --ordering ts --partition-by dt"
    )
    tarnfs.mount("wh", at=tarnfs.directory / "mnt")
    tarnfs.sh("cp orders.csv changes.jsonl mnt/sales/orders/inbox/")
    tarnfs.sh("cp cancelled.csv mnt/sales/orders/inbox/delete/")
    engine.run(tarnfs("ddl", "mnt/sales/orders", "--dialect", "hive"))
    columns = "id, customer, format_number(amount, 2), ts, dt"
    found = engine.query(f"SELECT {columns} FROM tarnfs_sales.orders ORDER BY id")
    assert [",".join(row).replace(".0,", ",") for row in found] == [
        "2,Globex,80.00,2025-01-16 10:00:00,2025-01-15",
        "3,Initech,310.25,2025-01-16 08:45:00,2025-01-16",
        "4,Hooli,42.00,2025-01-16 12:00:00,2025-01-16",
    ]
