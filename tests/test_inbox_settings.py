"""Named inboxes, dialects, markers, guards and receipts, through a mount."""

import hashlib
import io
import json
import os
import time
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.exchange import FORMATS, Exchange, exchange, settings
from harness.product import wait_for

CORE = settings(
    "inbox.core",
    commit_on="marker",
    encoding="gbk",
    delimiter=r"\x01",
    header="false",
    columns="id,name,-,balance,opened",
    null=r"\N",
    date_format="%Y%m%d",
)
EXTRACT = "1\x01张三\x01x\x0110.50\x0120250115\n2\x01\\N\x01x\x01\\N\x0120250116\n".encode("gbk")
EXTRACTED = ["1,张三,10.50,2025-01-15", "2,,,2025-01-16"]
MAINFRAME = settings(
    "inbox.host",
    format="fixed",
    widths="4,6,8,8",
    columns="id,name,balance,opened",
    header="false",
    skip_lines=1,
    trailer="T{rows}",
    encoding="gbk",
)
RECORDS = (
    "H20250115\r\n0001张三  00010.5020250115\r\n0002Bo       -3.0020250116\r\nT0002\r\n\x1a".encode(
        "gbk"
    )
)


def zipped(members):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        for name, text in members.items():
            writer.writestr(name, text)
    return archive.getvalue()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_commits_with_its_marker_and_a_cut_one_never(tarnfs, kind):
    table = exchange(tarnfs, "--format", kind, *CORE)
    cut = EXTRACT.splitlines(keepends=True)[0]
    assert table.send("core/CUST.dat", cut)
    assert table.receipt("core/CUST.dat")["state"] == "waiting"
    assert not table.send("core/CUST.dat.done", "rows=2\n")
    assert "counts 2 rows, and the file has 1" in table.receipt("core/CUST.dat")["reason"]
    # A retry needs a marker too.
    tarnfs.sh(f"mv {table.path}/rejected/CUST.dat {table.path}/inbox/")
    assert os.listdir(table.path / "inbox/core") == ["CUST.dat"] and table.lines() == []

    assert table.send("core/CUST.dat", EXTRACT) and table.send("core/CUST.dat.done", "rows=2\r\n")
    assert table.lines() == EXTRACTED and os.listdir(table.path / "inbox/core") == []
    receipt = table.receipt("core/CUST.dat")
    assert (receipt["state"], receipt["inserted"]) == ("committed", 2)
    assert receipt["sha256"] == hashlib.sha256(EXTRACT).hexdigest()
    assert (table.path / "snapshots" / receipt["snapshot"]).is_dir()


@pytest.mark.parametrize("tool", ["sha256sum", "md5sum", "md5sum --tag"])
def test_a_checksum_is_verified_in_either_order(tarnfs, tool):
    table, marker = exchange(tarnfs, *CORE), f"core/a.{tool.split('sum')[0]}"
    (tarnfs.directory / "a").write_bytes(EXTRACT)
    digest = tarnfs.sh(f"{tool} a")
    assert table.send(marker, digest) and not table.send("core/a", EXTRACT.replace(b"10", b"99"))
    assert "checksum" in table.reason("a") and table.lines() == []
    assert table.send(marker, digest) and table.send("core/a", EXTRACT)
    assert table.lines() == EXTRACTED


def test_a_second_marker_does_not_vouch_for_the_next_file(tarnfs):
    table = exchange(tarnfs, *CORE)
    listed = f"{'0' * 64}  other\n{hashlib.sha256(EXTRACT).hexdigest()} *a\na rows: 2\n"
    assert table.send("core/a", EXTRACT) and table.send("core/a.sha256", listed)
    assert table.send("core/a.done", "") and table.send("core/a", b"3\x01\x01\x01\x01\n")
    assert table.lines() == EXTRACTED and os.listdir(table.path / "inbox/core") == ["a"]


