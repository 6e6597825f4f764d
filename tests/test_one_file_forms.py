"""The one-file forms suit shell tools, and read back exactly."""

import json
import shutil

import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.drops import batch, create

TEXTS = ["Zoë à Besançon", "", None, "\\N", "NULL", " ", "a\\nb", "x\r\ny", '""', "_x0041_"]


def test_lines_end_with_lf_unless_the_table_asks_for_crlf(tarnfs, warehouse):
    tarnfs("create", "wh/t", "--columns", "id int, state string")
    tarnfs("put", "wh/t", "-", stdin="id,state\n1,paid\n2,open\n")
    table = tarnfs.mount(warehouse, "--refresh", "0s") / "t"
    for source in [f"cat {table}/current.csv", "tarnfs cat wh/t"]:
        assert tarnfs.sh(f"{source} | grep ',paid$'") == "1,paid\n"
    (snapshot,) = (table / "snapshots").iterdir()
    files = [table / "current.csv", snapshot.with_name(f"{snapshot.name}.csv")]
    assert [file.read_bytes() for file in files] == [b"id,state\n1,paid\n2,open\n"] * 2

    assert "one of lf, crlf" in tarnfs.fails("alter", "wh/t", "set", "tarnfs.line-end=dos")
    tarnfs("alter", "wh/t", "set", "tarnfs.line-end=crlf")
    tarnfs.sh("tarnfs cat wh/t > printed")
    files.append(tarnfs.directory / "printed")
    assert [file.read_bytes() for file in files] == [b"id,state\r\n1,paid\r\n2,open\r\n"] * 3
    assert b"\r" not in (table / "current.jsonl").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "latin1", "gbk", "utf-16le"])
def test_every_form_reads_back_whatever_the_tables_encoding(tarnfs, warehouse, encoding):
    create(tarnfs, warehouse / "t", "--set", f"tarnfs.encoding={encoding}")
    table = tarnfs.mount(warehouse, "--no-maintenance") / "t"
    pq.write_table(pa.table({"id": range(len(TEXTS)), "v": TEXTS}), table / "inbox/a.parquet")
    has_mark = (table / "current.csv").read_text().startswith("\ufeff")
    assert has_mark == (encoding in ["gbk", "utf-16le"])
    for form in ["csv", "jsonl", "xlsx", "parquet"]:
        saved = shutil.copy(table / f"current.{form}", tarnfs.directory)
        pq.write_table(pa.table({"id": range(len(TEXTS))}), table / "inbox/delete/all.parquet")
        shutil.copy(saved, table / "inbox")
        rows = map(json.loads, (table / "current.jsonl").read_text().splitlines())
        assert [row["v"] for row in rows] == TEXTS, form


def test_an_empty_string_in_a_sheet_is_text_and_the_same_on_every_mount(tarnfs, warehouse):
    create(tarnfs, warehouse / "t")
    tarnfs("put", "wh/t", "-", stdin=batch(1, v='""'))
    first, second = (tarnfs.mount(warehouse) / "t/current.xlsx" for _ in range(2))
    cells = openpyxl.load_workbook(first).active[2]
    assert [(cell.value, cell.data_type) for cell in cells[1:]] == [("", "s"), (None, "n")]
    assert list(pandas.read_excel(first).id) == [1]
    assert first.read_bytes() == second.read_bytes()
