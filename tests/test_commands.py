"""create, alter, tag, rollback and verify, checked with readers that we did not write."""

import datetime
import json
import os
import pty
import subprocess
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from harness import hudi_writer
from harness.product import binary
from harness.readers import pyiceberg_table, read_with_duckdb, read_with_pyiceberg, rows
from harness.tables import Table

ROWS = [(1, "a", 1, "one"), (2, "a", 1, "two"), (3, "b", 1, "three")]


@pytest.fixture
def table(tarnfs, warehouse):
    made = Table(tarnfs, warehouse / "t")
    made.put(ROWS)
    return made


def repeat_a_key(location):
    """As an engine that ignores the key might."""
    path = next((location / "data/part=b").glob("*.parquet"))
    stored = pq.ParquetFile(path).read()
    pq.write_table(stored.set_column(0, stored.field(0), pa.array([2])), path)


def test_create_stores_every_flag_as_standard_iceberg(tarnfs, any_warehouse):
    warehouse, minio = any_warehouse
    columns = "id bigint, ts timestamptz, amount decimal(12,2) not null, at struct<tags list<text>>"
    flags = ["--columns", columns, "--key", "id", "--ordering", "ts", "--retain", "90d"]
    flags += ["--partition-by", "day(ts),bucket(16,id)", "--sort-by", "amount desc"]
    tarnfs("create", f"{warehouse}/sales/t", *flags, "--set", "owner=a=b")

    stored = pyiceberg_table(f"{warehouse}/sales/t", minio)
    assert stored.schema().identifier_field_names() == {"id"}
    assert [field.required for field in stored.schema().fields] == [True, False, True, False]
    assert str(stored.schema().find_type("at.tags.element")) == "string"
    levels = [(field.name, str(field.transform)) for field in stored.spec().fields]
    assert levels == [("ts_day", "day"), ("id_bucket", "bucket[16]")]
    assert [(f.source_id, f.direction.value) for f in stored.sort_order().fields] == [(3, "desc")]
    expected = {
        "owner": "a=b",
        "tarnfs.ordering": "ts",
        "tarnfs.maintenance": "true",
        "history.expire.max-snapshot-age-ms": str(90 * 86_400_000),
        "history.expire.min-snapshots-to-keep": "10",
    }
    assert expected.items() <= stored.properties.items()
    assert stored.format_version == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--columns", "a double, b int", "--key", "a"], "float or double"),
        (["--columns", "a int", "--key", "b"], 'no column "b"'),
        (["--columns", "a int", "--partition-by", "a"], "every column"),
        (["--columns", "a int", "--set", "tarnfs.grace=soon"], "tarnfs.grace"),
        (["--columns", "a int", "--set", "tarnfs.date-order=ymd"], "tarnfs.date-order"),
        (["--columns", "a int", "--format-version", "1"], "is 2 or 3 for Iceberg"),
        (["--like", "absent.csv"], "absent.csv"),
        (["--from", "absent"], "no Iceberg, Hudi or Delta table"),
        ([], "--columns"),
    ],
)
def test_create_refuses_what_cannot_work_and_stores_nothing(tarnfs, warehouse, flags, message):
    assert message in tarnfs.fails("create", warehouse / "t", *flags)
    assert not list(warehouse.iterdir())


def test_create_leaves_an_existing_table_alone(table):
    assert "already" in table.fails("create", "--columns", "a int")
    assert table.rows() == ROWS


def test_create_like_takes_columns_with_awkward_names_and_no_rows(tarnfs, tmp_path):
    (tmp_path / "f.csv").write_text("Order ID,Zip,Total (EUR)\n1,007,5\n")
    flags = ["--key", "order id", "--sort-by", "Total (EUR) desc", "--partition-by", "Zip"]
    assert json.loads(tarnfs("create", "wh/t", "--like", "f.csv", *flags, "--json"))["rows"] == 0
    tarnfs("put", "wh/t", "f.csv")
    assert tarnfs("cat", "wh/t").split() == (tmp_path / "f.csv").read_text().split()


