"""`hide-columns`: a column's name and values are in no byte that the mount serves."""

import io
import json
import os
import zipfile

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.events import lines, wal2json
from harness.exchange import FORMATS, Exchange, settings

every_format = pytest.mark.parametrize("table_format", FORMATS)
COLUMNS = "id bigint, name string, tax_number string, region string"
ROWS = "id,name,tax_number,region\n1,Ada,SECRET1,eu\n2,Bo,SECRET2,eu\n3,Cy,SECRET3,us\n"
FORMS = ["", ".flat", ".hive", ".csv", ".jsonl", ".xlsx", ".parquet"]


def create(tarnfs, *flags, key="id"):
    # Without compression, a value that was copied into a view would show in its bytes.
    plain = ["--set", "write.parquet.compression-codec=uncompressed"]
    tarnfs("create", "wh/t", "--columns", COLUMNS, "--key", key, *plain, *flags)
    tarnfs("put", "wh/t", "-", stdin=ROWS)


def hiding(tarnfs, *columns, pattern="t", more=""):
    config = f'[table."{pattern}"]\nhide-columns = {json.dumps(columns)}\n{more}'
    (tarnfs.directory / "lake.toml").write_text(config)
    return Exchange(tarnfs.mount("wh", "--config", "lake.toml", "--refresh", "0s"))


def served(table):
    """Every name and every file of the mount, listed or not, both raw and decoded."""
    snapshots = os.listdir(table.path / "snapshots")
    data = ["current", "changes/main", "changes/..main", f"changes/{snapshots[0]}..main"]
    data += ["diff/main", f"diff/{snapshots[0]}..main"]
    data += ["read-optimized", *(f"snapshots/{name}" for name in snapshots)]
    tops = [table.path / f"{name}{form}" for name in data for form in FORMS]
    tops += [table.path / f"lookup/name=Bo{form}" for form in FORMS[3:]]
    tops += [table.path / "receipts", table.mount.path]
    parts = []
    for path in (it for top in tops if top.exists() for it in [top, *top.rglob("*")]):
        parts.append(str(path.relative_to(table.mount.path)).encode())
        if path.is_file():
            parts.append(content := path.read_bytes())
            if path.suffix == ".parquet":
                parts.append(str(pq.ParquetFile(io.BytesIO(content)).read().to_pylist()).encode())
            if path.suffix == ".xlsx":
                book = zipfile.ZipFile(io.BytesIO(content))
                parts += map(book.read, book.namelist())
    return b"\n".join(parts).lower()


def assert_hidden(table, *words):
    everything = served(table)
    assert everything.count(b"bo") > 20
    for word in ["secret", "tax_number", *words]:
        at = everything.find(word.encode())
        assert at < 0, everything[max(0, at - 200) : at + 100]


