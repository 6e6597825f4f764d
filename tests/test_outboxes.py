"""Outboxes, through a mount: what each file holds, and that none is changed or skipped."""

import io
import json
import os
import random
import shutil
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from harness.exchange import FORMATS, Exchange, exchange, settings
from harness.ledger import Ledger
from harness.readers import rows
from harness.tables import Table

ROUNDS = int(os.environ.get("TARNFS_OUTBOX_ROUNDS", "40"))
ORDERS = "id int, region string, a int, b int, c string, secret int"
NORTH = settings(
    "outbox.north", where="region = 'north'", columns="id,a,b,c", delimiter="|", trailer="T|{rows}"
)
FORGETFUL = ["--set=tarnfs.grace=0s"]


def expire(tarnfs, path):
    tarnfs("expire", path, "--older-than=0s", "--retain-last=1")


def apply(replica, text):
    """As a strict consumer would: every change must fit the rows that it has."""
    header, *lines, trailer = text.splitlines()
    assert (header, trailer) == ("_op|id|a|b|c", f"T|{len(lines)}") and lines
    for operation, key, *values in (line.split("|") for line in lines):
        assert (key in replica) == (operation != "insert")
        assert (replica.pop(key, None) == values) == (operation == "delete")
        replica |= {} if operation == "delete" else {key: values}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_consumer_has_the_tables_rows_through_kills_compaction_and_expiry(
    tarnfs, warehouse, kind
):
    table = exchange(tarnfs, "--format", kind, *NORTH, *FORGETFUL, columns=ORDERS)
    (incoming := tarnfs.directory / "incoming").mkdir()
    chance, model, replica, files = random.Random(17), {}, {}, {}

    def consume(is_disturbed):
        nonlocal table
        script = f"exec mv {table.path}/outbox/north/* {incoming}/"
        with subprocess.Popen(["sh", "-c", script], stderr=subprocess.DEVNULL) as consumer:
            try:
                consumer.wait(chance.random() * 0.05 if is_disturbed else None)
            except subprocess.TimeoutExpired:
                if chance.random() < 0.5:
                    consumer.kill()
                else:
                    table.mount.kill()
                    consumer.wait()
                    table = Exchange(tarnfs.mount(warehouse, "--refresh=0s", at=table.mount.path))
        # A file that is still listed was not acknowledged, and may have been copied in part.
        waiting = {file.name: file.read_bytes() for file in table.listed("north")}
        for file in incoming.iterdir():
            if file.name not in waiting:
                assert files.setdefault(file.name, file.read_bytes()) == file.read_bytes()
                assert file.name == f"{len(files):010}.csv"
                apply(replica, file.read_text())
            file.unlink()
        assert all(files.setdefault(name, content) == content for name, content in waiting.items())
        return waiting

    for step in range(ROUNDS):
        lines = ["_op,id,region,a,b,c,secret"]
        for key in chance.sample(range(30), 5):
            operation = chance.choice(["upsert", "upsert", "delete"])
            row = [chance.choice(["north", "south"]), str(chance.randrange(2)), "0", "x", str(step)]
            lines.append(",".join([operation, str(key), *row]))
            model.pop(str(key), None)
            model |= {str(key): row[1:4]} if (operation, row[0]) == ("upsert", "north") else {}
        assert table.send("a.csv", "\n".join(lines))
        if step % 5 == 3:
            tarnfs("compact", table.path)
        if step % 3 == 2:
            expire(tarnfs, table.path)
        if (step % 4 == 0 or chance.random() < 0.7) and not consume(is_disturbed=step % 4 > 0):
            assert replica == model
    while consume(is_disturbed=False):
        pass
    assert replica == model and len(files) > ROUNDS // 5
    expire(tarnfs, table.path)
    assert len(os.listdir(table.path / "snapshots")) <= 3
    # A kill can also leave the hidden temporary file of a position, which is a few hundred bytes.
    assert len(list(warehouse.glob("t/**/outboxes/north/[0-9]*"))) <= 2


def test_a_chain_of_copies_stays_equal(tarnfs, warehouse, tmp_path):
    first = settings("outbox.copy", format="parquet")
    source = Table(tarnfs, warehouse / "hudi", "--format=hudi", *first)
    shape = ["--columns=id bigint, part string, ts bigint, value string", "--key=id"]
    tarnfs("create", warehouse / "iceberg", *shape, *settings("outbox.copy", content="changes"))
    tarnfs("create", warehouse / "delta", *shape, "--format=delta")
    mount, ledger = tarnfs.mount(warehouse), Ledger(6, moves_keys=True)
    for step in range(24):
        ledger.drop(mount / "hudi/inbox", tmp_path)
        if step % 7 == 0:
            source("compact")
        if step % 3 == 2:
            tarnfs.sh(f"""cd {mount.path}
                mv hudi/outbox/copy/* iceberg/inbox/
                mv iceberg/outbox/copy/* delta/inbox/""")
            for name in ("iceberg", "delta"):
                assert rows(pq.read_table(mount / f"{name}/current.parquet")) == ledger.rows()


