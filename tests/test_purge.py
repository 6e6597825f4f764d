"""`tarnfs purge` removes a key's values from every stored file, snapshot and cache."""

import json
import os
import shutil
import threading

import pyarrow as pa
import pytest
from harness import pyiceberg_writer as writer
from harness.events import debezium, lines
from harness.exchange import exchange, settings
from harness.product import wait_for
from harness.readers import read_with_delta_rs, read_with_hudi, read_with_pyiceberg, rows
from harness.steps import killed_at_each_write, objects
from harness.tables import Table, csv
from harness.traces import beneath, holding

READERS = {"iceberg": read_with_pyiceberg, "hudi": read_with_hudi, "delta": read_with_delta_rs}
# Every value of the purged keys has this word, and sorts last so that it is a bound.
SECRET = "zSECRET"
GONE, DELETED = f"{SECRET}-live", f"{SECRET}-deleted"
KEYS = f"id\n{GONE}\n{DELETED}\n"
OTHERS = [("ann", "a", 1, "one"), ("bob", "a", 2, "two"), ("cy", "b", 1, "three")]


def filled(tarnfs, location, *flags):
    """The keys are in live and dead rows, bounds, remembered deletes and a tagged snapshot."""
    shape = ["--columns", "id string, part string, ts bigint, value string", "--key", "id"]
    tarnfs("create", location, *shape, "--ordering", "ts", "--partition-by", "part", *flags)
    table = Table.at(tarnfs, location)
    table.put([OTHERS[0], ("bob", "a", 1, "old"), ("eve", "b", 1, "five")])
    table("tag", "clean")
    table.put([(GONE, "a", 1, f"{SECRET} 1"), (DELETED, "b", 1, f"{SECRET} 2"), OTHERS[2]])
    table("tag", "audit")
    table.put([(GONE, "b", 2, f"{SECRET} 3"), OTHERS[1]])
    table.put([(DELETED, "b", 5, ""), ("eve", "b", 5, "")], "--delete")
    (tarnfs.directory / "keys.csv").write_text(KEYS)
    return table


@pytest.mark.parametrize(
    "flags",
    [
        "iceberg",
        "iceberg --format-version 3",
        "iceberg --write-mode copy-on-write",
        "hudi",
        "hudi --format-version 9",
        "hudi --write-mode copy-on-write",
        "delta",
        "delta --write-mode copy-on-write --set delta.enableChangeDataFeed=true",
    ],
)
def test_no_file_and_no_cache_keeps_the_values(tarnfs, warehouse, tmp_path, flags):
    kind = flags.split()[0]
    outbox = ["--set", "tarnfs.outbox.billing.format=csv"]
    table = filled(tarnfs, warehouse / "t", "--format", *flags.split(), *outbox)
    mount = tarnfs.mount(warehouse, "--no-maintenance", "--cache-dir", tmp_path / "mount-cache")
    (mount / "t/inbox/index.csv").write_text(csv([(GONE, "b", 3, f"{SECRET} 4")]))
    assert SECRET in (mount / "t/current.csv").read_text()
    assert SECRET in (mount / f"t/lookup/id={GONE}.csv").read_text()
    assert SECRET in (mount / "t/outbox/billing/0000000001.csv").read_text()
    tagged = (mount / "t/refs/audit").resolve()
    assert [path.read_bytes() for path in tagged.rglob("*.parquet")]
    assert holding(beneath(tmp_path / "mount-cache"), SECRET)
    stored = beneath(table.location)

    refused = tarnfs.run("purge", table.location, "keys.csv")
    assert refused.returncode == 1 and "--yes" in refused.stderr
    assert "audit" in refused.stdout and tagged.name in refused.stdout
    planned = table("purge", "keys.csv", "--dry-run")
    assert planned["refs"] == (["audit", "clean"] if kind == "delta" else ["audit"])
    assert (planned["keys"], planned["rows"]) == (2, 1) and beneath(table.location) == stored

    done = table("purge", "keys.csv", "--yes")
    assert done["left"] == [] and set(done["snapshots"]) >= set(planned["snapshots"])
    assert holding(beneath(table.location), SECRET) == []
    assert holding(beneath(tmp_path / "mount-cache"), SECRET) == []
    assert holding(beneath(tmp_path / "cache"), SECRET) == []
    wait_for(lambda: not tagged.exists(), "the kernel to forget the snapshot", seconds=5)

    wait_for(lambda: SECRET not in (mount / f"t/lookup/id={GONE}.csv").read_text(), "the lookup")
    assert table.rows() == OTHERS and not table("verify")["problems"]
    assert rows(READERS[kind](table.location)) == rows(table.records())
    if kind != "delta":
        assert len(table.rows("--snapshot", "clean")) == 3
    assert os.listdir(mount / "t/outbox/billing") == ["0000000002.csv"]
    # Another key's delete is still remembered, and the table still takes drops.
    (mount / "t/inbox/next.csv").write_text(csv([("eve", "b", 2, "late"), ("fay", "a", 1, "six")]))
    assert table.rows() == [*OTHERS, ("fay", "a", 1, "six")]


