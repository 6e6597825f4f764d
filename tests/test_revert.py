"""`tarnfs revert` undoes one commit and keeps later ones, in every format."""

import json
import random
from datetime import datetime

import pytest
from harness.readers import read_with_delta_rs, read_with_hudi, read_with_pyiceberg, rows
from harness.tables import Table, csv

READERS = {"iceberg": read_with_pyiceberg, "hudi": read_with_hudi, "delta": read_with_delta_rs}
START = [(key, "ab"[key % 2], 10, f"good {key}") for key in range(1, 7)]
BAD = "_op,id,part,ts,value\nu,1,z,999,bad\nd,2,a,999,\ni,7,a,999,bad\nu,3,b,999,bad\nd,8,a,999,\n"


@pytest.fixture(params=READERS)
def kind(request):
    return request.param


def with_bad_commit(tarnfs, warehouse, kind, *flags):
    table = Table(tarnfs, warehouse / "t", "--format", kind, *flags)
    table.put(START)
    tarnfs("put", table.location, "-", stdin=BAD)
    return table, table.history()[-1]


@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
def test_a_bad_file_from_three_commits_ago_is_undone(tarnfs, warehouse, kind, mode):
    table, bad = with_bad_commit(tarnfs, warehouse, kind, "--write-mode", mode)
    mount = tarnfs.mount(warehouse, "--no-maintenance")
    (mount / "t/inbox/later.csv").write_text(csv([(4, "a", 11, "later"), (9, "a", 1, "later")]))
    (mount / "t/inbox/delete/later.csv").write_text("id\n5\n")
    table("compact")
    before = table.rows()
    planned = table("revert", bad["id"], "--dry-run")
    assert table.rows() == before and planned["snapshot"] is None

    done = json.loads(tarnfs("revert", mount / "t", bad["snapshot"], "--json"))
    expected = [*START[:3], (4, "a", 11, "later"), START[5], (9, "a", 1, "later")]
    assert sorted((mount / "t/current.csv").read_text().splitlines()) == sorted(
        csv(expected).splitlines()
    )
    assert rows(READERS[kind](table.location)) == rows(table.records())
    last = table.history()[-1]
    for counts in (planned, done, last):
        assert (counts["inserted"], counts["updated"], counts["deleted"]) == (1, 2, 1)
    assert last["sources"][0]["name"] == f"revert {bad['id']}"
    assert table("revert", bad["id"])["snapshot"] is None

    # The bad ordering values are gone too, so the corrected file is not stale.
    table.put([(2, "a", 0, "")], "--delete")
    tarnfs("put", table.location, "-", "--delete", stdin="id\n2\n")
    fixed = [(key, "a", 20, "fixed") for key in (1, 2, 7, 8)]
    table.put(fixed)
    assert set(fixed) <= set(table.rows())


def test_keys_changed_since_are_listed_and_refuse_it(tarnfs, warehouse, kind):
    table, bad = with_bad_commit(tarnfs, warehouse, kind)
    table.put([(1, "z", 1000, "since"), (7, "a", 1000, "since")])
    table.put([(2, "a", 1000, "")], "--delete")
    before = table.rows()
    refusal = table.fails("revert", bad["id"])
    assert refusal.split()[-3:] == ["id=1", "id=2", "id=7"] and "--skip-changed" in refusal
    assert table.rows() == before
    assert table("revert", bad["id"], "--skip-changed")["skipped_keys"] == ["id=1", "id=2", "id=7"]
    assert table.rows() == [(1, "z", 1000, "since"), *START[2:], (7, "a", 1000, "since")]
    table.put([(2, "a", 500, "late")])
    assert table.history()[-1]["stale"] == 1


def test_columns_added_since_and_a_first_commit(tarnfs, warehouse, kind):
    table, bad = with_bad_commit(tarnfs, warehouse, kind)
    first = next(line for line in table.history() if line.get("inserted") == 6)
    table("alter", "add-column", "note", "string")
    table("revert", bad["id"])
    assert table.rows() == START and {it["note"] for it in table.records()} == {None}
    table("revert", first["id"])
    assert table.rows() == []


