"""`list`, `rename` and `drop` by path. The engine tests run them through catalogs."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.fs
import pytest
from harness import readers
from harness.ledger import as_rows
from harness.minio import Minio
from harness.product import wait_for
from harness.steps import objects
from harness.stores import write_stores
from harness.tables import Table, csv

FORMATS = ["iceberg", "hudi", "delta"]
ROWS = [(1, "a", 2, "new"), (3, "b", 1, "three")]
OTHERS_READ = {
    "iceberg": readers.read_with_pyiceberg,
    "hudi": readers.read_with_hudi,
    "delta": readers.read_with_delta_rs,
}


def filled(tarnfs, location, format, **properties):
    """A table with an update, a remembered delete and a compaction in its history."""
    table = Table(tarnfs, location, "--format", format, **properties)
    table.put([(1, "a", 1, "old"), (2, "a", 1, "two"), (3, "b", 1, "three")])
    table.put([(1, "a", 2, "new")])
    table.put([(2, "a", 2, "")], "--delete")
    table("compact")
    return table


def listed(tarnfs, *place):
    lines = tarnfs("list", *place, "--json").splitlines()
    return {table["name"]: table["format"] for table in map(json.loads, lines)}


def test_list_gives_names_that_other_commands_take(tarnfs, any_warehouse):
    warehouse, _ = any_warehouse
    tables = {f"{warehouse}/{it}": it.split("/")[-1] for it in ["a/b/hudi", "a/iceberg", "delta"]}
    for location, format in tables.items():
        Table(tarnfs, location, "--format", format)
    assert list(listed(tarnfs, warehouse).items()) == list(tables.items())
    assert tarnfs("list", f"{warehouse}/a/b/") == f"hudi     {warehouse}/a/b/hudi\n"
    assert listed(tarnfs, f"{warehouse}/delta") == {f"{warehouse}/delta": "delta"}
    mount = tarnfs.mount(warehouse)
    assert tarnfs.sh(f"cd {mount.path}/a && tarnfs list").split()[1::2] == ["b/hudi", "iceberg"]
    assert len(listed(tarnfs, mount.path)) == 3
    assert "no warehouse or namespace" in tarnfs.fails("list", f"{warehouse}/absent")


def test_list_stops_in_a_cycle_of_links(tarnfs, warehouse):
    for name in "ab":
        (warehouse / name).symlink_to(warehouse)
    assert "cycle of links" in tarnfs.fails("list", warehouse)


@pytest.mark.parametrize("format", FORMATS)
def test_a_renamed_table_keeps_its_history_and_takes_drops(tarnfs, warehouse, format):
    table = filled(tarnfs, warehouse / "old", format)
    history = table.history()
    snapshots = {it["id"]: table.rows("--snapshot", it["id"]) for it in history}
    mount = tarnfs.mount(warehouse, "--refresh", "0s")
    assert os.listdir(mount / "old/current")
    tarnfs("rename", mount / "old", mount / "eu/new")
    wait_for(lambda: not (mount / "old").exists(), "the old name to go")
    assert os.listdir(warehouse) == ["eu"]

    table.location = str(warehouse / "eu/new")
    assert table.history() == history
    # The delete of key 2 is remembered, so this older row does not bring it back.
    (mount / "eu/new/inbox/a.csv").write_text(csv([(2, "a", 1, "late"), (4, "b", 1, "four")]))
    tarnfs("rename", "wh/eu/new", "elsewhere")
    found = OTHERS_READ[format](tarnfs.directory / "elsewhere")
    assert readers.rows(found) == as_rows([*ROWS, (4, "b", 1, "four")])
    table.location = str(tarnfs.directory / "elsewhere")
    assert {id: table.rows("--snapshot", id) for id in snapshots} == snapshots
    assert table("drop", "--purge", "--yes")["left"] == []


def test_a_hudi_table_is_not_left_locked_by_its_rename(tarnfs, warehouse):
    filled(tarnfs, warehouse / "old", "hudi")("adopt", "--lock", "filesystem")
    tarnfs("rename", "wh/old", "wh/new")
    assert not (warehouse / "new/.hoodie/lock").exists()
    assert os.listdir(warehouse) == ["new"]


def test_a_rename_that_is_not_safe_changes_nothing(tarnfs, warehouse, bucket):
    iceberg = filled(tarnfs, warehouse / "iceberg", "iceberg", write__data__path=f"{bucket}/data")
    delta = filled(tarnfs, warehouse / "delta", "delta")
    remote = Table(tarnfs, f"{bucket}/delta", "--format", "delta")
    (warehouse / "notes").mkdir()
    (warehouse / "notes/todo.txt").write_text("keep")
    before = set(warehouse.rglob("*"))
    assert "only a catalog" in iceberg.fails("rename", "wh/new")
    assert "object store cannot move" in remote.fails("rename", f"{bucket}/new")
    for new, reason in [
        ("wh/iceberg", "already a table"),
        ("wh/delta", "already a table"),
        ("wh/delta/inner", "inside the table"),
        ("wh/iceberg/inner", "inside the table"),
        ("wh/notes", "not empty"),
        ("wh/.hidden", "start with a dot"),
        (f"{bucket}/new", "another store"),
    ]:
        assert reason in delta.fails("rename", new)
    assert "no Iceberg, Hudi or Delta table" in tarnfs.fails("rename", "wh/notes", "wh/new")
    assert set(warehouse.rglob("*")) == before


def test_an_iceberg_table_that_lacks_a_file_is_not_moved(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t")
    table.put(ROWS)
    lost = next((warehouse / "t/data").rglob("*.parquet"))
    lost.unlink()
    assert lost.name in table.fails("rename", "wh/new")
    assert os.listdir(warehouse) == ["t"]


def test_a_delta_log_with_absolute_paths_is_not_moved(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t", "--format", "delta")
    table.put(ROWS)
    commit = max((warehouse / "t/_delta_log").glob("*.json"))
    commit.write_text(commit.read_text().replace('"path":"', f'"path":"file://{warehouse}/t/'))
    assert "whole path" in table.fails("rename", "wh/new")
    assert table.rows() == ROWS


@pytest.mark.parametrize("format", FORMATS)
def test_drop_keeps_the_files_and_frees_the_name(tarnfs, warehouse, format):
    table = filled(tarnfs, warehouse / "t", format)
    mount = tarnfs.mount(warehouse, "--refresh", "0s", "--no-maintenance")
    assert os.listdir(mount / "t/current")
    kept = Path(json.loads(tarnfs("drop", mount / "t", "--json"))["location"])
    assert os.listdir(mount.path) in ([], [".tarnfs"]) and listed(tarnfs, warehouse) == {}

    assert listed(tarnfs, kept.parent) == {str(kept): format}

    again = Table(tarnfs, warehouse / "t", "--format", format)
    again.put([(9, "z", 1, "another")])
    assert len(tarnfs("cat", kept, "--format", "jsonl").splitlines()) == len(ROWS)
    again("drop", "--purge", "--yes")
    kept.rename(warehouse / "t")
    assert readers.rows(OTHERS_READ[format](warehouse / "t")) == as_rows(ROWS)
    table.put([(4, "b", 1, "four")])


@pytest.mark.parametrize("format", FORMATS)
def test_purge_needs_yes_and_then_leaves_nothing(tarnfs, any_warehouse, format):
    warehouse, minio = any_warehouse
    table = filled(tarnfs, f"{warehouse}/t", format)
    neighbour = Table(tarnfs, f"{warehouse}/t2", "--format", format)
    neighbour.put(ROWS)
    filesystem = minio.filesystem() if minio else pyarrow.fs.LocalFileSystem()

    def stored():
        top = pyarrow.fs.FileSelector(warehouse.removeprefix("s3://"), recursive=True)
        return [it for it in filesystem.get_file_info(top) if "/wh/t2" not in it.path]

    assert "--yes" in table.fails("drop", "--purge")
    if minio:
        assert "--purge --yes" in table.fails("drop")
    planned = table("drop", "--purge", "--dry-run")["deleted"]
    assert {it.removeprefix("s3://") for it in planned} == {
        it.path for it in stored() if it.is_file
    }
    assert table.rows() == ROWS
    report = table("drop", "--purge", "--yes")
    assert (report["deleted"], report["left"], stored()) == (planned, [], [])
    assert neighbour.rows() == ROWS


@pytest.mark.parametrize("format", FORMATS)
def test_purge_deletes_nothing_that_is_not_the_tables(tarnfs, warehouse, tmp_path, format):
    table = filled(tarnfs, warehouse / "t", format)
    partition = next((warehouse / "t").rglob("part=a"))
    inner = filled(tarnfs, tmp_path / "inner", format)
    shutil.copytree(inner.location, partition / "inner")
    (tmp_path / "outside/empty").mkdir(parents=True)
    (tmp_path / "outside/file.parquet").write_text("keep")
    (warehouse / "t/link").symlink_to(tmp_path / "outside")
    strangers = {warehouse / "t/README", partition / "mine.parquet"}
    for file in strangers:
        file.write_text("keep")
    strangers |= {file for file in (partition / "inner").rglob("*") if file.is_file()}

    assert set(map(Path, table("drop", "--purge", "--yes")["left"])) == strangers
    assert table.stored() == strangers
    assert sorted(os.listdir(tmp_path / "outside")) == ["empty", "file.parquet"]


def test_purge_takes_only_its_own_from_directories_that_tables_share(
    tarnfs, minio, bucket, tmp_path
):
    """The cold store has its own endpoint and keys."""
    other = Minio(tmp_path / "other", key="other-key", secret="other-secret")
    try:
        cold, hot = other.bucket(), f"{bucket}/shared"
        write_stores(tarnfs, {cold: other.env()})
        places = {"write__data__path": hot, "tarnfs__tier__location": cold}
        old_and_new = [(1, "2020-01-01", 1, "cold"), (2, "2999-01-01", 1, "hot")]

        def tiered(namespace):
            table = Table(tarnfs, f"{bucket}/{namespace}/t", **places, tarnfs__tier__after="90d")
            table.put(old_and_new)
            assert table("tier")["files_added"] == 1
            return table

        tiered("kept")
        before = objects(minio, bucket), objects(other, cold)
        tiered("gone")("drop", "--purge", "--yes")
        assert (objects(minio, bucket), objects(other, cold)) == before
        found = readers.read_views(tarnfs.mount(bucket) / "kept/t/current")
        assert sorted(found["value"].to_pylist()) == ["cold", "hot"]
    finally:
        other.stop()


@pytest.mark.parametrize(("format", "commit"), [("iceberg", rb"v3\.meta"), ("delta", rb"02\.json")])
def test_a_commit_that_lands_where_its_table_was_is_not_acknowledged(
    tarnfs, minio, bucket, gate, format, commit
):
    table = Table(tarnfs, f"{bucket}/t", "--format", format)
    table.put(ROWS)
    gate.stall(rb"PUT \S*" + commit)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(tarnfs.run, "put", table.location, "-", stdin=csv([(5, "a", 1, "x")]))
        assert gate.met.wait(60)
        table("drop", "--purge", "--yes")
        gate.open()
        assert late.result().returncode != 0
    assert format == "delta" or listed(tarnfs, bucket) == {}


def test_purging_a_shallow_clone_spares_its_source(tarnfs, warehouse):
    source = Table(tarnfs, warehouse / "source", "--format", "delta")
    source.put(ROWS)
    shutil.copytree(warehouse / "source/_delta_log", warehouse / "clone/_delta_log")
    commit = max((warehouse / "clone/_delta_log").glob("*.json"))
    commit.write_text(commit.read_text().replace('"path":"', f'"path":"file://{warehouse}/source/'))
    assert "three" in tarnfs("cat", "wh/clone", "--allow-path", warehouse)
    tarnfs("drop", "wh/clone", "--purge", "--yes", "--allow-path", warehouse)
    assert os.listdir(warehouse) == ["source"] and source.rows() == ROWS


def test_a_table_whose_files_may_be_shared_is_not_purged(tarnfs, warehouse):
    shared = filled(tarnfs, warehouse / "shared", "iceberg", gc__enabled="false")
    assert "gc.enabled" in shared.fails("drop", "--purge", "--yes")
    for format, other in [("iceberg", "_delta_log"), ("hudi", "_delta_log"), ("delta", "metadata")]:
        table = filled(tarnfs, warehouse / format, format)
        (warehouse / format / other).mkdir()
        (warehouse / format / other / "theirs").touch()
        before = table.stored()
        assert "uses the same files" in table.fails("drop", "--purge", "--yes")
        assert table.stored() == before


@pytest.mark.parametrize(
    ("format", "log"), [("iceberg", "metadata"), ("hudi", ".hoodie"), ("delta", "_delta_log")]
)
def test_a_table_whose_metadata_would_stay_keeps_its_data(tarnfs, warehouse, format, log):
    table = filled(tarnfs, warehouse / "t", format)
    (warehouse / "t" / log).rename(warehouse / "t/elsewhere")
    (warehouse / "t" / log).symlink_to("elsewhere")
    assert "behind a link" in table.fails("drop", "--purge", "--yes")
    assert table.rows() == ROWS


def test_a_table_stays_while_a_mount_holds_drops_for_it(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t", "--format", "delta")
    mount = tarnfs.mount(warehouse, at=tarnfs.directory / "the mount")
    (mount / "t/inbox/a.csv.tmp").write_text(csv(ROWS))
    for name in [table.location, mount / "t"]:
        for command in [["drop"], ["drop", "--purge", "--yes"], ["rename", f"{name}2"]]:
            assert "holds 1 file" in tarnfs.fails(command[0], name, *command[1:])
    (mount / "t/inbox/a.csv.tmp").rename(mount / "t/inbox/a.csv")
    table("rename", "wh/t2")
    assert "three" in tarnfs("cat", "wh/t2")
    read_only = tarnfs.mount(warehouse, "--read-only")
    assert "--read-only" in tarnfs.fails("drop", read_only / "t2")
