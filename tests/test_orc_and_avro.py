"""Iceberg tables whose files are ORC or Avro. `engines/test_orc_avro.py` has those of Spark."""

import json
import random

import pyarrow as pa
import pyarrow.orc
import pytest
from harness import pyiceberg_writer as writer
from harness.readers import read_views, read_with_pyiceberg, rows
from harness.tables import Table
from pyiceberg.avro.file import AvroOutputFile
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.typedef import Record
from pyiceberg.types import ListType, LongType, NestedField, StringType

SCHEMA = Schema(
    NestedField(1, "id", LongType(), required=True),
    NestedField(2, "name", StringType()),
    NestedField(3, "scores", ListType(4, LongType())),
    identifier_field_ids=[1],
)
ROWS = [{"id": n, "name": f"name {n}" if n % 3 else None, "scores": [n, -n]} for n in range(50)]


def stored_as(kind, location, has_ids=True):
    """A table of one file in that format, and the file."""
    table, file = writer.create(location, SCHEMA), location / f"data/rows.{kind.lower()}"
    file.parent.mkdir()
    if kind == "ORC":
        fields = [("id", pa.int64()), ("name", pa.string()), ("scores", pa.list_(pa.int64()))]
        labelled = [
            pa.field(*field, metadata={"iceberg.id": str(number)} if has_ids else None)
            for number, field in enumerate(fields, 1)
        ]
        pyarrow.orc.write_table(
            pa.Table.from_pylist(ROWS, pa.schema(labelled)), file, compression="zlib"
        )
    else:
        with AvroOutputFile(table.io.new_output(str(file)), SCHEMA, "row") as out:
            for start in (0, 25):
                out.write_block([Record(*row.values()) for row in ROWS[start : start + 25]])
    entry = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=str(file),
        file_format=FileFormat(kind),
        partition=Record(),
        record_count=len(ROWS),
        file_size_in_bytes=file.stat().st_size,
    )
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(entry)
    return table, file


@pytest.mark.parametrize("kind", ["ORC", "AVRO"])
def test_they_read_as_views_and_take_drops_and_compaction(tarnfs, warehouse, kind):
    stored, file = stored_as(kind, warehouse / "t")
    stored.update_schema().rename_column("name", "label").commit()
    expected = [{"id": it["id"], "label": it["name"], "scores": it["scores"]} for it in ROWS]
    mount, table = tarnfs.mount(warehouse, "--no-maintenance"), Table.at(tarnfs, warehouse / "t")
    assert rows(read_views(mount / "t/current")) == rows(expected)
    assert json.loads((mount / "t/files.jsonl").read_text())["file"] == str(file)

    (mount / "t/inbox/fix.csv").write_text("id,label\n7,seven\n")
    expected[7]["label"] = "seven"
    assert rows(read_views(mount / "t/current")) == rows(expected)
    for key in (3, 7):
        assert json.loads((mount / f"t/lookup/id={key}.jsonl").read_text()) == expected[key]
    assert not table("verify")["problems"]
    table("compact")
    assert rows(read_with_pyiceberg(table.location)) == rows(expected)


def test_an_orc_file_from_hive_is_read_by_the_name_mapping(tarnfs, warehouse):
    stored, _ = stored_as("ORC", warehouse / "t", has_ids=False)
    table = Table.at(tarnfs, warehouse / "t")
    assert "name-mapping" in table.fails("cat")
    mapping = {"schema.name-mapping.default": SCHEMA.name_mapping.model_dump_json()}
    stored.transaction().set_properties(mapping).commit_transaction()
    assert table.records() == ROWS


@pytest.mark.parametrize("kind", ["ORC", "AVRO"])
def test_a_cut_file_is_an_error_and_no_damage_ends_the_process(tarnfs, warehouse, kind):
    _, file = stored_as(kind, warehouse / "t")
    whole, draw = file.read_bytes(), random.Random(16)
    between_blocks = whole.rfind(whole[-16:], 0, -16) + 16
    for length in (0, len(whole) // 2, len(whole) - 1, between_blocks):
        file.write_bytes(whole[:length])
        assert file.name in tarnfs.fails("cat", warehouse / "t")
    for _ in range(25):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        file.write_bytes(damaged)
        assert tarnfs.run("cat", warehouse / "t").returncode in (0, 1)