def test_declared_text_may_be_padded_as_old_systems_pad_it(tarnfs):
    table = exchange(tarnfs, *settings("inbox", delimiter="|", trailer="T|{rows}"))
    assert table.send("a.dat", "id|name|\r\n1|a|\r\n  \r\nT|0001   \r\n\x1a\x1a\r\n")
    assert not table.send("b.dat", "id;name\n2;b\nT|1\n") and "delimiter" in table.reason("b.dat")
    assert table.lines() == ["1,a,,"]


def test_waiting_files_and_receipts_outlive_the_daemon(tarnfs, warehouse):
    table = exchange(tarnfs, *CORE, *settings("inbox.slow", commit_on="rename"))
    assert table.send("core/a.dat", EXTRACT) and table.send("slow/b.csv", "id\n3\n")
    assert table.send("old.csv", "id\n4\n") and table.send("new.csv", "id\n4\n")
    table.mount.kill()
    [old] = tarnfs.directory.glob("state/**/old.csv.json")
    os.utime(old, (time.time() - 8 * 86400,) * 2)
    table = Exchange(tarnfs.mount(warehouse, at=table.mount.path))
    assert "core/a.dat has waited" in tarnfs("status", table.mount.path)
    assert sorted(os.listdir(table.path / "receipts")) == ["core", "new.csv.json", "slow"]
    assert table.lines() == ["4,,,"] and os.listdir(table.path / "rejected") == []

    tarnfs.sh(f"cd {table.path}/inbox; touch core/a.dat.ok; mv slow/b.csv slow/c.csv")
    assert table.lines() == [*EXTRACTED, "3,,,", "4,,,"]
    assert os.listdir(table.path / "receipts/slow") == ["c.csv.json"]


def test_a_file_and_its_marker_that_a_crash_left_are_committed(tarnfs, warehouse):
    table = exchange(tarnfs, *CORE)
    assert table.send("core/a.dat", EXTRACT) and table.send("core/b.dat.done", "rows=2")
    table.mount.kill()
    [marker] = tarnfs.directory.glob("state/**/*b.dat.done")
    marker.rename(str(marker).replace("b.dat.done", "a.dat.done"))
    table = Exchange(tarnfs.mount(warehouse, at=table.mount.path))
    wait_for(lambda: table.lines() == EXTRACTED, "the commit")
    assert os.listdir(table.path / "inbox/core") == []


@pytest.mark.parametrize("kind", FORMATS)
def test_two_senders_cannot_be_misread_as_each_other(tarnfs, kind):
    partner = settings("inbox.partner", rename="CUST_NO:id,CUST_NAME:name")
    table = exchange(tarnfs, "--format", kind, *MAINFRAME, *partner)
    archive = zipped(
        {
            "../../b.csv": "CUST_NO,CUST_NAME\n3,later\n",
            "../../a.csv": "cust_no;cust_name\n3;earlier\n4;Di\n",
            "__MACOSX/._a.csv": "\0\0",
        }
    )
    assert not table.send("partner/f.dat", RECORDS) and not table.send("host/p.zip", archive)
    assert not table.send("host/short", RECORDS.replace(b"T0002", b"T0003"))
    assert not table.send("host/cut", RECORDS.partition(b"T0002")[0])
    assert "counts 3 rows" in table.reason("short") and "not a trailer" in table.reason("cut")
    assert table.lines() == []

    assert table.send("host/f.dat", RECORDS) and table.send("partner/p.zip", archive)
    expected = ["1,张三,10.50,2025-01-15", "2,Bo,-3.00,2025-01-16", "3,later,,", "4,Di,,"]
    assert table.lines() == expected
    assert not list(tarnfs.directory.parent.glob("[ab].csv")) + list(
        tarnfs.directory.glob("cache/**/[ab].csv")
    )


def test_a_zip_counts_by_its_unpacked_size(tarnfs, warehouse):
    exchange(tarnfs)
    table = Exchange(tarnfs.mount(warehouse, "--max-drop-size", "100KB"))
    assert not table.send("a.zip", zipped({f"{n}.csv": "id\n" + "1\n" * 30_000 for n in (1, 2)}))
    assert not table.send("b.zip", zipped({"a.csv": "id\n1\n"})[:-10])
    assert "unpacked" in table.reason("a.zip") and "cut short" in table.reason("b.zip")


