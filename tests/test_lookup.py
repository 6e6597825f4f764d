"""Finding rows without rendering the table: `lookup/`, `cat --where` and `history --key`."""

import csv
import datetime
import decimal
import json
import os
import random
import subprocess
from urllib.parse import quote

import deltalake
import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.exchange import FORMATS, exchange

every_format = pytest.mark.parametrize("table_format", FORMATS)
AWKWARD = ["a/b", "a.b", "a.csv", "a b", "it's", 'say "x"', "..", "a=b", "a%2Fb", "' or 1=1 --"]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def cat(tarnfs, table, *flags):
    lines = tarnfs("cat", table, "--format", "jsonl", *flags).splitlines()
    return [json.loads(line) for line in lines]


def versions(tarnfs, table, *key):
    flags = [f"--key={level}" for level in key]
    return [json.loads(line) for line in tarnfs("history", table, *flags, "--json").splitlines()]


@every_format
def test_a_lookup_gives_the_row_as_it_is_now_in_every_form(tarnfs, table_format):
    table = exchange(tarnfs, "--format", table_format, "--partition-by", "opened")
    lookup, header = table.path / "lookup", "id,name,balance,opened\n"
    assert (lookup / "id=42.csv").read_text() == header
    assert table.send("a.csv", header + "42,Ada,1.50,2025-01-15\n43,Bo,2,2025-01-15\n44,,3,\n")
    assert (lookup / "id=42.csv").read_text() == header + "42,Ada,1.50,2025-01-15\n"
    assert table.send("b.csv", "id,balance,opened\n42,9,2025-01-16\n")
    assert (lookup / "ID=42.csv").read_text() == header + "42,Ada,9.00,2025-01-16\n"
    assert pq.read_table(lookup / "id=42.parquet")["name"].to_pylist() == ["Ada"]
    assert (lookup / "id=42.xlsx").read_bytes().startswith(b"PK")
    for name, ids in {
        "opened=2025-01-15": [43],
        "opened=2025-01-16/name=Ada": [42],
        "opened=2025-01-15/name=Ada": [],
        "balance=2.0": [43],
        "id=42.5": [],
        "name=__HIVE_DEFAULT_PARTITION__": [44],
        "opened=__HIVE_DEFAULT_PARTITION__": [44],
    }.items():
        assert [row["id"] for row in rows_of(lookup / f"{name}.jsonl")] == ids, name
    assert table.send("delete/c.csv", "id\n42\n")
    assert (lookup / "id=42.csv").read_text() == header
    assert os.listdir(lookup) == ["README"]
    for name in ["nope=1.csv", "id=abc.csv", "id=.csv", "id.csv", "opened=2025-13-01.csv"]:
        assert not (lookup / name).exists(), name
    assert "no column nope" in table.mount.errors() and '"abc" is not' in table.mount.errors()


@every_format
def test_awkward_values_stay_values(tarnfs, table_format):
    table = exchange(tarnfs, "--format", table_format, columns="k string, n int", key="k")
    rows = [{"k": value, "n": number} for number, value in enumerate(AWKWARD)]
    assert table.send("a.jsonl", as_jsonl(rows))
    for row in rows:
        level, literal = "k=" + quote(row["k"], safe=" "), row["k"].replace("'", "''")
        assert rows_of(table.path / f"lookup/{level}.jsonl") == [row]
        assert cat(tarnfs, "wh/t", "--where", f"k = '{literal}'") == [row]
        assert [it["row"] for it in versions(tarnfs, "wh/t", level)] == [row]
    assert rows_of(table.path / "lookup/k=a%2Ecsv/n=2.jsonl") == [rows[2]]


def test_a_value_is_read_by_its_columns_type_and_the_tables_zone(tarnfs):
    columns = "id uuid, at timestamptz, ok boolean, x float, raw binary"
    table = exchange(tarnfs, "--set", "tarnfs.time-zone=Asia/Shanghai", columns=columns)
    key = "0b7e5c1e-3f0a-4c55-9d55-0123456789ab"
    other = f"{'0' * 32},2025-01-15T10:30:00Z,false,0.2,00"
    assert table.send("a.csv", f"id,at,ok,x,raw\n{key},2025-01-15T02:30:00Z,true,0.1,beef\n{other}")
    times = ["at=2025-01-15 10%3A30%3A00", "at=2025-01-15T02%3A30%3A00Z"]
    for name in [f"id={key}", *times, "ok=true", "x=0.1", "raw=beef"]:
        assert [row["id"] for row in rows_of(table.path / f"lookup/{name}.jsonl")] == [key], name
    assert not (table.path / "lookup/at=2025-01-15T02%3A30%3A00.0000001Z.csv").exists()


