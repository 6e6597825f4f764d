"""What the inbox and the commands promise, on the Hudi and Delta tables that tarnfs creates.

Each result is read through a mount and by a library that we did not write.
"""

import datetime
import decimal
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.ledger import KINDS, Ledger, as_rows
from harness.product import wait_for
from harness.readers import (
    read_delta_with_duckdb,
    read_views,
    read_with_delta_rs,
    read_with_hudi,
    read_with_pyiceberg,
    rows,
)
from harness.tables import Table, csv

FEW_KINDS = ["hudi", "hudi-9-cow", "delta"]
LOADED = [(1, "a", 1, "one"), (2, "a", 1, "two"), (3, "b", 1, "three")]


def others_read(kind, location):
    # The `hudi` package does not know version 5, which Spark reads in the engine tests.
    readers = {"hudi": [read_with_hudi], "delta": [read_with_delta_rs, read_delta_with_duckdb]}
    return [rows(read(location)) for read in readers[kind.split("-")[0]] if kind != "hudi-5"]


class Mounted(Table):
    def __init__(self, tarnfs, warehouse, kind, *flags, **properties):
        super().__init__(tarnfs, warehouse / "t", *KINDS[kind], *flags, **properties)
        self.kind = kind
        self.mount = tarnfs.mount(warehouse, "--no-maintenance", "--refresh", "0s")
        self.path = self.mount / "t"

    def drop(self, text, into=""):
        (source := self.tarnfs.directory / "drop.csv").write_text(text)
        return subprocess.run(["cp", source, self.path / "inbox" / into], check=False).returncode

    def holds(self, expected):
        expected = as_rows(expected) if isinstance(expected, list) else expected
        assert rows(pq.read_table(self.path / "current.parquet")) == expected
        assert rows(self.records()) == expected
        for found in others_read(self.kind, self.location):
            assert found == expected