@every_format
@pytest.mark.parametrize("partition", ["region", "tax_number"])
def test_a_hidden_column_is_served_nowhere_and_drops_keep_it(tarnfs, table_format, partition):
    flags = settings("outbox.all", format="csv") + settings("outbox.full", content="full")
    flags += settings("outbox.diff", content="diff", format="csv")
    flags += settings("inbox.core", columns="id,tax_number", header="false")
    create(tarnfs, "--format", table_format, "--partition-by", partition, *flags)
    table = hiding(tarnfs, "Tax_Number", more='"tarnfs.inbox.own.rename" = "TN:tax_number"')
    assert table.take("all").startswith(b"_op,id,name,region\n")
    assert table.send("a.csv", "id,name\n1,Eve\n")
    assert table.send("core/b.csv", "3,SECRET4\n")
    assert not table.send("c.csv", "id,nickname\n1,x\n")
    assert "it has id, name, region." in table.reason("c.csv")
    assert not (table.path / "lookup/tax_number=SECRET1.csv").exists()
    assert table.lines() == ["1,Eve,eu", "2,Bo,eu", "3,Cy,us"]
    assert (table.path / "changes/main.csv").read_text() == "_op,id,name,region\n"
    assert_hidden(table)
    assert table.take("all") == b"_op,id,name,region\nupdate,1,Eve,eu\n"
    tarnfs("compact", table.path)
    stored = ["1,Eve,SECRET1,eu", "2,Bo,SECRET2,eu", "3,Cy,SECRET4,us"]
    assert sorted(tarnfs("cat", "wh/t").split()[1:]) == stored


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        (["--partition-by", "truncate(7,tax_number),region"], "id"),
        (["--ordering", "tax_number", "--sort-by", "tax_number"], "id"),
        ([], "id,tax_number"),
    ],
    ids=["transform", "ordering", "key"],
)
def test_a_column_with_a_role_is_hidden_too(tarnfs, flags, key):
    create(tarnfs, *flags, key=key)
    tarnfs("put", "wh/t", "-", stdin="id,name,tax_number\n1,Eve,SECRET1\n")
    table = hiding(tarnfs, "tax_number")
    table.send("a.csv", "id,name\n2,Bo\n")
    assert table.lines() == ["1,Eve,eu", "2,Bo,eu", "3,Cy,us"]
    assert_hidden(table)


def test_a_fault_in_a_hidden_column_is_placed_but_not_quoted(tarnfs):
    tarnfs("create", "wh/t", "--columns", "id int, salary int", "--key", "id")
    table = hiding(tarnfs, "salary")
    assert not table.send("a.csv", "id,salary\n1,SECRET\nx,2\n")
    assert "line 2, column (hidden)" in table.reason("a.csv") and '"x"' in table.reason("a.csv")
    said = table.reason("a.csv") + table.receipt("a.csv")["reason"] + table.mount.errors()
    assert "SECRET" not in said and "salary" not in said


def test_a_drop_that_would_erase_the_hidden_values_is_refused(tarnfs):
    create(
        tarnfs, *settings("inbox.over", mode="overwrite"), *settings("inbox.all", mode="replace")
    )
    table = hiding(tarnfs, "tax_number")
    assert not table.send("over/a.csv", "id,name\n1,Eve\n")
    assert "would erase" in table.reason("a.csv")
    assert table.send("all/a.csv", "id,name\n1,Eve\n")
    assert tarnfs("cat", "wh/t").split()[1:] == ["1,Eve,SECRET1,eu"]


def test_renaming_a_column_reveals_nothing(tarnfs):
    create(tarnfs)
    tarnfs("alter", "wh/t", "rename-column", "tax_number", "second_name")
    tarnfs("put", "wh/t", "-", stdin="id,name\n1,Eve\n")
    table = hiding(tarnfs, "second_name", pattern="*")
    assert_hidden(table, "second_name")
    tarnfs("alter", "wh/t", "rename-column", "second_name", "third_name")
    assert table.send("a.csv", "id,name\n1,Eva\n")
    assert not table.send("b.csv", "id,nickname\n1,x\n")
    assert_hidden(table, "second_name", "third_name")


@every_format
def test_history_does_not_say_what_became_of_a_hidden_column(tarnfs, table_format):
    tarnfs(
        "create",
        "wh/t",
        "--columns",
        "id int, name string",
        "--key",
        "id",
        "--format",
        table_format,
    )
    tarnfs("put", "wh/t", "-", stdin="id,name\n1,Bo\n")
    tarnfs("alter", "wh/t", "add-column", "tax_number", "int")
    tarnfs("alter", "wh/t", "add-column", "age", "int")
    tarnfs("put", "wh/t", "-", stdin="id,tax_number\n1,7654321\n")
    tarnfs("alter", "wh/t", "retype-column", "tax_number", "string")
    assert "retyped tax_number" in tarnfs("history", "wh/t")
    table = hiding(tarnfs, "tax_number")
    assert '"column":"age"' in (table.path / "history.jsonl").read_text()
    assert_hidden(table, ",7654321", '"7654321')