@every_format
def test_where_and_columns_apply_to_any_snapshot_and_to_changes(tarnfs, table_format):
    table = exchange(tarnfs, "--format", table_format)
    assert table.send("a.csv", "id,name,balance\n1,Ada,1\n2,Bo,2\n")
    tarnfs("tag", "wh/t", "first")
    assert table.send("b.csv", "id,name\n1,Eve\n3,Cy\n")
    chosen = ["--columns", "name,id", "--where"]
    assert tarnfs("cat", "wh/t", *chosen, "id = 1") == "name,id\nEve,1\n"
    assert tarnfs("cat", "wh/t", *chosen, "id = 1", "--snapshot", "first") == "name,id\nAda,1\n"
    assert tarnfs("cat", "wh/t", *chosen, "balance > 1") == "name,id\nBo,2\n"
    changes = ["--changes", "first..main"]
    assert tarnfs("cat", "wh/t", *chosen, "_op = 'insert'", *changes) == "name,id\nCy,3\n"
    assert sorted(tarnfs("cat", "wh/t", "--columns", "ID").split()) == ["1", "2", "3", "id"]
    assert "no column nope" in tarnfs.fails("cat", "wh/t", "--columns", "nope")
    assert "twice" in tarnfs.fails("cat", "wh/t", "--columns", "id,id")
    assert "--where" in tarnfs.fails("cat", "wh/t", "--where", "id = 1; drop table t")


