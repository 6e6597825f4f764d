"""Columns whose types change, by command or upstream, and `diff/` across such changes."""

import csv
import json
import re
from decimal import Decimal

import pytest
from harness.events import lines, wal2json
from harness.readers import (
    read_with_delta_rs,
    read_with_duckdb,
    read_with_hudi,
    read_with_pyiceberg,
)

READERS = {
    "iceberg": [read_with_pyiceberg, read_with_duckdb],
    "hudi": [read_with_hudi],
    "delta": [read_with_delta_rs],
}


@pytest.fixture(params=READERS)
def table_format(request, tarnfs, warehouse):
    """Makes wh/t, with a row that was updated and one that was deleted."""
    columns = "id int, qty int, total decimal(9,2), note string, region string"
    layout = ["--key=id", "--partition-by=region", "--ordering=source-position"]
    tarnfs("create", "wh/t", "--columns", columns, *layout, "--format", request.param)
    tarnfs(
        "put",
        "wh/t",
        "-",
        stdin="id,qty,total,note,region\n1,1,1.25,007,n\n2,2,2.50,2,s\n3,3,4,3,s\n",
    )
    tarnfs(
        "put", "wh/t", "-", stdin=lines(event(1, 2, total=("numeric(9,2)", 3.5)), event(2, 3, "D"))
    )
    return request.param


def event(position, key, action="I", **values):
    return wal2json("t", position, action, id=("integer", key), **values)


def stored(warehouse, table_format, *columns):
    found = [
        sorted(tuple(row[it] for it in columns) for row in read(warehouse / "t").to_pylist())
        for read in READERS[table_format]
    ]
    assert all(it == found[0] for it in found)
    return found[0]


def test_retype_rewrites_a_column_in_its_place(tarnfs, warehouse, table_format):
    before = tarnfs("history", "wh/t")
    for change, reason in [
        ("note int", '"007" would change'),
        ("total decimal(9,1)", '"1.25" would change'),
        ("total int", "would change"),
        ("id string", "part of the key"),
        ("region int", "partitioned by it"),
    ]:
        assert reason in tarnfs.fails("alter", "wh/t", "retype-column", *change.split())
    tarnfs("alter", "wh/t", "retype-column", "qty", "string", "--dry-run")
    assert tarnfs("history", "wh/t") == before

    for change in ("qty string", "total decimal(12,4)", "id bigint"):
        tarnfs("alter", "wh/t", "retype-column", *change.split())
    expected = [(1, "1", Decimal("1.25"), "007"), (2, "2", Decimal("3.5"), "2")]
    assert stored(warehouse, table_format, "id", "qty", "total", "note") == expected
    assert tarnfs("cat", "wh/t").lstrip("\ufeff").startswith("id,qty,total,note,region,")
    history = tarnfs("history", "wh/t")
    assert (
        "retyped qty from int to string" in history and "retyped id from int to bigint" in history
    )

    # The delete is still remembered, the key is still found, and the past still reads.
    counts = tarnfs("put", "wh/t", "-", stdin="id,qty,region\n3,x,s\n1,many,n\n")
    assert "0 inserted, 1 updated, 0 deleted, 1 stale" in counts
    first = next(it for it in before.splitlines() if "3 inserted" in it).split()[0]
    assert "\n3,3,4.00,3,s," in tarnfs("cat", "wh/t", "--snapshot", first)
    tarnfs("verify", "wh/t")
    if table_format != "hudi":
        assert "since" in tarnfs.fails("rollback", "wh/t", first)


def test_a_stream_that_has_widened_goes_on(tarnfs, warehouse, table_format):
    wider = dict(
        qty=("bigint", 2**40),
        total=("numeric(12,4)", 0.0001),
        paid=("date", None),
        region=("text", "n"),
    )
    stream = lines(event(3, 4, **wider))
    reason = tarnfs.fails("put", "wh/t", "-", stdin=stream)
    commands = re.findall("run `tarnfs alter .*?/wh/t (.*?)`", reason)
    assert commands == [
        "add-column paid date",
        "retype-column qty bigint",
        "retype-column total 'decimal(12,4)'",
    ]

    tarnfs("alter", "wh/t", "set", "tarnfs.schema.auto-add=true")
    tarnfs("put", "wh/t", "-", stdin=stream)
    expected = [(1, Decimal("1.25")), (2, Decimal("3.5")), (2**40, Decimal("0.0001"))]
    assert stored(warehouse, table_format, "qty", "total") == expected
    assert "added paid date" in tarnfs("history", "wh/t")

    text = lines(event(4, 4, qty=("text", "007")))
    (command,) = re.findall("run `(.*?)`", tarnfs.fails("put", "wh/t", "-", stdin=text))
    tarnfs.sh(command)
    tarnfs("put", "wh/t", "-", stdin=text)
    assert "\n4,007," in tarnfs("cat", "wh/t")


def test_a_refusal_lists_every_difference(tarnfs):
    tarnfs("create", "t", "--columns", "id int, qty int, day date, note string", "--key=id")
    reason = tarnfs.fails(
        "put",
        "t",
        "-",
        stdin="qty,day,note,size,colour\n1,soon,a,S,red\nmany,2025-01-15,b,M,blue\n",
    )
    listed = reason.split("in these ways:")[1]
    assert all(it in listed for it in ['"size"', '"colour"', '"many"', '"soon"', 'no column "id"'])


def test_a_diff_explains_a_total_between_two_times(tarnfs, warehouse, table_format):
    tarnfs(
        "alter",
        "wh/t",
        "set",
        "tarnfs.outbox.ledger.content=diff",
        "tarnfs.outbox.ledger.columns=id,total",
    )
    table = tarnfs.mount(warehouse, "--refresh", "0s") / "t"
    next((table / "outbox/ledger").iterdir()).unlink()
    (table / "inbox/a.jsonl").write_text(lines(event(5, 1, total=("numeric(9,2)", 10))))
    taken = next((table / "outbox/ledger").iterdir()).read_text()
    assert taken.splitlines() == ["_op,id,total", "-U,1,1.25", "+U,1,10.00"]

    tarnfs("alter", "wh/t", "retype-column", "total", "decimal(12,4)")
    (table / "inbox/b.csv").write_text("id,total,region\n4,0.0001,n\n")
    history = map(json.loads, (table / "history.jsonl").read_text().splitlines())
    first, *_, last = (it["time"] for it in history if it.get("sources"))
    with open(table / f"diff/{first}..{last}.csv", encoding="utf-8-sig") as diff:
        found = [(row["id"], row["_op"], row["total"]) for row in csv.DictReader(diff)]
    assert sorted(found, key=lambda it: it[0]) == [
        ("1", "-U", "1.2500"),
        ("1", "+U", "10.0000"),
        ("2", "-U", "2.5000"),
        ("2", "+U", "3.5000"),
        ("3", "delete", "4.0000"),
        ("4", "insert", "0.0001"),
    ]
    assert (table / f"changes/{first}..{last}.csv").read_text().count("update") == 2
    assert not (table / "diff/2001-01-01..main.csv").exists()


def test_history_names_a_rollback(tarnfs, table_format):
    first = next(
        it
        for it in map(json.loads, tarnfs("history", "wh/t", "--json").splitlines())
        if it.get("sources")
    )
    tarnfs("rollback", "wh/t", first["id"])
    assert re.search(f"  rollback .*to {first['id']}$", tarnfs("history", "wh/t"))
    assert (
        json.loads(tarnfs("history", "wh/t", "--json").splitlines()[-1])["rollback_to"]
        == first["id"]
    )