def test_create_from_copies_rows_key_ordering_and_partitioning(tarnfs, warehouse, table):
    table("alter", "drop-column", "value")
    table("alter", "add-column", "value", "struct<n int>")
    tarnfs("put", table.location, "-", stdin='{"id":1,"part":"b","ts":2,"value":{"n":7}}\n')
    tarnfs("create", warehouse / "copy", "--from", table.location)

    copy = pyiceberg_table(warehouse / "copy")
    assert rows(copy.scan().to_arrow()) == rows(table.records())
    assert copy.schema().identifier_field_names() == {"id"}
    assert copy.properties["tarnfs.ordering"] == "ts"
    assert [field.name for field in copy.spec().fields] == ["part"]


def test_create_from_keeps_settings_unless_flags_replace_them(tarnfs, warehouse):
    kept = {"tarnfs.time-zone": "Asia/Shanghai", "write.metadata.metrics.column.value": "none"}
    source = Table(tarnfs, warehouse / "t", tarnfs__grace="2h", tarnfs__writers_take_turns="true")
    source("alter", "set", *(f"{key}={value}" for key, value in kept.items()))
    source.put(ROWS[:1], "--delete")
    tarnfs("create", "wh/copy", "--from", source.location, "--set", "tarnfs.grace=5m")
    copied = pyiceberg_table(warehouse / "copy").properties
    assert copied.items() >= (kept | {"tarnfs.grace": "5m"}).items()
    assert not copied.keys() & {"tarnfs.writers-take-turns", "tarnfs.remembered-deletes"}


@pytest.mark.parametrize(
    ("column", "kind", "formats", "transform"),
    [
        ("at", "SCALAR", ["", "yyyy/MM"], "month"),
        ("b", "DATE_STRING", ["yyyy-MM-dd", "yyyy/MM/dd"], "identity"),
        ("b", "DATE_STRING", ["yyyy-MM-dd'T'HH:mm", "yyyy/MM/dd/HH"], "truncate[13]"),
        ("ts", "EPOCHMILLISECONDS", ["", "yyyyMMdd"], "truncate[86400000]"),
        ("ts", "UNIX_TIMESTAMP", ["", "yyyy"], None),
    ],
)
def test_create_from_keeps_the_periods_of_a_hudi_tables_timestamp_partitions(
    tarnfs, warehouse, column, kind, formats, transform
):
    names = ["timestamp.type", "input.dateformat", "output.dateformat"]
    settings = {f"keygen.timebased.{n}": v for n, v in zip(names, [kind, *formats], strict=True)}
    settings |= {"table.keygenerator.type": "TIMESTAMP", "table.partition.fields": column}
    source = hudi_writer.Table(warehouse / "t", 9, properties=settings)
    source.columns["at"] = "date"
    row = {"id": 1, "ts": 1, "b": "2025-01-15", "at": datetime.date(2025, 1, 15)}
    source.begin().base("2025/01/g", [row]).commit()
    said = tarnfs("create", "wh/copy", "--from", "wh/t")
    copy = pyiceberg_table(warehouse / "copy")
    fields = [
        (copy.schema().find_column_name(f.source_id), str(f.transform)) for f in copy.spec().fields
    ]
    assert fields == ([(column, transform)] if transform else [])
    assert ("partition-by" in said) == (transform is None)


def test_create_from_never_folds_rows_of_one_key_silently(tarnfs, warehouse, table):
    source = pa.table({"id": [1, 1, 2], "part": ["a", "b", "b"]})
    write_deltalake(warehouse / "delta", source, partition_by=["part"])
    assert "1 more lost" in tarnfs("create", "wh/keyed", "--from", "wh/delta", "--key", "id")
    tarnfs("create", "wh/copy", "--from", "wh/delta", "--key", "id,part")
    assert rows(read_with_pyiceberg(warehouse / "copy")) == rows(source)

    repeat_a_key(warehouse / "t")
    assert "a key is repeated in 1" in tarnfs("create", "wh/whole", "--from", table.location)
    assert rows(read_with_pyiceberg(warehouse / "whole")) == rows(table.records())
    tarnfs("put", "wh/whole", "-", stdin="id,part,ts\n2,c,5\n1,c,0\n")
    assert sorted(read_with_duckdb(warehouse / "whole")["part"].to_pylist()) == ["a", "c"]


def test_every_public_table_verifies_and_can_be_copied(tarnfs, shared, warehouse, subtests):
    for source in json.loads((shared / "tables/index.json").read_text())["tables"]:
        with subtests.test(source["name"]):
            location, copy = shared / source["path"], warehouse / source["name"]
            expected = pq.read_table(shared / source["expected"]["path"])
            assert json.loads(tarnfs("verify", location, "--json"))["rows"] == expected.num_rows
            tarnfs("create", copy, "--from", location)
            tarnfs.sh(f"tarnfs cat '{copy}' --format parquet > copy.parquet")
            assert rows(pq.read_table(tarnfs.directory / "copy.parquet")) == rows(expected)