def test_a_column_retyped_since(tarnfs, warehouse, kind):
    columns = "id int, part string, ts bigint, value int"
    tarnfs("create", warehouse / "t", "--format", kind, "--columns", columns, "--key", "id")
    table = Table.at(tarnfs, warehouse / "t")
    table.put([(1, "a", 1, 10), (2, "a", 1, 20)])
    table.put([(1, "a", 2, 11), (3, "a", 2, 30)])
    first, second = table.history()[-2:]
    table("alter", "retype-column", "value", "string")
    table("alter", "retype-column", "id", "bigint")
    table("revert", second["id"])
    assert table.rows() == [(1, "a", 1, "10"), (2, "a", 1, "20")]
    table("revert", first["id"])
    assert table.rows() == []


def test_a_table_with_no_key_loses_one_of_two_equal_loads(tarnfs, warehouse, kind):
    columns = "id bigint, part string, ts bigint, value string"
    tarnfs(
        "create", warehouse / "t", "--format", kind, "--columns", columns, "--partition-by", "part"
    )
    table = Table.at(tarnfs, warehouse / "t")
    table.put(START)
    table.put(START)
    twice = table.history()[-1]["id"]
    table("compact")
    assert table("revert", twice)["deleted"] == 6
    assert "reverted already" in table.fails("revert", twice)
    assert table.rows() == START
    table.put([(0, "a", 0, "over")], "--overwrite")
    table("revert", "main")
    assert table.rows() == START


def test_a_commit_whose_parent_has_expired_is_refused(tarnfs, warehouse):
    table, bad = with_bad_commit(tarnfs, warehouse, "iceberg", "--set", "tarnfs.grace=0s")
    table("expire", "--older-than", "0s", "--retain-last", "1")
    assert "not retained" in table.fails("revert", bad["id"])


def test_a_large_commit_matches_a_model(tarnfs, warehouse, kind):
    draw, table = random.Random(19), Table(tarnfs, warehouse / "t", "--format", kind)

    def commit(ts, count):
        batch = {
            key: (key, draw.choice("ab"), ts, "x") for key in draw.sample(range(30_000), count)
        }
        table.put(list(batch.values()))
        return batch

    first, bad = commit(1, 25_000), commit(3, 20_000)
    commit_id = table.history()[-1]["id"]
    later = commit(4, 500)
    assert table("revert", commit_id, "--skip-changed")["skipped"] == len(bad.keys() & later.keys())
    assert table.rows() == sorted((first | later).values())


def test_a_time_names_a_snapshot_in_every_command(tarnfs, warehouse, kind):
    table, bad = with_bad_commit(tarnfs, warehouse, kind)
    after_bad, first = table.rows(), table.history()[-2]
    table.put([(9, "a", 1, "later")])
    assert table.rows("--snapshot", bad["time"]) == after_bad
    changes = [tarnfs("cat", table.location, "--changes", bad[it]) for it in ("time", "id")]
    assert changes[0] == changes[1]
    assert table("tag", "then", bad["time"])["id"] == bad["id"]
    basic = datetime.fromisoformat(bad["time"]).strftime("%Y%m%dT%H%M%S.%f")
    assert table("revert", basic)["reverted"] == bad["snapshot"]
    assert table("rollback", first["time"])["restored"] == first["snapshot"]
    assert "before the table's retained history" in table.fails("rollback", "2001-01-01")
    # An id that has expired does not stand for the snapshot before it, though Hudi's are times.
    for unknown in ("no-such-tag", "20010101000000000"):
        assert "tarnfs history" in table.fails("revert", unknown)


def test_a_load_that_was_rolled_back_takes_no_equal_row_with_it(tarnfs, warehouse, kind):
    columns = "id bigint, part string, ts bigint, value string"
    tarnfs("create", warehouse / "t", "--format", kind, "--columns", columns)
    table = Table.at(tarnfs, warehouse / "t")
    table.put(START)
    table.put(START)
    once, twice = (it["id"] for it in table.history()[-2:])
    table("rollback", once)
    assert "rolled back" in table.fails("revert", twice)
    assert table.rows() == START
    assert table("revert", once)["deleted"] == len(START)
