"""Iceberg tables that PyIceberg wrote, through a mount; and what others make of our commits."""

import datetime
import decimal
import json
import os
import shutil
import uuid
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import pyiceberg_writer as writer
from harness.product import wait_for
from harness.pyiceberg_writer import append
from harness.readers import (
    metadata_file,
    pyiceberg_table,
    read_views,
    read_with_duckdb,
    read_with_pyiceberg,
    rows,
)
from pyiceberg.expressions import EqualTo
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import IntegerType, LongType, NestedField, StringType, StructType

SCHEMA = Schema(
    NestedField(1, "id", IntegerType(), required=True),
    NestedField(2, "region", StringType()),
    NestedField(3, "note", StringType()),
    identifier_field_ids=[1],
)
BY_REGION = PartitionSpec(PartitionField(2, 1000, IdentityTransform(), "region"))


def row(number, region="eu", note="x"):
    return {"id": number, "region": region, "note": note}


def ids(directory):
    return sorted(read_views(directory)["id"].to_pylist())


def described(mount, name="t"):
    return json.loads((mount / f"{name}/table.json").read_text())


def rewrite_manifest(table, **fields):
    """Changes every file entry of the newest manifest, as another writer might."""
    path = Path(table.current_snapshot().manifests(table.io)[0].manifest_path[len("file://") :])
    with path.open("rb") as file:
        reader = fastavro.reader(file)
        schema, entries = json.loads(reader.metadata["avro.schema"]), list(reader)
    for entry in entries:
        entry["data_file"] |= fields
    with path.open("wb") as file:
        fastavro.writer(file, schema, entries)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "naming", ["v{}.metadata.json", "v{}.gz.metadata.json", "{:05}-5e1f.gz.metadata.json"]
)
def test_another_writers_commits_appear_whatever_its_metadata_is_named(
    tarnfs, warehouse, naming, version
):
    table = writer.create(warehouse / "t", SCHEMA, BY_REGION, naming, version)
    append(table, [row(1), row(2, "us"), row(3, None)])
    mount = tarnfs.mount(warehouse)
    assert rows(read_views(mount / "t/current")) == rows(table.scan().to_arrow())
    assert described(mount)["writable"] == (version == 2 and naming.startswith("v"))
    listed = next((mount / "t/current/region=eu").iterdir())
    table.delete("id = 1")
    wait_for(lambda: len(os.listdir(mount / "t/snapshots")) == 2, "the second snapshot")
    assert ids(mount / "t/current") == [2, 3]
    assert pq.ParquetFile(listed).read()["id"].to_pylist() == [1]


@pytest.mark.parametrize("hint", [None, "", "1", "40"])
def test_a_copy_reads_its_own_newest_files_whatever_the_hint(tarnfs, warehouse, tmp_path, hint):
    table = writer.create(tmp_path / "original", SCHEMA)
    append(table, [row(1), row(2)])
    append(table, [row(3)])
    shutil.copytree(tmp_path / "original", warehouse / "t")
    shutil.rmtree(tmp_path / "original")
    if hint is not None:
        (warehouse / "t/metadata/version-hint.text").write_text(hint)
    mount = tarnfs.mount(warehouse)
    assert ids(mount / "t/current") == [1, 2, 3]
    assert not described(mount)["writable"]
    assert "copied" in (mount / "t/table.json").read_text()


def test_a_file_outside_the_warehouse_is_read_only_once_allowed(tarnfs, warehouse, tmp_path):
    outside = tmp_path / "private/rows.parquet"
    outside.parent.mkdir()
    plain = pa.schema([pa.field("id", pa.int32(), False), ("region", pa.string())])
    pq.write_table(pa.Table.from_pylist([row(7)], plain), outside)
    table = writer.create(warehouse / "t", SCHEMA)
    table.add_files([str(outside)])
    table.update_schema().rename_column("region", "area").commit()

    mount = tarnfs.mount(warehouse)
    with pytest.raises(OSError):
        os.listdir(mount / "t/current")
    assert "--allow-path" in mount.errors()
    allowed = tarnfs.mount(warehouse, "--allow-path", outside.parent)
    assert read_views(allowed / "t/current").to_pylist() == [{"id": 7, "area": "eu", "note": None}]