def test_alter_keeps_values_with_their_columns(tarnfs, warehouse):
    location = warehouse / "t"
    columns = "id int, ts int, price decimal(5,2), note string, gone string"
    tarnfs("create", location, "--columns", columns, "--key", "id", "--ordering", "ts")
    tarnfs("put", location, "-", stdin="id,ts,price,note,gone\n1,5,1.50,old,x\n2,5,2.50,old,x\n")
    tarnfs.sh("""
        tarnfs alter wh/t rename-column note remark
        tarnfs alter wh/t add-column 'note string'
        tarnfs alter wh/t drop-column gone --cache-dir other-cache
        tarnfs alter wh/t widen-column price 'decimal(12,2)'
        tarnfs alter wh/t widen-column id bigint
        tarnfs alter wh/t widen-column ts bigint
        tarnfs alter wh/t rename-column ts seen
    """)
    drop = f"id,seen,price,note\n1,4,9.00,stale\n2,6,123456.00,new\n{2**40},1,0.00,\n"
    tarnfs("put", location, "-", stdin=drop)

    expected = [
        {"id": 1, "seen": 5, "price": Decimal("1.50"), "remark": "old", "note": None},
        {"id": 2, "seen": 6, "price": Decimal("123456.00"), "remark": "old", "note": "new"},
        {"id": 2**40, "seen": 1, "price": Decimal("0.00"), "remark": None, "note": None},
    ]
    assert rows(read_with_duckdb(location)) == rows(expected)
    tarnfs("compact", location)
    assert rows(read_with_pyiceberg(location)) == rows(expected)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["widen-column", "ts", "int"], "cannot change"),
        (["drop-column", "id"], "key"),
        (["rename-column", "part", "value"], "already a column"),
        (["unset", "tarnfs.last-orphan-sweep"], "not a property of tarnfs"),
        (["set", "tarnfs.ordering=absent"], "ordering"),
        (["drop-partition", "part=z"], "no partition part=z; it has part="),
        (["drop-partition", "value=one"], "not partitioned by"),
    ],
)
def test_alter_refuses_and_changes_nothing(table, args, message):
    before = table.stored()
    assert message in table.fails("alter", *args)
    assert table.stored() == before


def test_a_key_is_still_found_after_the_partitioning_and_the_format_change(table):
    table("alter", "partition-by", "bucket(4,id)")
    table.put([(1, "c", 2, "moved")])
    table("alter", "set", "format-version=3")
    table.put([(2, "c", 2, "moved")])
    table("compact")
    assert table.rows() == [(1, "c", 2, "moved"), (2, "c", 2, "moved"), ROWS[2]]
    assert rows(read_with_duckdb(table.location)) == rows(table.records())


def test_two_partition_fields_never_share_a_name(table):
    for term in ("bucket(4,id)", "bucket(8,id)", "bucket(4,id)", "bucket(2,id),truncate(1,part)"):
        table("alter", "partition-by", term)
    specs = pyiceberg_table(table.location).specs().values()
    fields = {(field.name, str(field.transform)) for spec in specs for field in spec.fields}
    assert len(dict(fields)) == len(fields) == 5


def test_a_columns_write_properties_follow_its_rename_and_go_with_it(table):
    def settings():
        properties = pyiceberg_table(table.location).properties
        return {key.partition(".column.")[2] for key in properties if ".column." in key}

    table("alter", "add-column", "card", "struct<number string, kind string>")
    prefixes = ["write.metadata.metrics.column", "write.parquet.bloom-filter-enabled.column"]
    table("alter", "set", f"{prefixes[0]}.card.number=none", f"{prefixes[1]}.value=true")
    table("alter", "rename-column", "card", "payment")
    assert settings() == {"payment.number", "value"}
    table("alter", "drop-column", "value")
    assert settings() == {"payment.number"}