@pytest.mark.parametrize("kind", READERS)
def test_it_can_be_killed_and_run_again(tarnfs, bucket, minio, gate, kind):
    table = filled(tarnfs, f"{bucket}/t", "--format", kind)
    stride = int(os.environ.get("TARNFS_PURGE_STRIDE", 13 if kind == "hudi" else 5))
    command = ("purge", table.location, "keys.csv", "--yes")
    for writes in killed_at_each_write(tarnfs, minio, gate, bucket, *command, stride=stride):
        assert [row for row in table.rows() if row[0] != GONE] == OTHERS, writes
        tarnfs(*command)
        assert holding(objects(minio, bucket), SECRET) == [], writes
        assert table.rows() == OTHERS
    assert writes > 10


@pytest.mark.parametrize("kind", READERS)
def test_drops_that_arrive_meanwhile_are_kept(tarnfs, warehouse, kind):
    table = filled(tarnfs, warehouse / "t", "--format", kind)
    mount, sent, purged = tarnfs.mount(warehouse, "--no-maintenance"), [], threading.Event()

    def send():
        while not purged.wait(0.3):
            row = (f"new {len(sent):04}", "a", 1, "x")
            (mount / "t/inbox/new.csv").write_text(csv([row]))
            sent.append(row)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        wait_for(lambda: sent, "the first drop")
        table("purge", "keys.csv", "--yes")
    finally:
        purged.set()
        sender.join()
    assert table.rows() == [*OTHERS, *sent] and not os.listdir(mount / "t/rejected")
    assert holding(beneath(table.location), SECRET) == [] and not table("verify")["problems"]


def test_it_names_the_kept_drops_and_the_outboxes_that_it_costs(tarnfs, warehouse):
    table = filled(tarnfs, warehouse / "t", "--set", "tarnfs.outbox.billing.format=csv")
    mount = tarnfs.mount(warehouse, "--no-maintenance")
    (mount / "t/outbox/billing/0000000001.csv").unlink()
    (mount / "t/inbox/.staged.csv").write_text(csv([(GONE, "a", 9, "x")]))
    (mount / "t/inbox/.other.csv").write_text(csv([("ann", "a", 9, "x")]))
    for name, key in [("torn.csv", DELETED), ("unrelated.csv", "ann")]:
        with pytest.raises(OSError):
            (mount / f"t/inbox/{name}").write_text(f'id,ts\n"{key},1\n')
    done = table("purge", "keys.csv", "--yes")
    kept = {it["path"]: it["certain"] for it in done["kept_drops"] if ".error" not in it["path"]}
    assert kept == {
        f"{mount.path}/t/inbox/.staged.csv": True,
        f"{mount.path}/t/rejected/torn.csv": False,
    }
    assert done["outboxes_to_reset"] == ["billing"]
    with pytest.raises(OSError):
        os.listdir(mount / "t/outbox/billing")
    tarnfs("outbox", mount / "t", "billing", "--reset")
    assert "ann" in (mount / "t/outbox/billing/0000000002.csv").read_text()