def test_a_header_that_is_not_the_stated_columns_is_refused(tarnfs):
    table = exchange(tarnfs, *settings("inbox", columns="id,name", encoding="gbk"))
    assert not table.send("a.csv", "1,first\n2,second\n") and "header=false" in table.reason(
        "a.csv"
    )
    assert not table.send("b.csv", "id,name\n1,张三\n") and "UTF-8" in table.reason("b.csv")
    assert table.send("c.csv", "\ufeffID,Name\n1,张三\n") and table.lines() == ["1,张三,,"]


@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_replace_changes_exactly_the_difference(tarnfs, kind, mode):
    nightly = settings("inbox.full", mode="replace", max_deletes="10%")
    flags = ["--format", kind, "--write-mode", mode, "--ordering=ts", "--partition-by=p", *nightly]
    table = exchange(tarnfs, *flags, columns="id int, p int, ts int, tags list<string>, x double")

    def extract(rows):
        return "".join(json.dumps({"id": key, **row}) + "\n" for key, row in rows.items())

    rows = {key: {"p": key % 3, "ts": 5, "tags": ["a", "b"], "x": 0.0} for key in range(20_000)}
    assert table.send("full/1.jsonl", extract(rows))
    changes = [{"ts": 1}, {"tags": ["ab"]}, {"tags": None}, {"x": None}, {"p": 7}]
    expected = {20_000: "insert"} | dict.fromkeys(range(3, 300, 7), "delete")
    expected |= dict.fromkeys(range(500, 20_000, 100), "update")
    for key, operation in expected.items():
        rows[key] = rows.get(key, rows[0]) | changes[key // 100 % 5]
        if operation == "delete":
            del rows[key]
    assert table.send("full/2.jsonl", extract(dict(reversed(rows.items()))))

    receipt = table.receipt("full/2.jsonl")
    assert [receipt[count] for count in ("inserted", "updated", "deleted")] == [1, 195, 43]
    found = pq.read_table(table.path / f"changes/{receipt['snapshot']}.parquet").to_pylist()
    assert {row["id"]: row["_op"] for row in found} == expected
    assert not table.send("full/half.jsonl", extract(dict(list(rows.items())[:10_000])))
    assert "max-deletes is 10%" in table.reason("half.jsonl")
    stored = pq.read_table(table.path / "current.parquet").to_pylist()
    assert {row.pop("id"): row for row in stored} == rows
    tarnfs("verify", table.path)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("key", ["id", ""])
def test_only_a_stated_limit_lets_a_replace_empty_a_table(tarnfs, kind, key):
    table = exchange(tarnfs, "--format", kind, *settings("inbox", mode="replace"), key=key)
    assert table.send("a.csv", "id\n1\n2\n") and table.send("b.csv", "id\n2\n3\n")
    assert not table.send("c.csv", "id\n") and not table.send("changes.csv", "_op,id\ndelete,9\n")
    (table.path / "inbox/parts").mkdir()
    assert not table.send("parts/1.csv", "id\n1\n")
    assert table.lines() == ["2,,,", "3,,,"]
    tarnfs("alter", table.path, "set", "tarnfs.inbox.max-deletes=100%")
    table.send("blank.csv", "")
    assert len(table.lines()) == 2
    assert table.send("d.csv", "id\n") and table.lines() == []


@pytest.mark.parametrize("kind", FORMATS)
def test_yesterdays_file_adds_nothing(tarnfs, kind):
    flags = settings("inbox", duplicates="skip") + settings("inbox.strict", duplicates="refuse")
    table = exchange(tarnfs, "--format", kind, *flags, key="")
    assert table.send("monday.csv", "id\n1\n") and table.send("tuesday.csv", "id\n1\n")
    first, second = table.receipt("monday.csv"), table.receipt("tuesday.csv")
    assert (second["state"], second["snapshot"]) == ("duplicate", first["snapshot"])
    assert not table.send("strict/a.csv", "id\n1\n") and "monday.csv" in table.reason("a.csv")
    assert "skipped" in tarnfs("put", table.path, "-", stdin="id\n1\n")
    tarnfs.sh(
        f"printf 'id\\n2\\n' >f; for n in 1 2 3 4 5 6; do cp f {table.path}/inbox/$n & done; wait"
    )
    assert table.lines() == ["1,,,", "2,,,"]


@pytest.mark.parametrize(("kind", "rows"), [("iceberg", 10**6), ("hudi", 10**4), ("delta", 10**4)])
def test_three_bad_rows_are_kept_back_mended_and_dropped_again(tarnfs, kind, rows):
    lenient = settings("inbox.feed", max_bad_rows=3, delimiter="|", trailer="END {rows}")
    table = exchange(tarnfs, "--format", kind, *lenient, columns="id int, n int")
    lines = [f"{key}|1" for key in range(rows)]
    lines[5], lines[rows // 2], lines[-1] = "5|oops", f"{rows // 2}|1|oops", "oops|1"
    assert table.send("feed/f.csv", "\n".join(["id|n", *lines, f"END {rows}"]))
    assert [table.receipt("feed/f.csv")[count] for count in ("inserted", "bad_rows")] == [
        rows - 3,
        3,
    ]
    assert "line 7, column n" in table.reason("f.csv.bad")

    bad = table.path / "rejected/f.csv.bad"
    assert bad.read_text() == f"id|n\n5|oops\n{rows // 2}|1|oops\noops|1\nEND 3\n"
    tarnfs.sh(f"sed -i 's/1|oops/1/; s/|oops/|1/; s/oops/{rows - 1}/' {bad}")
    bad.rename(table.path / "inbox" / bad.name)
    assert table.lines() == sorted(f"{key},1" for key in range(rows))
    assert os.listdir(table.path / "rejected") == []


def test_bad_rows_of_other_formats_are_kept_as_json(tarnfs):
    table = exchange(tarnfs, *settings("inbox", max_bad_rows="50%"), columns="id int, n list<int>")
    pq.write_table(pa.table({"id": [1, 2**40], "n": [[1], [2, None]]}), file := io.BytesIO())
    assert table.send("a.parquet", file.getvalue())
    kept = json.loads((table.path / "rejected/a.parquet.bad").read_text())
    assert kept == {"id": 2**40, "n": [2, None]}
    assert not table.send("b.jsonl", '{"id":"x"}\n{"id":2,}\n{"id":3}\n')
    assert "2 rows are bad" in table.reason("b.jsonl") and table.lines() == ["1,[1]"]
    tarnfs("put", table.path, "-", stdin="id\nx\n4\n")
    assert (tarnfs.directory / "stdin.bad").read_text() == "id\nx\n"


def test_a_refusal_lists_the_first_hundred_faults(tarnfs):
    table = exchange(tarnfs)
    assert not table.send("a.csv", "id,balance\n" + "1,1\n1,x\n" * 500)
    faults = [line for line in table.reason("a.csv").splitlines() if "column balance" in line]
    assert len(faults) == 100 and faults[-1].startswith("line 201,")
    assert not table.send("b.csv", "id,nope\n" + "1,1\n" * 500)
    assert table.reason("b.csv").count("no column") == 1


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (["inbox.core.delimeter=|"], "tarnfs.inbox.core.delimiter"),
        (["timezone=UTC"], "tarnfs.time-zone"),
        (["outbox.format=csv"], "tarnfs.outbox.NAME.format"),
        (["inbox.mode=replce"], "The nearest is replace"),
        (["inbox.header=false"], "tarnfs.inbox.columns"),
        (["inbox.a.columns=id,nmae"], "nmae"),
        (["inbox.mode=replace", "inbox.max-bad-rows=1"], "would delete"),
        (["inbox.date-format=%Y-%d-%m"], "date-format"),
        (["outbox.a.where=regoin = 1"], "regoin"),
        (["outbox.a.format=fixed", "outbox.a.widths=1,1,1,1"], "5 widths"),
        (["outbox.a.format=parquet", "outbox.a.trailer=T"], "is for csv and fixed"),
        (["list-forms=pdf"], "xlsx"),
    ],
)
def test_a_bad_setting_is_refused_when_it_is_set(tarnfs, given, named):
    tarnfs("create", "t", "--columns=id int, name string, a int, b int")
    assert named in tarnfs.fails("alter", "t", "set", *(f"tarnfs.{it}" for it in given))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_configuration_file_stands_over_properties_and_stores_none(tarnfs, warehouse, kind):
    stored = warehouse / "sales/t"
    shape = ["--columns=id int, at timestamptz", "--set=tarnfs.time-zone=UTC"]
    tarnfs("create", stored, "--format", kind, *shape)
    (config := tarnfs.directory / "lake.toml").write_text("""
        [table."*"]
        "tarnfs.time-zone" = "Europe/Oslo"
        tarnfs.schema.auto-add = true
        [table."sales/*"]
        "tarnfs.time-zone" = "Asia/Shanghai"
        "tarnfs.inbox.tabs.delimiter" = "\\t"
        "tarnfs.list-forms" = ["csv", "xlsx"]
    """)
    table = Exchange(tarnfs.mount(warehouse, "--config", config), "sales/t")
    assert table.send("tabs/a", "id\tat\tnew\n1\t2025-01-15 08:00\tx\n")
    tarnfs("put", table.path, "--inbox=tabs", "-", stdin="id\tat\n2\t2025-01-15 09:00\n")
    tarnfs("alter", table.path, "set", "tarnfs.grace=2h")
    assert table.lines() == ["1,2025-01-15T00:00:00Z,x", "2,2025-01-15T01:00:00Z,"]
    assert {"current.csv", "current.xlsx", "receipts"} <= set(os.listdir(table.path))

    def properties(path):
        return json.loads((path / "table.json").read_text())["properties"]

    assert properties(table.path)["tarnfs.time-zone"] == "Asia/Shanghai"
    own = properties(tarnfs.mount(warehouse) / "sales/t")
    assert own["tarnfs.time-zone"] == "UTC" and "tarnfs.list-forms" not in own
    config.write_text('[table."*"]\n"tarnfs.inbox.mdoe" = "replace"\n')
    assert "tarnfs.inbox.mode" in tarnfs.fails("mount", warehouse, "mnt", "--config", config)