@pytest.mark.parametrize("route", ["dots", "link"])
def test_no_spelling_leads_out_of_the_warehouse(tarnfs, warehouse, tmp_path, route):
    table = writer.create(warehouse / "t", SCHEMA)
    append(table, [row(1)])
    stored = next((warehouse / "t/data").iterdir())
    stored.rename(tmp_path / "private.parquet")
    if route == "link":
        stored.symlink_to(tmp_path / "private.parquet")
    else:
        rewrite_manifest(table, file_path=f"{table.location()}/../../private.parquet")
    assert "outside the warehouse" in tarnfs.fails("cat", warehouse / "t")


@pytest.mark.parametrize("kind", ["ORC", "AVRO"])
def test_a_file_that_is_not_in_its_stated_format_is_an_error(tarnfs, warehouse, kind):
    for name in ("other", "t"):
        table = writer.create(warehouse / name, SCHEMA)
        append(table, [row(1)])
    append(table, [row(2)])
    rewrite_manifest(table, file_format=kind)
    mount = tarnfs.mount(warehouse)
    with pytest.raises(OSError):
        (mount / "t/current.csv").read_text()
    assert kind in mount.errors().upper() and kind in (mount / "t/table.json").read_text().upper()
    assert ids(mount / "other/current") == [1]


def test_values_follow_their_column_through_schema_evolution(tarnfs, warehouse):
    table = writer.create(warehouse / "t", SCHEMA, BY_REGION)
    append(table, [row(1, note="old")])
    first = table.current_snapshot().snapshot_id
    table.update_schema().rename_column("note", "remark").update_column("id", LongType()).commit()
    table.update_schema().add_column("note", StringType()).commit()
    append(table, [row(2**40, note="new") | {"remark": "second"}])
    mount = tarnfs.mount(warehouse)
    expected = [
        row(1, note=None) | {"remark": "old"},
        row(2**40, note="new") | {"remark": "second"},
    ]
    assert rows(read_views(mount / "t/current")) == rows(expected)
    assert rows(read_views(mount / f"t/snapshots/{first}")) == rows([row(1, note="old")])


def test_an_empty_struct_default_takes_the_defaults_of_its_fields(tarnfs, warehouse):
    table = warehouse / "t"
    tarnfs("create", table, "--columns", "id int", "--key", "id", "--format-version", 3)
    tarnfs("put", table, "-", stdin="id\n1\n")

    def field(number, name, of, old=None, new=None):
        defaults = {} if old is None else {"initial-default": old, "write-default": new}
        return {"id": number, "name": name, "required": False, "type": of, **defaults}

    def struct(*fields):
        return {"type": "struct", "fields": fields}

    inner = field(5, "inner", struct(field(6, "z", "string", "old", "new")), {}, {})
    point = struct(field(3, "x", "int", 1, 2), field(4, "y", "int"), inner)
    file = Path(metadata_file(table))
    metadata = json.loads(file.read_text())
    metadata["schemas"][0]["fields"].append(field(2, "point", point, {}, {}))
    file.write_text(json.dumps(metadata | {"last-column-id": 6}))

    mount = tarnfs.mount(warehouse)
    (mount / "t/inbox/more.csv").write_text("id\n2\n")
    old = {"id": 1, "point": {"x": 1, "y": None, "inner": {"z": "old"}}}
    new = {"id": 2, "point": {"x": 2, "y": None, "inner": {"z": "new"}}}
    assert rows(read_views(mount / "t/current")) == rows([old, new])
    (schema,) = json.loads(Path(metadata_file(table)).read_text())["schemas"]
    assert schema["fields"][1]["initial-default"] == {}
    tarnfs("compact", table)
    assert rows(read_views(tarnfs.mount(warehouse) / "t/current")) == rows([old, new])