def test_it_names_kept_drops_in_any_inbox_s_dialect(tarnfs):
    fixed = settings("inbox.old", format="fixed", columns="id,name", widths="9,4", header="false")
    swapped = settings("inbox.swapped", rename="id:name,name:id")
    table = exchange(tarnfs, *fixed, *swapped, columns="id bigint, name string")
    staged = {"old/.a.dat": "007654321Anna\n", "swapped/.b.csv": "id,name\n5,7654321\n"}
    others = {"old/.c.dat": "000000005Bert\n", "swapped/.d.csv": "id,name\n7654321,5\n"}
    for path, text in (staged | others).items():
        assert table.send(path, text)
    assert not table.send("old/e.dat", "xxxxxxxxxBert\n007654321Anna\n")
    assert not table.send("padded.csv", "id\nx\n007654321\n")
    assert not table.send("unrelated.csv", "id\nx\n5\n")
    plan = json.loads(tarnfs("purge", "wh/t", "-", "--dry-run", "--json", stdin="id\n7654321\n"))
    kept = {os.path.relpath(it["path"], table.path): it["certain"] for it in plan["kept_drops"]}
    assert {path: certain for path, certain in kept.items() if ".error" not in path} == {
        **{f"inbox/{path}": True for path in staged},
        "rejected/e.dat": False,
        "rejected/padded.csv": False,
    }


@pytest.mark.parametrize("kind", READERS)
def test_a_mirrored_table_and_the_streams_that_its_mount_keeps(tarnfs, warehouse, kind):
    def event(position, key, value):
        return debezium("t", position, None, {"id": key, "value": value})

    (tarnfs.directory / "tarnfs.toml").write_text('[[route]]\nfrom = "shop.t"\nto = "t"\n')
    shape = ["--columns", "id string, value string", "--key", "id", "--format", kind]
    tarnfs("create", warehouse / "t", *shape, "--ordering", "source-position")
    table = Table.at(tarnfs, warehouse / "t")
    mount = tarnfs.mount(warehouse, "--config", "tarnfs.toml", "--no-maintenance")
    gone = debezium("t", 3, {"id": DELETED, "value": "x"}, None)
    (mount / "_inbox/1.jsonl").write_text(lines(event(1, "ann", "1"), event(2, GONE, "2"), gone))
    (mount / "_inbox/2.jsonl").write_text(lines(event(4, "ann", "bad")))
    table("revert", "main")
    (mount / "_inbox/.staged.jsonl").write_text(lines(event(5, GONE, "3")))
    (mount / "_inbox/.other.jsonl").write_text(lines(event(6, "ann", "4")))
    done = json.loads(tarnfs("purge", mount / "t", "-", "--yes", "--json", stdin=KEYS))
    assert [it["path"] for it in done["kept_drops"]] == [f"{mount.path}/_inbox/.staged.jsonl"]
    assert [(it["id"], it["value"]) for it in table.records()] == [("ann", "1")]
    assert holding(beneath(warehouse), SECRET) == []


def test_it_names_a_drop_that_a_mirror_has_yet_to_finish(tarnfs, warehouse, tmp_path):
    table = filled(tarnfs, warehouse / "ods/t")
    for journal in (warehouse / ".tarnfs-mirror", tmp_path / "journal"):
        (journal / "drops").mkdir(parents=True)
        for key in (GONE, "ann"):
            with pa.output_stream(journal / f"drops/{key}.zst", compression="zstd") as copy:
                copy.write(lines(debezium("t", 1, None, {"id": key})).encode())
        flags = [] if journal.parent == warehouse else ["--mirror-dir", journal]
        kept = table("purge", "keys.csv", "--dry-run", *flags)["kept_drops"]
        assert [it["path"] for it in kept] == [f"{journal}/drops/{GONE}.zst"]