def test_a_named_inbox_comes_and_goes_with_its_settings(tarnfs):
    table = exchange(tarnfs)
    tarnfs("alter", table.path, "set", "tarnfs.inbox.gone.mode=delete")
    assert table.send("a.csv", "id\n1\n2\n") and table.send("gone/a.csv", "id\n1\n")
    with pytest.raises(PermissionError):
        (table.path / "inbox/gone").rmdir()
    assert not table.send("gone/b.csv", "id\nx\n")
    tarnfs("alter", table.path, "unset", "tarnfs.inbox.gone.mode")
    assert not table.send("gone/a.csv", "id\n1\n")
    (table.path / "rejected/b.csv").write_text("id\n1\n")
    with pytest.raises(OSError):
        (table.path / "rejected/b.csv").rename(table.path / "inbox/b.csv")
    assert "lost its settings" in table.reason("b.csv") and table.lines() == ["2,,,"]


def test_a_cut_last_row_is_no_bad_row(tarnfs):
    table = exchange(tarnfs, *settings("inbox", max_bad_rows=5))
    assert not table.send("a.csv", "id,opened\n1,2025-01-01\n2,2025-0")
    assert "cut short" in table.reason("a.csv") and table.lines() == []


def test_the_same_bytes_in_another_partition_or_as_keys_are_no_duplicate(tarnfs):
    table = exchange(tarnfs, *settings("inbox", duplicates="skip"), key="id,name")
    for name in "ab":
        (table.path / f"inbox/name={name}").mkdir()
        assert table.send(f"name={name}/f.csv", "id\n1\n")
    assert table.send("f.zip", zipped({"name=c/f.csv": "id\n1\n"}))
    assert table.send("g.csv", "id,name\n2,d\n") and table.send("delete/g.csv", "id,name\n2,d\n")
    assert table.lines() == ["1,a,,", "1,b,,", "1,c,,"]
