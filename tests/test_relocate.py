"""`tarnfs relocate` makes a restored copy writable, and never touches the original."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from harness import pyiceberg_writer as writer
from harness.readers import (
    read_with_delta_rs,
    read_with_duckdb,
    read_with_hudi,
    read_with_pyiceberg,
    rows,
)
from harness.steps import killed_at_each_write, restore
from harness.tables import Table, csv
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField

READERS = {"iceberg": read_with_pyiceberg, "hudi": read_with_hudi, "delta": read_with_delta_rs}
START = [(key, "ab"[key % 2], 1, "old") for key in range(1, 9)]
EXPIRE_ALL = ("expire", "--older-than", "0s", "--retain-last", "1", "--orphans")


def contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def filled(tarnfs, location, *flags):
    table = Table(tarnfs, location, *flags, tarnfs__grace="0s", tarnfs__orphan_age="0s")
    table.put(START)
    table.put([(1, "b", 2, "new"), (2, "a", 2, "new")])
    table("tag", "kept")
    table.put([(3, "b", 5, "")], "--delete")
    return table


@pytest.mark.parametrize("kind", ["iceberg", "iceberg 3", "hudi", "delta"])
def test_a_restored_table_is_written_and_its_expiry_spares_the_original(tarnfs, warehouse, kind):
    kind, _, version = kind.partition(" ")
    flags = ["--format", kind, *(["--format-version", version] if version else [])]
    original = filled(tarnfs, warehouse / "t", *flags)
    saved, expected, tagged = (
        contents(warehouse / "t"),
        original.rows(),
        original.rows("--snapshot", "kept"),
    )
    copy = Table.at(tarnfs, shutil.copytree(warehouse / "t", warehouse / "restored"))
    mount = tarnfs.mount(warehouse, "--no-maintenance")
    if kind == "iceberg":
        assert "tarnfs relocate" in (mount / "restored/table.json").read_text()
    untouched = contents(copy.location)
    assert copy("relocate", "--dry-run")["changed"] == (kind == "iceberg")
    assert contents(copy.location) == untouched

    tarnfs("relocate", mount / "restored")
    assert not copy("relocate")["changed"]
    assert copy.history() == original.history()
    # With the original out of the way, other readers show whose files the copy names.
    (warehouse / "t").rename(warehouse / "away")
    assert rows(READERS[kind](copy.location)) == rows(copy.records()) and copy.rows() == expected
    if kind == "iceberg":
        assert rows(read_with_duckdb(copy.location)) == rows(copy.records())
    (warehouse / "away").rename(warehouse / "t")

    (mount / "restored/inbox/more.csv").write_text(csv([(3, "b", 4, "late"), (4, "a", 2, "new")]))
    copy("compact")
    assert copy(*EXPIRE_ALL)["files"]
    assert copy.rows("--snapshot", "kept") == tagged
    copy("tag", "kept", "--delete")
    copy(*EXPIRE_ALL)
    assert copy.rows() == [(4, "a", 2, "new") if row[0] == 4 else row for row in expected]
    assert rows(READERS[kind](copy.location)) == rows(copy.records())
    assert not copy("verify")["problems"]
    assert contents(warehouse / "t") == saved


def test_the_moved_table_of_a_catalog_with_another_writers_deletes(tarnfs, warehouse):
    schema = Schema(NestedField(1, "id", LongType(), required=True), identifier_field_ids=[1])
    table = writer.create(warehouse / "t", schema, naming="{:05}-a.metadata.json")
    for first in (0, 3):
        writer.append(table, [{"id": first + n} for n in range(3)])
    paths = sorted(task.file.file_path for task in table.scan().plan_files())
    writer.add_deletes(table, pa.table({"file_path": paths, "pos": [1, 1]}))
    moved = Table.at(tarnfs, (warehouse / "t").rename(warehouse / "moved"))
    assert moved("relocate") == {"dry_run": False, "changed": True, "notes": []}
    tarnfs("put", moved.location, "-", stdin="id\n9\n")
    assert sorted(read_with_pyiceberg(moved.location)["id"].to_pylist()) == [0, 2, 3, 5, 9]
    assert sorted(it["id"] for it in moved.records()) == [0, 2, 3, 5, 9]


def test_killing_it_at_any_write_on_another_store(tarnfs, warehouse, bucket, minio, gate):
    original = filled(tarnfs, warehouse / "t")
    files = {
        f"{bucket[5:]}/t/{it.relative_to(warehouse / 't')}": it.read_bytes()
        for it in original.stored()
    }
    restore(minio, bucket, files)
    expected, copy = rows(original.records()), Table.at(tarnfs, f"{bucket}/t")
    shutil.rmtree(original.location)
    kills = killed_at_each_write(tarnfs, minio, gate, bucket, "relocate", copy.location, stride=2)
    for writes in kills:
        assert rows(copy.records()) == expected, writes
        copy("relocate")
        assert rows(read_with_pyiceberg(copy.location, minio)) == expected
    assert writes > 8


def test_a_copy_that_is_not_whole_or_not_its_own_is_refused(tarnfs, warehouse):
    filled(tarnfs, warehouse / "t")
    copy = Table.at(tarnfs, shutil.copytree(warehouse / "t", warehouse / "copy"))
    shutil.rmtree(warehouse / "copy/data/part=a")
    assert "not whole" in copy.fails("relocate")
    (warehouse / "copy/data/part=a").symlink_to(warehouse / "t/data/part=a")
    assert "link out of the table" in copy.fails("relocate")


def test_a_snapshot_that_the_backup_lacks_is_left_out(tarnfs, warehouse):
    first = filled(tarnfs, warehouse / "t").history()[0]["id"]
    copy = Table.at(tarnfs, shutil.copytree(warehouse / "t", warehouse / "copy"))
    next((warehouse / "copy/metadata").glob(f"snap-{first}-*")).unlink()
    assert first in copy("relocate")["notes"][0]
    assert len(copy.history()) == 2 and not copy("verify")["problems"]


def test_a_delta_log_that_names_whole_paths(tarnfs, warehouse):
    write_deltalake(warehouse / "t", pa.table({"id": [1, 2]}))
    commit = warehouse / "t/_delta_log/00000000000000000000.json"
    actions = [json.loads(line) for line in commit.read_text().splitlines()]
    for add in (action["add"] for action in actions if "add" in action):
        add["path"] = f"file://{warehouse}/t/{add['path']}"
    commit.write_text("".join(json.dumps(action) + "\n" for action in actions))
    moved = Table.at(tarnfs, (warehouse / "t").rename(warehouse / "moved"))
    allow = ("--allow-path", warehouse)
    moved("adopt", "--key", "id", *allow)
    assert moved("relocate", *allow)["changed"]
    assert sorted(it["id"] for it in moved.records()) == [1, 2]
    assert sorted(read_with_delta_rs(moved.location)["id"].to_pylist()) == [1, 2]


def test_a_hudi_copy_stops_taking_its_lock_in_the_original(tarnfs, warehouse):
    original = filled(tarnfs, warehouse / "t", "--format", "hudi")
    setting = f"hoodie.write.lock.filesystem.path={warehouse}/t/.hoodie"
    original("adopt", "--lock", "filesystem", "--set", setting)
    copy = Table.at(tarnfs, shutil.copytree(warehouse / "t", warehouse / "copy"))
    shutil.rmtree(original.location)
    assert f"{warehouse}/copy/.hoodie" in copy("relocate")["notes"][0]
    copy.put([(9, "a", 1, "new")])
    assert not (warehouse / "t").exists()