def test_partition_evolution_shows_the_levels_that_every_spec_shares(tarnfs, warehouse):
    table = writer.create(warehouse / "t", SCHEMA, BY_REGION)
    append(table, [row(1)])
    table.update_spec().add_identity("note").commit()
    append(table, [row(2, "us")])
    both = table.current_snapshot().snapshot_id
    mount = tarnfs.mount(warehouse)
    assert sorted(os.listdir(mount / "t/current")) == ["region=eu", "region=us"]
    listed = next((mount / "t/current/region=us").iterdir())

    table.update_spec().remove_field("region").commit()
    append(table, [row(3)])
    later = tarnfs.mount(warehouse)
    assert all(path.is_file() for path in (later / "t/current").iterdir())
    assert rows(read_views(later / "t/current")) == rows([row(1), row(2, "us"), row(3)])
    assert sorted(os.listdir(later / f"t/snapshots/{both}")) == ["region=eu", "region=us"]
    superseded = later.path / listed.relative_to(mount.path)
    assert pq.ParquetFile(superseded).read().to_pylist() == [{"id": 2, "note": "x"}]


@pytest.mark.parametrize("version", [1, 2])
def test_history_that_pyiceberg_expired_is_not_answered_for(tarnfs, warehouse, version):
    table = writer.create(warehouse / "t", SCHEMA, version=version)
    for number in range(3):
        append(table, [row(number)])
    first, middle, last = table.snapshots()
    table.maintenance.expire_snapshots().by_id(middle.snapshot_id).commit()
    mount = tarnfs.mount(warehouse)
    assert ids(mount / f"t/changes/{first.snapshot_id}") == [0]
    assert ids(mount / f"t/changes/{first.snapshot_id}..main") == [1, 2]
    assert "expired" in tarnfs.fails("cat", warehouse / "t", "--changes", str(last.snapshot_id))

    def as_of(snapshot):
        time = datetime.datetime.fromtimestamp((snapshot.timestamp_ms + 0.5) / 1000, datetime.UTC)
        return mount / f"t/as-of/{time.isoformat()}"

    assert not as_of(middle).exists()
    assert ids(as_of(last)) == [0, 1, 2]


def test_the_changes_of_replacing_a_table_delete_its_rows(tarnfs, warehouse):
    table = writer.create(warehouse / "t", SCHEMA)
    append(table, [row(1)])
    table.overwrite(pa.Table.from_pylist([row(2)], SCHEMA.as_arrow()))
    # As REPLACE TABLE leaves it: one commit with no parent, straight after the old rows.
    file = Path(metadata_file(warehouse / "t"))
    metadata = json.loads(file.read_text())
    old, _, new = metadata["snapshots"]
    del new["parent-snapshot-id"], metadata["snapshots"][1], metadata["snapshot-log"][1]
    old["sequence-number"] = new["sequence-number"] - 1
    file.write_text(json.dumps(metadata))
    changes = read_views(tarnfs.mount(warehouse) / "t/changes/main").to_pylist()
    assert {change["id"]: change["_op"] for change in changes} == {1: "delete", 2: "insert"}


def test_branches_and_tags_are_links_and_only_main_is_current(tarnfs, warehouse):
    table = writer.create(warehouse / "t", SCHEMA)
    append(table, [row(1)])
    first = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_tag(first, "audited").create_branch(first, "trial").commit()
    append(table, [row(2)])
    append(table, [row(3)], branch="trial")
    mount = tarnfs.mount(warehouse)
    found = {ref.name: ids(ref) for ref in (mount / "t/refs").iterdir()}
    assert found == {"audited": [1], "main": [1, 2], "trial": [1, 3]}
    now = datetime.datetime.now(datetime.UTC).isoformat()
    assert ids(mount / f"t/as-of/{now}") == ids(mount / "t/current") == [1, 2]

    (mount / "t/inbox/more.jsonl").write_text(json.dumps(row(4)))
    refs = pyiceberg_table(warehouse / "t").refs()
    assert refs["trial"] == table.refs()["trial"] and refs["audited"] == table.refs()["audited"]