@pytest.mark.parametrize("kind", KINDS)
def test_random_changes_and_upkeep_keep_every_snapshot_right(tarnfs, warehouse, tmp_path, kind):
    table, ledger = Mounted(tarnfs, warehouse, kind, tarnfs__grace="0s"), Ledger(1, moves_keys=True)
    expected = {}
    for step in range(1, 25):
        ledger.drop(table.path / "inbox", tmp_path)
        expected[table.history()[-1]["snapshot"]] = ledger.rows()
        if step % 7 == 0:
            assert table("compact")["commits"] > 0
        if step % 4 == 0:
            table.holds(ledger.rows())
    for name, found in expected.items():
        assert rows(pq.read_table(table.path / f"snapshots/{name}.parquet")) == found
    assert rows(read_views(table.path / "current")) == ledger.rows()
    before = sum(file.stat().st_size for file in table.stored() if file.suffix == ".parquet")
    assert table("expire", "--older-than", "0s", "--retain-last", "1")["files"]
    assert sum(file.stat().st_size for file in table.stored() if file.suffix == ".parquet") < before
    table.holds(ledger.rows())
    assert table("verify")["problems"] == []
    assert table.mount.errors() == ""


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_every_mode_of_the_inbox_and_late_rows(tarnfs, warehouse, kind):
    table = Mounted(tarnfs, warehouse, kind)
    assert table.drop(csv(LOADED)) == 0
    assert table.drop("id,value\n1,uno\n9,nobody\n", "update") == 0
    assert table.drop("id,ts\n2,5\n", "delete") == 0
    assert table.drop(csv([(2, "a", 4, "late"), (3, "b", 0, "late"), (4, "b", 1, "four")])) == 0
    assert {key: table.history()[-1][key] for key in ["inserted", "stale"]} == {
        "inserted": 1,
        "stale": 2,
    }
    table.holds([(1, "a", 1, "uno"), (3, "b", 1, "three"), (4, "b", 1, "four")])

    # An update wins whatever its ordering value, so a reader's merge must not undo it.
    assert table.drop("id,ts,value\n3,0,earlier\n", "update") == 0
    table.put([(5, "a", 1, "five")], "--overwrite")
    table.holds([(3, "b", 0, "earlier"), (4, "b", 1, "four"), (5, "a", 1, "five")])
    assert table("alter", "drop-partition", "part=b")["rows"] == 2
    table.holds([(5, "a", 1, "five")])


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_changes_show_updates_as_updates(tarnfs, warehouse, kind):
    table = Mounted(tarnfs, warehouse, kind)
    table.put(LOADED)
    assert table.drop("_op,id,part,ts,value\nu,1,b,2,moved\nd,2,a,2,\nu,4,a,2,four\n") == 0
    before, after = (line["snapshot"] for line in table.history()[-2:])
    changes = pq.read_table(table.path / f"changes/{before}..{after}.parquet").to_pylist()
    assert sorted((row["id"], row["_op"]) for row in changes) == [
        (1, "update"),
        (2, "delete"),
        (4, "insert"),
    ]


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_a_tag_outlives_expiry_and_a_rollback_returns_to_it(tarnfs, warehouse, kind):
    table = Mounted(tarnfs, warehouse, kind, tarnfs__grace="0s")
    table.put(LOADED)
    table.put([(1, "a", 2, "uno")])
    kept = [(1, "a", 2, "uno"), *LOADED[1:]]
    table("tag", "kept")
    assert table.drop("id,ts\n2,9\n", "delete") == 0
    table.put([(3, "a", 3, "moved"), (7, "c", 1, "seven")])
    table("compact")
    table("expire", "--older-than", "0s", "--retain-last", "1")
    assert rows(read_views(table.path / "refs/kept")) == as_rows(kept)
    table("rollback", "kept")
    table.holds(kept)
    # The delete was undone, so it no longer makes this row late.
    table.put([(2, "a", 3, "again")])
    table("tag", "kept", "--delete")
    table("expire", "--older-than", "0s", "--retain-last", "1")
    assert not (table.path / "refs/kept").exists()
    table.holds([kept[0], (2, "a", 3, "again"), kept[2]])


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_columns_are_added_by_command_and_by_a_drop(tarnfs, warehouse, kind):
    table = Mounted(tarnfs, warehouse, kind, tarnfs__schema__auto_add="true")
    table.put(LOADED[:2])
    tarnfs("alter", table.location, "add-column", "price", "decimal(9,2)")
    assert table.drop("id,part,ts,price,note\n1,a,2,1.50,new\n") == 0
    found = {
        row["id"]: (row["value"], row["price"], row["note"])
        for row in pq.read_table(table.path / "current.parquet").to_pylist()
    }
    assert found == {1: ("one", decimal.Decimal("1.50"), "new"), 2: ("two", None, None)}
    table("compact")
    for theirs in others_read(kind, table.location):
        assert theirs == rows(pq.read_table(table.path / "current.parquet"))