def test_a_listed_file_is_the_same_on_every_mount_until_it_is_removed(tarnfs, bucket):
    Table(tarnfs, f"{bucket}/t", *settings("outbox.o", columns="id")).put([(1, "a", 1, "x")])
    one, other = (Exchange(tarnfs.mount(bucket, "--refresh=0s")) for _ in range(2))
    [file] = one.listed("o")
    assert other.send("a.csv", "id,ts\n2,1\n")
    tarnfs("alter", one.path, "set", "tarnfs.outbox.o.line-end=crlf")
    assert (file.name, file.read_bytes()) == ("0000000001.csv", b"_op,id\ninsert,1\n")
    assert other.take("o") == b"_op,id\ninsert,1\n" and not file.exists()
    assert one.take("o") == b"_op,id\r\ninsert,2\r\n"
    assert other.send("a.csv", "id,ts\n2,2\n") and one.listed("o") == []
    with pytest.raises(OSError, match="Read-only"):
        (one.path / "outbox/o/mine").touch()


def test_a_value_that_the_dialect_cannot_hold_stops_the_outbox_until_it_is_mended(tarnfs):
    fixed = settings(
        "outbox.o", format="fixed", columns="id,name,_op", widths="3,4,6", header="false"
    )
    table = exchange(tarnfs, *fixed)
    assert table.send("a.csv", "id,name\n1,too wide\n")
    with pytest.raises(OSError):
        table.listed("o")
    assert 'column name: "too wide" has 8 bytes' in table.mount.errors()
    assert table.send("a.csv", "id,name\n1,ok\n") and table.take("o") == b"  1ok  insert\n"


def test_a_full_outbox_gives_the_whole_table_whenever_it_has_changed(tarnfs):
    table = exchange(
        tarnfs, *settings("outbox.o", content="full", format="parquet", rename="NO:id")
    )
    assert table.listed("o") == []
    for sent, expected in [("id\n1\n", [1]), ("id\n2\n", [1, 2]), ("_op,id\nd,1\nd,2\n", [])]:
        assert table.send("a.csv", sent)
        assert sorted(pq.read_table(io.BytesIO(table.take("o")))["NO"].to_pylist()) == expected
        tarnfs("compact", table.path)
        assert table.listed("o") == []


def test_lag_shows_and_other_rows_need_a_reset(tarnfs):
    table = exchange(tarnfs, *settings("outbox.o", columns="id"))
    assert table.send("a.csv", "id\n1\n") and table.take("o")
    assert table.send("a.csv", "id\n2\n") and table.send("a.csv", "id\n3\n")
    assert "o: 2 commits behind" in tarnfs("outbox", table.path)
    assert table.mount.metric("outbox_lag_commits") == 2
    tarnfs("alter", table.path, "set", "tarnfs.outbox.o.where=id > 2")
    with pytest.raises(OSError):
        table.listed("o")
    assert "--reset" in table.mount.errors()
    tarnfs("outbox", table.path, "o", "--reset")
    assert (
        table.listed("o")[0].name == "0000000002.csv" and table.take("o") == b"_op,id\ninsert,3\n"
    )
    assert json.loads(tarnfs("outbox", table.path, "--json"))["outboxes"][0]["commits_behind"] == 0


def test_a_column_that_was_dropped_and_added_again_needs_a_reset(tarnfs):
    table = exchange(tarnfs, *settings("outbox.o", format="csv"))
    assert table.send("a.csv", "id,name\n1,kept\n") and b"kept" in table.take("o")
    tarnfs("alter", table.path, "drop-column", "name")
    tarnfs("alter", table.path, "add-column", "name", "string")
    with pytest.raises(OSError):
        table.listed("o")


def test_a_read_only_table_has_its_position_in_the_state_directory(tarnfs, warehouse):
    write_deltalake(stored := warehouse / "t", pa.table({"id": [1]}))
    (config := tarnfs.directory / "lake.toml").write_text('[table.t]\ntarnfs.outbox.o.format="csv"')
    table, before = Exchange(tarnfs.mount(warehouse, "--config", config)), set(stored.rglob("*"))
    assert table.take("o") == b"_op,id\ninsert,1\n" and set(stored.rglob("*")) == before
    table.mount.unmount()
    table = Exchange(tarnfs.mount(warehouse, "--config", config, "--refresh=0s"))
    assert table.listed("o") == []

    shutil.rmtree(stored)
    write_deltalake(stored, pa.table({"id": [2]}))
    with pytest.raises(OSError):
        table.listed("o")
    assert "has been removed" in table.mount.errors()
    tarnfs("outbox", table.path, "o", "--reset")
    assert table.take("o") == b"_op,id\ninsert,2\n"
    tarnfs("adopt", table.path)
    assert table.send("a.csv", "id\n3\n") and table.listed("o")[0].name == "0000000003.csv"
    assert table.take("o") == b"_op,id\ninsert,3\n"