POSITIONS = pa.schema(
    pa.field(name, of, False, {"PARQUET:field_id": str(number)})
    for name, of, number in [
        ("file_path", pa.string(), 2147483546),
        ("pos", pa.int64(), 2147483545),
    ]
)


def test_position_deletes_apply_out_of_order_and_repeated(tarnfs, warehouse):
    table = writer.create(warehouse / "t", SCHEMA)
    append(table, [row(key) for key in range(6)])
    [path] = (task.file.file_path for task in table.scan().plan_files())
    writer.add_deletes(table, pa.table([[path] * 5, [2, 4, 4, 0, 3]], schema=POSITIONS))
    assert ids(tarnfs.mount(warehouse) / "t/current") == [1, 5]


def test_equality_and_shared_position_deletes_apply_and_take_upserts(tarnfs, warehouse):
    table = writer.create(warehouse / "t", SCHEMA)
    append(table, [row(1), row(2), row(3, note=None), row(4)])
    append(table, [row(5), row(6)])
    paths = sorted(task.file.file_path for task in table.scan().plan_files())
    writer.add_deletes(table, pa.table([paths, [0, 0]], schema=POSITIONS))
    for field_id, name, value in [(1, "id", 2), (3, "note", None)]:
        column = pa.schema([table.schema().as_arrow().field(name)])
        writer.add_deletes(table, pa.table([[value]], schema=column), [field_id])
    append(table, [row(2, note=None)])
    mount = tarnfs.mount(warehouse)
    assert ids(mount / "t/current") == [2, 4, 6]

    (mount / "t/inbox/change.jsonl").write_text(json.dumps(row(4, note="changed")))
    expected = rows([row(2, note=None), row(4, note="changed"), row(6)])
    assert rows(read_views(mount / "t/current")) == expected
    assert rows(read_with_duckdb(warehouse / "t")) == expected


def test_an_equality_delete_on_a_nested_field_takes_a_null_struct_for_null(tarnfs, warehouse):
    parts = [NestedField(3, "city", StringType()), NestedField(4, "zip", StringType())]
    schema = Schema(SCHEMA.fields[0], NestedField(2, "address", StructType(*parts)))
    table = writer.create(warehouse / "t", schema)
    addresses = [{"city": "a", "zip": "1"}, {"city": "a", "zip": "2"}, {"city": "a"}, None]
    append(table, [{"id": number, "address": at} for number, at in enumerate(addresses)])
    column = pa.schema([table.schema().as_arrow().field("address")])
    writer.add_deletes(table, pa.table([[{"zip": "1"}, {"city": "b"}]], schema=column), [4])
    assert json.loads(tarnfs("cat", warehouse / "t", "--format", "jsonl"))["id"] == 1