@pytest.mark.parametrize("kind", ["hudi", "hudi-9", "delta"])
def test_every_type_survives_a_load_an_update_and_a_compaction(tarnfs, warehouse, tmp_path, kind):
    values = {
        "flag": pa.array([True, None]),
        "small": pa.array([-(2**31), None], pa.int32()),
        "real": pa.array([1.5, None], pa.float32()),
        "wide": pa.array([float("nan"), -0.0]),
        "price": pa.array([decimal.Decimal("-12.34"), None], pa.decimal128(9, 2)),
        "huge": pa.array([decimal.Decimal("9" * 28), None], pa.decimal128(38, 10)),
        "day": pa.array([datetime.date(1500, 1, 1), None]),
        "moment": pa.array(
            [datetime.datetime(2025, 1, 2, 3, 4, 5, 678901), None], pa.timestamp("us", "UTC")
        ),
        "text": pa.array(["é北😀" * 100, ""]),
        "bytes": pa.array([b"\0\xff", None]),
        "tags": pa.array([["a", None], []]),
        "scores": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
        "place": pa.array([{"city": "x", "costs": [decimal.Decimal("1.5")]}, None]),
    }
    first, second = (pa.table({"id": ids, **values}) for ids in ([1, 2], [2, 1]))
    for name, content in [("first", first), ("second", second)]:
        pq.write_table(content, tmp_path / f"{name}.parquet")
    tarnfs("create", warehouse / "t", "--like", "first.parquet", "--key", "id", *KINDS[kind])
    table = tarnfs.mount(warehouse, "--no-maintenance", "--refresh", "0s") / "t"
    for name, content in [("first", first), ("second", second)]:
        shutil.copy(tmp_path / f"{name}.parquet", table / "inbox")
        assert rows(pq.read_table(table / "current.parquet")) == rows(content)
    tarnfs("compact", warehouse / "t")
    assert rows(pq.read_table(table / "current.parquet")) == rows(second)
    assert all(found == rows(second) for found in others_read(kind, warehouse / "t"))


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_a_table_with_no_key_appends(tarnfs, warehouse, kind):
    tarnfs("create", warehouse / "t", "--columns", "id bigint", *KINDS[kind])
    for _ in range(3):
        tarnfs("put", warehouse / "t", "-", stdin="id\n1\n1\n")
    assert json.loads(tarnfs("compact", warehouse / "t", "--json"))["files_added"] == 1
    assert all(found == rows([{"id": 1}] * 6) for found in others_read(kind, warehouse / "t"))


def test_a_table_is_converted_from_each_format_to_the_next(tarnfs, warehouse):
    source = Table(tarnfs, warehouse / "first")
    source.put(LOADED)
    last = source.location
    for name, read in [
        ("hudi", read_with_hudi),
        ("delta", read_with_delta_rs),
        ("iceberg", read_with_pyiceberg),
    ]:
        tarnfs("create", warehouse / name, "--from", last, "--format", name)
        tarnfs("put", last := warehouse / name, "-", stdin=csv([(1, "b", 0, "late")]))
        assert rows(read(last)) == as_rows(LOADED)
    mount = tarnfs.mount(warehouse)
    for name in ["hudi", "delta", "iceberg"]:
        facts = json.loads((mount / name / "table.json").read_text())
        assert [facts[key] for key in ["key", "key_scope", "ordering", "partitioning"]] == [
            ["id"],
            "table",
            "ts",
            ["part"],
        ]


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_mounts_and_commands_write_at_once(tarnfs, any_warehouse, kind):
    warehouse, _ = any_warehouse
    table = Table(tarnfs, f"{warehouse}/t", *KINDS[kind])
    inboxes = [tarnfs.mount(warehouse) / "t/inbox" for _ in range(2)]

    def write(writer):
        for step in range(8):
            dropped = [
                (step, "ab"[writer % 2], writer, "shared"),
                (100 * writer + step + 10, "a", 0, "own"),
            ]
            if writer < 2:
                (inboxes[writer] / f"{step}.csv").write_text(csv(dropped))
            elif writer == 2:
                table.put(dropped)
                table("compact")

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(3)))
    own = [(100 * writer + step + 10, "a", 0, "own") for writer in range(3) for step in range(8)]
    assert table.rows() == sorted([(step, "a", 2, "shared") for step in range(8)] + own)


@pytest.mark.parametrize("kind", FEW_KINDS)
def test_a_mount_compacts_in_the_background(tarnfs, warehouse, kind):
    table = Table(tarnfs, warehouse / "t", *KINDS[kind], tarnfs__compaction__min_files=4)
    path = tarnfs.mount(warehouse) / "t"
    dropped = [(key, "a", 1, "x") for key in range(8)]
    for row in dropped:
        (path / f"inbox/{row[0]}.csv").write_text(csv([row]))
    wait_for(
        lambda: len(list(Path(path / "current").rglob("*.parquet"))) < 4, "small files to be merged"
    )
    assert table.rows() == dropped