def test_a_cache_that_was_not_in_use_is_emptied_when_it_next_meets_the_table(
    tarnfs, bucket, tmp_path
):
    table, cache = filled(tarnfs, f"{bucket}/t"), ("--cache-dir", tmp_path / "elsewhere")
    table.rows(*cache)
    assert holding(beneath(cache[1]), SECRET)
    table("purge", "keys.csv", "--yes")
    assert table.rows(*cache) == OTHERS
    assert holding(beneath(cache[1]), SECRET) == []


def test_cold_files_and_partition_names_lose_the_values(tarnfs, warehouse, bucket, minio):
    cold = ["--set", f"tarnfs.tier.location={bucket}", "--set", "tarnfs.tier.after=1d"]
    shape = ["--columns", "id string, day date, value string", "--key", "id"]
    tarnfs("create", warehouse / "t", *shape, "--partition-by", "day,id", *cold)
    table = Table.at(tarnfs, warehouse / "t")
    tarnfs(
        "put",
        table.location,
        "-",
        stdin=f"id,day,value\n{GONE},2020-01-01,{SECRET}\nann,2020-01-01,x\n",
    )
    table("tier")
    assert holding(objects(minio, bucket), SECRET)
    tarnfs("purge", table.location, "-", "--yes", stdin=KEYS)
    assert holding(beneath(table.location) | objects(minio, bucket), SECRET) == []
    assert [it["id"] for it in table.records()] == ["ann"]


def test_the_bounds_of_a_file_that_has_expired_go_too(tarnfs, warehouse):
    table = filled(tarnfs, warehouse / "t", "--set", "tarnfs.grace=0s")
    table("tag", "audit", "--delete")
    tarnfs("put", table.location, "keys.csv", "--delete")
    table("compact")
    table("expire", "--older-than", "0s", "--retain-last", "1")
    assert any(name.endswith(".avro") for name in holding(beneath(table.location), SECRET))
    table("purge", "keys.csv", "--yes")
    assert holding(beneath(table.location), SECRET) == [] and table.rows() == OTHERS


def test_another_writers_equality_deletes_go_and_its_recent_orphan_is_named(tarnfs, warehouse):
    table = filled(tarnfs, warehouse / "t", "--set", "tarnfs.writers-take-turns=true")
    table("alter", "partition-by", "")
    field = pa.field("id", pa.string(), metadata={"PARQUET:field_id": "1"})
    deletes = pa.table([[GONE, "cy"]], schema=pa.schema([field]))
    writer.add_deletes(writer.load(warehouse / "t"), deletes, equality_ids=[1])
    source = next(name for name in holding(beneath(table.location), SECRET) if "part=a" in name)
    orphan = shutil.copy(warehouse / "t" / source, warehouse / "t/data/00000-0-unfinished.parquet")
    run = tarnfs.run("purge", table.location, "keys.csv", "--yes", "--json")
    assert run.returncode == 1 and json.loads(run.stdout)["left"] == [str(orphan)]
    assert holding(beneath(table.location), SECRET) == ["data/00000-0-unfinished.parquet"]
    assert table.rows() == OTHERS[:2]


def test_an_absent_key_costs_an_iceberg_table_nothing(tarnfs, warehouse):
    table = filled(tarnfs, warehouse / "t")
    history = table.history()
    assert (
        json.loads(tarnfs("purge", table.location, "-", "--yes", "--json", stdin="id\nnobody\n"))[
            "snapshots"
        ]
        == []
    )
    assert table.history() == history


def test_what_cannot_be_purged_says_why_and_changes_nothing(tarnfs, warehouse):
    shared = filled(tarnfs, warehouse / "shared", "--set", "gc.enabled=false")
    assert "gc.enabled" in shared.fails("purge", "keys.csv", "--yes")
    assert len(shared.rows()) == 4
    assert "names no key" in tarnfs.fails("purge", shared.location, "-", stdin="id\n")
    tarnfs("create", warehouse / "keyless", "--columns", "id string")
    assert "no key" in tarnfs.fails("purge", warehouse / "keyless", "keys.csv", "--yes")
    appending = filled(tarnfs, warehouse / "appending", "--format", "delta")
    appending("alter", "set", "delta.appendOnly=true")
    assert "append-only" in appending.fails("purge", "keys.csv", "--yes")