@pytest.mark.parametrize("version", [2, 3])
def test_others_read_every_snapshot_as_manifests_merge(tarnfs, any_warehouse, version):
    warehouse, minio = any_warehouse
    table = f"{warehouse}/t"
    columns = "id int, region string, note string"
    flags = ["--key", "id", "--partition-by", "region", "--format-version", version]
    tarnfs("create", table, "--columns", columns, *flags)
    mount, model, states = tarnfs.mount(warehouse, "--no-maintenance"), {}, []
    for step in range(24):
        drop = [row(number, f"r{step % 3}", f"s{step}") for number in (step, step // 2, 100 + step)]
        (mount / "t/inbox/drop.jsonl").write_text("\n".join(map(json.dumps, drop)))
        model |= {each["id"]: each for each in drop}
        states.append(rows(model.values()))
    assert rows(read_with_duckdb(table, minio)) == states[-1]
    stored = pyiceberg_table(table, minio)
    for snapshot, state in list(zip(stored.snapshots(), states, strict=True))[2::7]:
        assert rows(stored.scan(snapshot_id=snapshot.snapshot_id).to_arrow()) == state
    summary = stored.current_snapshot().summary
    assert int(summary["total-records"]) - int(summary["total-position-deletes"]) == len(model)
    assert len(stored.current_snapshot().manifests(stored.io)) < 16
    pruned = stored.scan(row_filter="region = 'r1' and id > 110").to_arrow()
    assert sorted(pruned["id"].to_pylist()) == [113, 116, 119, 122]

    tarnfs("rollback", table, stored.snapshots()[4].snapshot_id)
    assert rows(read_with_pyiceberg(table, minio)) == states[4]
    assert rows(read_with_duckdb(table, minio)) == states[4]


@pytest.mark.parametrize(
    ("of", "value"),
    [
        ("boolean", True),
        ("bigint", -(2**40)),
        ("double", -1.5),
        ("decimal(20,2)", decimal.Decimal("-1.28")),
        ("date", datetime.date(1969, 12, 31)),
        ("timestamp", datetime.datetime(2025, 1, 15, 10, 30)),
        ("string", "a/b: 北京%2F"),
    ],
)
def test_others_prune_by_partition_values_of_any_type_and_name(tarnfs, warehouse, of, value):
    table = warehouse / "t"
    flags = ["--key", "id", "--partition-by", '"1st part"']
    tarnfs("create", table, "--columns", f'id int, "1st part" {of}', *flags)
    text = value if isinstance(value, int | float) else str(value)
    for drop in (
        [{"id": 1, "1st part": text}, {"id": 2, "1st part": text}],
        [{"id": 2, "1st part": None}],
    ):
        (tarnfs.directory / "drop.json").write_text(json.dumps(drop))
        tarnfs("put", table, "drop.json")
    expected = rows([{"id": 1, "1st part": value}, {"id": 2, "1st part": None}])
    assert rows(read_with_pyiceberg(table)) == expected
    found = pyiceberg_table(table).scan(row_filter=EqualTo("1st part", value)).plan_files()
    assert [task.file.record_count for task in found] == [2]


def test_others_read_uuid_partitions(tarnfs, warehouse):
    # PyIceberg finds no partition equal to a UUID, so this cannot join the test above.
    table, values = warehouse / "t", [uuid.UUID(int=5), uuid.UUID(int=2**127 + 5)]
    tarnfs("create", table, "--columns", "id int, u uuid", "--key", "id", "--partition-by", "u")
    drop = [{"id": number, "u": str(value)} for number, value in enumerate(values)]
    tarnfs("put", table, "-", stdin=json.dumps(drop))
    tasks = pyiceberg_table(table).scan().plan_files()
    assert sorted(task.file.partition[0] for task in tasks) == values
    assert sorted(map(str, read_with_duckdb(table)["u"].to_pylist())) == list(map(str, values))


def test_pyiceberg_and_tarnfs_take_turns_on_one_table(tarnfs, warehouse):
    table = warehouse / "t"
    append(writer.create(table, SCHEMA, BY_REGION), [row(1), row(2, "us")])
    tarnfs("put", table, "-", stdin=json.dumps(row(1, "us", "moved")))
    append(writer.load(table), [row(3)])
    tarnfs("alter", table, "set", "tarnfs.writers-take-turns=true")
    tarnfs("put", table, "--delete", "-", stdin=json.dumps({"id": 2}))
    assert rows(read_with_pyiceberg(table)) == rows([row(1, "us", "moved"), row(3)])
    hint = (table / "metadata/version-hint.text").read_text()
    assert metadata_file(table).endswith(f"/v{hint}.metadata.json")