def test_drop_partition_deletes_its_rows_after_a_dry_run_did_not(table):
    table.put([(2, "b", 2, "moved")])
    assert table("alter", "drop-partition", "part=a", "--dry-run")["rows"] == 1
    assert len(table.history()) == 2
    assert table("alter", "drop-partition", "part=a")["partitions"] == ["part=a"]
    assert table.rows() == [(2, "b", 2, "moved"), ROWS[2]]
    assert rows(read_with_pyiceberg(table.location)) == rows(table.records())
    last = table.history()[-1]
    assert (last["operation"], last["deleted"], last["sources"]) == ("delete", 1, [])


def test_drop_partition_by_a_new_level_waits_for_compaction(table):
    table("alter", "partition-by", "value")
    assert "compact" in table.fails("alter", "drop-partition", "value=one")
    table("compact")
    table("alter", "drop-partition", "value=one")
    assert table.rows() == ROWS[1:]


def test_a_tag_is_made_moved_only_by_force_and_deleted(table):
    first = table("tag", "month-end")["id"]
    table.put([(1, "a", 2, "later")])
    assert "--force" in table.fails("tag", "month-end")
    assert table.rows("--snapshot", "month-end") == ROWS
    assert table("tag", "month-end", "--force")["id"] != first
    table("tag", "month-end", first, "--force")
    table("tag", "month-end", "--delete", "--dry-run")
    assert pyiceberg_table(table.location).refs()["month-end"].snapshot_id == int(first)
    table("tag", "month-end", "--delete")
    assert list(pyiceberg_table(table.location).refs()) == ["main"]
    for args in [["main"], ["main", "--delete"], ["a/b"], ["a..b"], [first], ["x", "12345"]]:
        table.fails("tag", *args)


@pytest.mark.parametrize("version", [2, 3])
def test_a_rollback_restores_rows_and_forgets_undone_deletes(tarnfs, warehouse, version):
    table = Table(tarnfs, warehouse / "t", "--format-version", version)
    table.put(ROWS)
    first = table.history()[0]["snapshot"]
    table.put([(1, "b", 9, "undone")])
    table.put([(2, "a", 9, "")], "--delete")
    table("compact")
    table("rollback", first, "--dry-run")
    assert len(table.rows()) == 2

    table("rollback", first)
    assert table.rows() == ROWS
    assert len(table.history()) == 5
    table.put([(1, "a", 2, "x"), (2, "a", 2, "y")])
    assert table.rows() == [(1, "a", 2, "x"), (2, "a", 2, "y"), ROWS[2]]
    assert rows(read_with_duckdb(table.location)) == rows(table.records())


@pytest.mark.parametrize("pattern", ["data/part=a/*.parquet", "metadata/*-m0.avro"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
def test_verify_names_a_damaged_file_of_an_earlier_snapshot(warehouse, table, pattern, damage):
    victim = next((warehouse / "t").glob(pattern))
    table("alter", "drop-partition", "part=a")
    assert table("verify")["problems"] == []
    damage(victim)
    assert victim.name in table.fails("verify")


def test_verify_sees_damage_that_the_cache_hides(tarnfs, bucket, minio):
    table = Table(tarnfs, f"{bucket}/t")
    table.put(ROWS)
    assert table.rows() == ROWS
    path = pyiceberg_table(table.location, minio).scan().plan_files()[0].file.file_path
    with minio.filesystem().open_input_file(path.removeprefix("s3://")) as file:
        stored = file.read()
    with minio.filesystem().open_output_stream(path.removeprefix("s3://")) as file:
        file.write(stored[:4] + bytes(40) + stored[44:])
    assert path in table.fails("verify")


def test_verify_finds_a_key_that_is_live_twice(warehouse, table):
    repeat_a_key(warehouse / "t")
    assert "more than once: 1" in table.fails("verify")


def test_a_table_can_be_named_by_its_directory_in_a_mount(tarnfs, warehouse):
    mount = tarnfs.mount(warehouse, "--refresh", "0s")
    table = Table(tarnfs, mount / "sales/t")
    table.put(ROWS)
    table("tag", "first")
    assert (mount / "sales/t/refs/first").is_symlink()
    assert read_with_pyiceberg(warehouse / "sales/t").num_rows == 3


def test_progress_shows_on_a_terminal_only(tarnfs, table):
    assert tarnfs.run("verify", table.location).stderr == ""
    screen, terminal = pty.openpty()
    command = [binary(), "verify", table.location]
    subprocess.run(command, env=tarnfs.env | {"TERM": "xterm"}, stderr=terminal, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"verifying" in shown.read(4096)