def test_a_name_is_followed_through_a_new_id_to_a_new_name(tarnfs):
    tarnfs("create", "wh/t", "--columns", "id int, a int", "--key", "id")
    tarnfs("put", "wh/t", "-", stdin="id,a\n1,5\n")
    for change in ["rename-column a b", "retype-column b string", "rename-column b c"]:
        tarnfs("alter", "wh/t", *change.split())
    assert (hiding(tarnfs, "a").path / "current.csv").read_text() == "id\n1\n"


def test_a_mirror_s_refusal_names_no_hidden_column(tarnfs):
    tarnfs("create", "wh/t", "--columns", "id int, salary int", "--key", "id")
    mount = hiding(tarnfs, "salary", more='[[route]]\nfrom = "shop.t"\nto = "t"\n').mount
    event = wal2json("t", 1, id=("integer", 1), salary=("text", "SECRET"), age=("integer", 3))
    with pytest.raises(OSError):
        (mount / "_inbox/a.jsonl").write_text(lines(event))
    told = ["_rejected/a.jsonl.error", "_receipts/a.jsonl.json", ".tarnfs/errors.log"]
    said = "".join((mount / path).read_text() for path in told)
    assert "add-column age" in said and "SECRET" not in said and "salary" not in said


def test_renaming_a_delta_column_reveals_nothing(tarnfs):
    create(tarnfs, "--format", "delta", "--set", "delta.columnMapping.mode=name")
    table = hiding(tarnfs, "tax_number", pattern="*")
    tarnfs("alter", "wh/t", "rename-column", "tax_number", "second_name")
    assert table.lines() == ["1,Ada,eu", "2,Bo,eu", "3,Cy,us"]
    assert_hidden(table, "second_name")


@pytest.mark.parametrize(("pattern", "name"), [("t", "tax_numbr"), ("*", "person.tax_number")])
def test_a_name_that_would_hide_nothing_closes_the_table(tarnfs, warehouse, pattern, name):
    deltalake.write_deltalake(warehouse / "t", pa.table({"person": [{"tax_number": "SECRET"}]}))
    table = hiding(tarnfs, name, pattern=pattern)
    with pytest.raises(OSError):
        table.lines()
    assert "hide-columns" in json.loads((table.path / "table.json").read_text())["error"]


def test_nothing_that_another_mount_made_is_served_or_spoiled(tarnfs):
    create(tarnfs, *settings("outbox.o", format="csv"))
    tarnfs("put", "wh/t", "-", stdin="id,name\n1,Eve\n")
    whole = Exchange(tarnfs.mount("wh"))
    assert b"SECRET" in whole.listed("o")[0].read_bytes()
    whole.mount.unmount()

    part = hiding(tarnfs, "tax_number")
    with pytest.raises(OSError):
        part.listed("o")
    assert "--reset" in part.mount.errors()
    tarnfs("outbox", part.path, "o", "--reset")
    assert b"SECRET" not in part.take("o")
    assert (part.path / "changes/main.csv").read_text().split()[1] == "update,1,Eve,eu"
    part.mount.unmount()
    # This one has the same cache.
    changes = tarnfs.mount("wh") / "t/changes/main.csv"
    assert changes.read_text().split()[1] == "update,1,Eve,SECRET1,eu"


@every_format
def test_a_drop_s_directories_are_kept_from_readers(tarnfs, table_format):
    create(tarnfs, "--format", table_format, "--partition-by", "tax_number")
    table = hiding(tarnfs, "tax_number")
    (table.path / "inbox/tax_number=SECRET4").mkdir()
    assert table.send("tax_number=SECRET4/a.csv", "id,name\n4,Di\n")
    for report in [table.path / "history.jsonl", table.mount.path / ".tarnfs/status.json"]:
        text = report.read_text()
        assert "(hidden)/a.csv" in text and "SECRET" not in text and "tax_number" not in text
    assert "4,Di,SECRET4," in tarnfs("cat", "wh/t")