def sample(rng, count):
    """Rows whose columns mostly rise with their position, so that statistics tell them apart."""

    def sometimes(value):
        return None if rng.random() < 0.1 else value

    start = datetime.datetime(1969, 12, 25, tzinfo=datetime.UTC)
    return pa.Table.from_pylist(
        [
            {
                "id": n,
                "part": sometimes(n // 100),
                "word": None if 100 <= n < 140 else f"{'aZé'[n * 3 // count]}{n // 7:03}",
                "amount": sometimes(decimal.Decimal(n - 150).scaleb(-1)),
                "ts": sometimes(start + datetime.timedelta(hours=n)),
                "x": sometimes(float("nan") if n % 50 == 0 else n / 4),
            }
            for n in range(count)
        ]
    )


def random_condition(rng, depth=2):
    if depth and rng.random() < 0.6:
        a, b = (random_condition(rng, depth - 1) for _ in range(2))
        return rng.choice([f"({a} and {b})", f"({a} or {b})", f"not ({a})"])
    n = rng.randrange(300)
    moment = datetime.datetime(1969, 12, 25, tzinfo=datetime.UTC) + datetime.timedelta(hours=n)
    column, value = rng.choice(
        [
            ("id", rng.choice([n, n + 0.5])),
            ("part", n // 100),
            ("word", f"'{'aZé'[n // 100]}{n // 7:03}'"),
            ("amount", (n - 150) / 10),
            ("ts", f"'{moment.isoformat()}'"),
            ("x", n / 4),
        ]
    )
    operator = rng.choice(["=", "=", "<>", "<", "<=", ">", ">="])
    compared = [f"{column} {operator} {value}", f"{value} {operator} {column}"]
    return rng.choice([*compared, *compared, f"{column} is null", f"{column} is not null"])


@pytest.mark.parametrize("layout", [*FORMATS, "transforms", "small row groups"])
def test_skipping_loses_no_row_that_duckdb_finds(tarnfs, tmp_path, layout):
    rng, location = random.Random(layout), tmp_path / "wh/t"
    rows = sample(rng, 300)
    if layout == "small row groups":
        small = deltalake.WriterProperties(max_row_group_size=20)
        deltalake.write_deltalake(location, rows, writer_properties=small)
    else:
        pq.write_table(rows, tmp_path / "all.parquet")
        pq.write_table(rows.take(list(range(0, 300, 9))), tmp_path / "again.parquet")
        flags = ["--format", layout, "--partition-by", "part"]
        if layout == "transforms":
            flags = ["--partition-by", "day(ts),bucket(2,id),truncate(1,word)"]
        tarnfs("create", location, "--like", "all.parquet", "--key", "id", *flags)
        tarnfs("put", location, "all.parquet")
        tarnfs("put", location, "again.parquet")
    peer = duckdb.connect()
    peer.register("given", rows)
    peer.execute("CREATE TABLE t AS FROM given")
    for condition in (random_condition(rng) for _ in range(30)):
        expected = peer.execute(f"SELECT id FROM t WHERE {condition} ORDER BY id").fetchall()
        found = tarnfs("cat", location, "--columns", "id", "--where", condition).split()[1:]
        assert sorted((int(number),) for number in found) == expected, condition


@pytest.mark.parametrize(
    ("flags", "condition"),
    [
        *((["--format", it, "--partition-by", "dt"], "dt >= '2025-01-16'") for it in FORMATS),
        (["--partition-by", "day(ts)"], "ts > '2025-01-16 00:00:00'"),
        (["--partition-by", "bucket(4,name)"], "name = 'Bo'"),
        ([], "id = 2"),
        (["--format", "delta"], "id >= 2"),
    ],
)
def test_a_file_that_metadata_rules_out_is_not_opened(tarnfs, tmp_path, flags, condition):
    columns = "id bigint, name string, dt date, ts timestamp"
    tarnfs("create", "wh/t", "--columns", columns, "--key", "id", *flags)
    tarnfs("put", "wh/t", "-", stdin="id,name,dt,ts\n1,Ada,2025-01-15,2025-01-15T10:00:00\n")
    [first] = (tmp_path / "wh/t").rglob("[!.]*.parquet")
    tarnfs("put", "wh/t", "-", stdin="id,name,dt,ts\n2,Bo,2025-01-16,2025-01-16T10:00:00\n")
    first.write_bytes(bytes(first.stat().st_size))
    assert tarnfs("cat", "wh/t", "--where", condition, "--columns", "id") == "id\n2\n"
    assert first.name in tarnfs.fails("cat", "wh/t")


def test_row_groups_that_statistics_rule_out_are_not_read(tarnfs, warehouse):
    rng = random.Random(1)
    rows = pa.table({"n": range(20_000), "noise": [rng.randbytes(40).hex() for _ in range(20_000)]})
    small = deltalake.WriterProperties(max_row_group_size=500)
    deltalake.write_deltalake(warehouse / "t", rows, writer_properties=small)
    mount = tarnfs.mount(warehouse)
    assert rows_of(mount / "t/lookup/n=12345.jsonl") == rows.slice(12345, 1).to_pylist()
    [file] = (warehouse / "t").glob("*.parquet")
    assert mount.metric("store_read_bytes_total") < file.stat().st_size / 10


@every_format
def test_a_key_is_found_by_the_index_where_statistics_cannot_help(tarnfs, table_format):
    shape = ["--columns", "id bigint, p int, noise string", "--key", "id", "--partition-by", "p"]
    tarnfs("create", "wh/t", *shape, "--format", table_format)
    rows = [{"id": n, "p": n % 8, "noise": str(n)} for n in range(800)]
    tarnfs("put", "wh/t", "-", stdin=as_jsonl(rows))
    mount = tarnfs.mount("wh", "--cache-dir", "empty", "--no-maintenance", "--refresh", "1h")
    assert rows_of(mount / "t/lookup/id=400.jsonl") == [rows[400]]
    assert mount.metric("index_segments_built_total") == 8
    # Only the file that has the next key is needed now.
    for file in (tarnfs.directory / "wh/t").rglob("*.parquet"):
        if 401 not in pq.ParquetFile(file).read(["id"])["id"].to_pylist():
            file.unlink()
    assert rows_of(mount / "t/lookup/id=401.jsonl") == [rows[401]]


@every_format
def test_a_rows_history_says_which_file_changed_it_when_and_by_whom(tarnfs, table_format):
    table = exchange(tarnfs, "--format", table_format)
    assert table.send("monday.csv", "id,name\n42,Ada\n43,Bo\n")
    assert table.send("other.csv", "id,name\n43,Cy\n")
    assert table.send("tuesday.csv", "id,balance\n42,7\n")
    tarnfs("compact", "wh/t")
    tarnfs("alter", "wh/t", "add-column", "note", "string")
    assert table.send("same.csv", "id,balance\n42,7\n")
    assert table.send("delete/gone.csv", "id\n42\n")
    assert table.send("back.csv", "id,name\n42,Eve\n")
    found = versions(tarnfs, "wh/t", "id=42")
    assert [(it["change"], it["sources"][0]["name"], it["row"]["name"]) for it in found] == [
        ("insert", "monday.csv", "Ada"),
        ("update", "tuesday.csv", "Ada"),
        ("delete", "gone.csv", "Ada"),
        ("insert", "back.csv", "Eve"),
    ]
    commits = {it["snapshot"]: it for it in rows_of(table.path / "history.jsonl")}
    assert all(commits[it["snapshot"]]["time"] == it["time"] for it in found)
    user = subprocess.check_output(["id", "-un"], text=True).strip()
    assert {(it["sources"][0]["uid"], it["sources"][0]["user"]) for it in found} == {
        (os.getuid(), user)
    }
    line = tarnfs("history", "wh/t", "--key", "id=42").splitlines()[1]
    assert line.split()[:5] == [found[1]["snapshot"], "update", "tuesday.csv", "by", user]
    assert versions(tarnfs, "wh/t", "id=7") == []


def test_history_follows_a_renamed_key_and_blames_no_commit_for_what_expired(tarnfs):
    shape = ["--columns", "a int, b string, v int", "--key", "a,b", "--set", "tarnfs.grace=0s"]
    tarnfs("create", "wh/t", *shape)
    for row in ["1,x/y,1", "2,z,1", "1,x/y,2"]:
        tarnfs("put", "wh/t", "-", stdin=f"a,b,v\n{row}\n")
    tarnfs("alter", "wh/t", "rename-column", "b", "c")
    tarnfs("expire", "wh/t", "--older-than", "0s", "--retain-last", "2")
    found = versions(tarnfs, "wh/t", "a=1/c=x%2Fy")
    assert found == versions(tarnfs, "wh/t", "c=x%2Fy", "a=1")
    summary = [(it["change"], len(it["sources"]), it["row"]["v"]) for it in found]
    assert summary == [("present", 0, 1), ("update", 1, 2)]
    assert "each column of the key" in tarnfs.fails("history", "wh/t", "--key", "a=1")
    assert "%2F" in tarnfs.fails("history", "wh/t", "--key", "a=1/c=x/y")
    tarnfs("create", "wh/log", "--columns", "a int")
    assert "no key" in tarnfs.fails("history", "wh/log", "--key", "a=1")


def test_every_public_table_gives_the_rows_that_a_scan_has(tarnfs, shared):
    """Each is asked for the first whole number of its first row."""
    mount, asked = tarnfs.mount(shared, "--read-only"), 0
    index = json.loads((shared / "tables/index.json").read_text())["tables"]
    for path in (entry["path"] for entry in index):
        try:
            rows = list(csv.reader((mount / f"{path}/current.csv").read_text().splitlines()))
            columns = json.loads((mount / f"{path}/table.json").read_text())["columns"]
        except (OSError, csv.Error):
            continue
        whole = [at for at, it in enumerate(columns) if it["type"] in ("int", "long")]
        for at in [at for at in whole if len(rows) > 1 and rows[1][at]][:1]:
            name = f"{quote(columns[at]['name'])}={rows[1][at]}.csv"
            found = list(csv.reader((mount / f"{path}/lookup/{name}").read_text().splitlines()))
            assert sorted(found[1:]) == sorted(it for it in rows[1:] if it[at] == rows[1][at]), path
            asked += 1
    assert asked > 20


@pytest.mark.parametrize("table_format", FORMATS)
def test_retyping_a_column_is_no_version_of_a_row(tarnfs, table_format):
    tarnfs("create", "wh/t", "--columns", "id int, v int", "--key", "id", "--format", table_format)
    tarnfs("put", "wh/t", "-", stdin="id,v\n1,5\n")
    tarnfs("alter", "wh/t", "retype-column", "v", "string")
    tarnfs("put", "wh/t", "-", stdin="id,v\n1,six\n")
    versions = map(json.loads, tarnfs("history", "wh/t", "--key", "id=1", "--json").splitlines())
    assert [(it["change"], it["row"]["v"]) for it in versions] == [("insert", 5), ("update", "six")]


def test_the_longest_list_that_a_condition_can_have(tarnfs):
    tarnfs("create", "wh/t", "--columns", "id int", "--key", "id")
    tarnfs("put", "wh/t", "-", stdin="id\n1\n2\n3\n4\n")
    listed = f"(1,{'0,' * 1000}2,{'0,' * 1000}3)"
    assert tarnfs("cat", "wh/t", "--where", f"id in {listed}").split() == ["id", "1", "2", "3"]
    assert tarnfs("cat", "wh/t", "--where", f"id not in {listed}").split() == ["id", "4"]
