"""Files written by other people's tools, dropped through a real mount and read back."""

import datetime as dt
import errno
import gzip
import json
import shutil
import uuid
from decimal import Decimal

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.readers import connect, quoted, read_views, read_with_pyiceberg, rows

ORDERS = "id bigint, name string, amount decimal(12,2), day date, at timestamp"
FIRST_AT = dt.datetime(2025, 1, 15, 10, 30, 0, 123456)
ORDER_ROWS = [
    dict(id=1, name='Zoë "Z"', amount=Decimal("1234.50"), day=dt.date(2025, 1, 15), at=FIRST_AT),
    dict(id=2, name="Lee,\nAnn", amount=Decimal("-0.07"), day=dt.date(1999, 3, 4), at=None),
    dict(id=3, name=None, amount=None, day=None, at=dt.datetime(2025, 12, 31)),
]


@pytest.fixture
def mount(tarnfs, warehouse):
    return tarnfs.mount(warehouse, "--refresh", "0s")


@pytest.fixture
def create(tarnfs, warehouse, mount):
    """Creates a table with the key `id`, and gives its directory in the mount."""

    def table(columns, *flags, name="t"):
        tarnfs("create", warehouse / name, "--columns", columns, "--key", "id", *flags)
        return mount / name

    return table


def drop(table, name, content):
    (table / "inbox" / name).write_bytes(content.encode() if isinstance(content, str) else content)


def refusal(table, name, content, code=errno.EINVAL):
    """Drops a file that must fail and change nothing, and gives the reason kept for it."""
    history = (table / "history.jsonl").read_text()
    before = set((table / "rejected").glob("*.error"))
    with pytest.raises(OSError) as failure:
        drop(table, name, content)
    assert failure.value.errno == code
    assert (table / "history.jsonl").read_text() == history
    (reason,) = set((table / "rejected").glob("*.error")) - before
    return reason.read_text()


def current(table):
    return rows(read_views(table / "current"))


def with_pandas(method, **options):
    return lambda table, path: getattr(table.to_pandas(), method)(path, **options)


def with_duckdb(options):
    def write(table, path):
        connection = connect()
        connection.register("source", table)
        connection.execute(f"COPY source TO {quoted(path)} ({options})")

    return write


def with_polars(method):
    return lambda table, path: getattr(pl.from_arrow(table), method)(path)


def with_openpyxl(table, path):
    book = openpyxl.Workbook()
    book.active.append(["Orders for January"])
    book.active.append([])
    book.active.append([name.upper() for name in table.column_names])
    for row in table.to_pylist():
        book.active.append(list(row.values()))
    book.create_sheet("Notes").append(["Checked by finance"])
    book.save(path)


def with_int96(table, path):
    pq.write_table(table, path, use_deprecated_int96_timestamps=True)


WRITERS = {
    "pandas.csv": with_pandas("to_csv"),
    "pandas-european.csv": with_pandas("to_csv", sep=";", encoding="utf-8-sig", index=False),
    "pandas-utf16.tsv": with_pandas("to_csv", sep="\t", encoding="utf-16"),
    "pandas.csv.gz": with_pandas("to_csv", quoting=1, na_rep="", index=False),
    "pandas.jsonl": with_pandas(
        "to_json", orient="records", lines=True, date_format="iso", date_unit="us"
    ),
    "pandas.parquet": with_pandas("to_parquet", index=True),
    "duckdb.csv.zst": with_duckdb("FORMAT csv, COMPRESSION zstd"),
    "duckdb.json": with_duckdb("FORMAT json, ARRAY true"),
    "duckdb-part": with_duckdb("FORMAT parquet"),
    "polars.csv": with_polars("write_csv"),
    "polars.ndjson": with_polars("write_ndjson"),
    "polars.parquet": with_polars("write_parquet"),
    "openpyxl.xlsx": with_openpyxl,
    "int96.parquet": with_int96,
}


def test_every_tools_file_gives_the_same_rows(create, tmp_path):
    for number, (name, write) in enumerate(WRITERS.items()):
        table = create(ORDERS, name=f"t{number}")
        write(pa.Table.from_pylist(ORDER_ROWS), tmp_path / name)
        shutil.copy(tmp_path / name, table / "inbox")
        expected = ORDER_ROWS
        if name == "pandas.csv.gz":
            # Quoting every field turns null text into the empty string.
            expected = [row | {"name": row["name"] or ""} for row in ORDER_ROWS]
        assert current(table) == rows(expected), name


def test_a_file_that_repeats_keys_leaves_one_row_each(create):
    table = create("id int, v string")
    drop(table, "a.csv", "id,v\n1,old\n")
    drop(table, "b.csv", "id,v\n1,a\n2,b\n1.0,c\n 2 ,d\n")
    assert current(table) == rows([{"id": 1, "v": "c"}, {"id": 2, "v": "d"}])


def test_one_instant_is_one_value_and_partition_under_any_daemon_zone(tarnfs, warehouse):
    columns = "id int, at timestamptz"
    tarnfs("create", warehouse / "t", "--columns", columns, "--partition-by", "day(at)")
    spellings = ["2025-01-15 23:30:00", "2025-01-16T08:30:00+09:00", "2025-01-15T18:30-0500"]
    for zone in ["Asia/Tokyo", "America/Los_Angeles"]:
        tarnfs.env["TZ"] = zone
        mount = tarnfs.mount(warehouse)
        drop(mount / "t", "a.csv", "id,at\n" + "".join(f"1,{at}\n" for at in spellings))
        assert [level.name for level in (mount / "t/current").iterdir()] == ["at_day=2025-01-15"]
        mount.unmount()
    expected = [{"id": 1, "at": dt.datetime(2025, 1, 15, 23, 30)}] * 6
    assert rows(read_with_pyiceberg(warehouse / "t")) == rows(expected)


def test_values_convert_exactly_or_are_refused(create):
    table = create("id int, tenths decimal(5,1), whole decimal(5,0), s string")
    assert 'line 2, column tenths: "1.99"' in refusal(table, "a.csv", "id,tenths\n1,1.99\n")
    assert "outside the range of int" in refusal(table, "b.jsonl", json.dumps({"id": 2**40}))
    drop(table, "c.csv", 'id,whole,s\n1,1.0,""\n2,1,\n3,1,"NULL"\n')
    same = {"tenths": None, "whole": Decimal(1)}
    assert current(table) == rows(
        same | {"id": n, "s": s} for n, s in enumerate(["", None, "NULL"], 1)
    )


def test_a_spreadsheets_csv_gives_the_clean_files_rows(create):
    clean, saved = create(ORDERS, name="clean"), create(ORDERS, name="saved")
    drop(clean, "a.csv", "id,name,amount,day\n1,Zoë,1234.50,2025-01-15\n2,Ann,0.5,2025-03-04\n")
    lines = ["\ufeffOrders;;;", ";;;", "ID;Name;AMOUNT;Day", "1;Zoë;1.234,50;15 Jan 2025", ""]
    drop(saved, "a.CSV", "\r\n".join([*lines, "2;Ann;0,5;4 Mar 2025", ";;;"]))
    assert current(saved) == current(clean)
    assert current(saved).total() == 2


def test_an_open_question_is_refused_with_a_remedy_that_works(tarnfs, create):
    table = create("id int, day date, name string")
    content = "id,day,name\n1,03/04/2025,Zoë\n".encode("cp1252")
    assert "tarnfs.encoding" in refusal(table, "a.csv", content)
    tarnfs("alter", table, "set", "tarnfs.encoding=windows-1252")
    assert "tarnfs.date-order" in refusal(table, "a.csv", content)
    tarnfs("alter", table, "set", "tarnfs.date-order=dmy")
    drop(table, "a.csv", content)
    assert current(table) == rows([{"id": 1, "day": dt.date(2025, 4, 3), "name": "Zoë"}])
    assert "dmy, mdy" in tarnfs.fails("alter", table, "set", "tarnfs.date-order=european")


def test_one_bad_row_at_the_end_of_a_million_commits_nothing(create):
    table = create("id int, v int")
    content = "id,v\n" + "".join(f"{n},1\n" for n in range(1_000_000)) + "0,one\n"
    assert 'line 1000002, column v: "one"' in refusal(table, "a.csv", content)


def test_pandas_and_duckdb_write_straight_into_the_inbox_twice(create):
    table = create("id int, v int")
    target = table / "inbox/batch.parquet"
    frame = pd.DataFrame({"id": [1, 2, 3, 4], "v": [0, 1, 1, 0]})
    frame[frame.id != 2].to_parquet(target)
    frame[frame.id != 3].assign(v=5).to_parquet(target)
    for key in [4, 5]:
        connect().execute(f"COPY (SELECT {key} AS id, 9 AS v) TO {quoted(target)}")
    assert len((table / "history.jsonl").read_text().splitlines()) == 4
    assert current(table) == rows({"id": k, "v": v} for k, v in enumerate([5, 5, 1, 9, 9], 1))


TEXTS = ["", " a ", "NULL", 'x,"y"\r\n=1+1', "007"]
MOMENTS = [dt.datetime.min, dt.datetime.max, dt.datetime(1969, 12, 31, 23, 59, 59, 1)]
EVERY_TYPE = {
    "boolean": pa.array([True, False]),
    "int": pa.array([-(2**31), 2**31 - 1], pa.int32()),
    "bigint": pa.array([-(2**63), 2**63 - 1]),
    "float": pa.array([0.1, 1.234, 3.4028234e38, 1e-45, float("nan")], pa.float32()),
    "double": pa.array([0.1 + 0.2, 1.234, 1e23, 5e-324, float("-inf")]),
    "decimal(9,3)": pa.array([Decimal("1.234"), Decimal("-0.001")]),
    "decimal(38,10)": pa.array([Decimal("9" * 28 + "." + "9" * 10)]),
    "date": pa.array([moment.date() for moment in MOMENTS]),
    "time": pa.array([moment.time() for moment in MOMENTS]),
    "timestamp": pa.array(MOMENTS),
    "timestamptz": pa.array(MOMENTS, pa.timestamp("us", "UTC")),
    "string": pa.array(TEXTS),
    "uuid": pa.array([uuid.UUID(int=2**127 + 1).bytes], pa.binary(16)),
    "fixed(3)": pa.array([b"\x00\x12\x34"], pa.binary(3)),
    "binary": pa.array([b"", b"\xff\x00", b"\x12"]),
    "list<string>": pa.array([[], [None], TEXTS]),
    "map<string,double>": pa.array([[], [("", 1.234), ("a", None)]], pa.map_("string", "double")),
    "struct<a date, b list<int>>": pa.array([{"a": None, "b": None}, {"a": dt.date.max, "b": [1]}]),
}


def test_every_form_of_a_table_drops_into_its_twin(create, warehouse):
    columns = "id int, " + ", ".join(f"c{n} {of}" for n, of in enumerate(EVERY_TYPE))
    padded = (pa.concat_arrays([v, pa.nulls(6 - len(v), v.type)]) for v in EVERY_TYPE.values())
    written = pa.table({"id": range(6)} | {f"c{n}": values for n, values in enumerate(padded)})
    source = create(columns)
    pq.write_table(written, source / "inbox/all.parquet")
    assert rows(read_with_pyiceberg(warehouse / "t")) == rows(written)
    for form in ["csv", "jsonl", "parquet"]:
        shutil.copy(source / f"current.{form}", create(columns, name=form) / "inbox")
        assert rows(read_with_pyiceberg(warehouse / form)) == rows(written), form


def test_nanosecond_timestamps_survive_every_form(create):
    columns = "id int, at timestamp_ns, utc timestamptz_ns"
    source = create(columns, "--format-version", "3")
    drop(
        source,
        "a.csv",
        "id,at,utc\n1,1970-01-01 00:00:00.000000001,1970-01-01T01:00:00.000000002+01\n",
    )
    for form in ["csv", "jsonl", "parquet"]:
        twin = create(columns, "--format-version", "3", name=form)
        shutil.copy(source / f"current.{form}", twin / "inbox")
        found = pq.read_table(twin / "current.parquet")
        assert [found[name].cast("int64").to_pylist() for name in ["at", "utc"]] == [[1], [2]]


def test_int96_keeps_far_years_and_never_loses_nanoseconds(create, tmp_path):
    table = create("id int, at timestamp")
    with_int96(pa.table({"id": [1, 2], "at": MOMENTS[:2]}), table / "inbox/a.parquet")
    assert current(table) == rows([{"id": 1, "at": MOMENTS[0]}, {"id": 2, "at": MOMENTS[1]}])
    with_int96(pa.table({"id": [3], "at": pa.array([1], "timestamp[ns]")}), tmp_path / "b")
    assert "more digits" in refusal(table, "b.parquet", (tmp_path / "b").read_bytes())


def test_int96_is_an_instant_unless_its_writer_meant_a_clock(create, tmp_path):
    table = create("id int, at timestamptz", "--set", "tarnfs.time-zone=Asia/Shanghai")
    noon = dt.datetime(2025, 1, 15, 12)

    def write(key, zone=None, **options):
        values = pa.table({"id": [key], "at": pa.array([noon], pa.timestamp("us", zone))})
        pq.write_table(values, tmp_path / "a", use_deprecated_int96_timestamps=True, **options)
        return (tmp_path / "a").read_bytes()

    drop(table, "spark.parquet", write(1, store_schema=False))
    drop(table, "arrow-utc.parquet", write(2, "UTC"))
    drop(table, "arrow-clock.parquet", write(3))
    impala = b"impala version 4.".ljust(len(b"parquet-cpp-arrow"))
    drop(
        table, "impala.parquet", write(4, store_schema=False).replace(b"parquet-cpp-arrow", impala)
    )
    hours = {1: 12, 2: 12, 3: 4, 4: 4}
    assert current(table) == rows({"id": k, "at": noon.replace(hour=h)} for k, h in hours.items())


@pytest.mark.parametrize(
    "footer",
    [
        {"org.apache.spark.version": "2.4.8"},
        {
            "org.apache.spark.version": "3.5.1",
            "org.apache.spark.legacyDateTime": "",
            "org.apache.spark.legacyINT96": "",
        },
    ],
)
def test_julian_dates_keep_the_day_that_spark_showed(create, footer):
    table = create("id int, day date, at timestamp")
    days = [-719_164, -171_489, 20_103]
    at = pa.array([day * 86_400_000_000 for day in days], pa.timestamp("us", "UTC"))
    written = pa.table({"id": [0, 1, 2], "day": pa.array(days, pa.date32()), "at": at})
    with_int96(written.replace_schema_metadata(footer), table / "inbox/a.parquet")
    shown = [dt.datetime(1, 1, 1), dt.datetime(1500, 6, 15), dt.datetime(2025, 1, 15)]
    assert current(table) == rows(dict(id=n, day=at.date(), at=at) for n, at in enumerate(shown))


def test_pandas_durations_periods_and_default_json_are_refused(create):
    table = create("id string, v string")
    frame = pd.DataFrame({"id": ["a", "b"], "v": pd.to_timedelta([1, 2], unit="D")})
    assert "unit would be lost" in refusal(table, "a.parquet", frame.to_parquet())
    frame["v"] = pd.period_range("2025-01", periods=2, freq="M")
    assert "unit would be lost" in refusal(table, "b.parquet", frame.to_parquet())
    assert "whole table" in refusal(table, "c.json", frame.assign(v="x").to_json())


def test_a_tables_own_text_reads_back_whatever_its_settings(create):
    settings = [
        "tarnfs.encoding=latin1",
        "tarnfs.decimal-mark=comma",
        "tarnfs.inbox.dialect=pg-text",
    ]
    flags = [f"--set={setting}" for setting in settings]
    columns = "id int, name string, rate decimal(9,3)"
    source = create(columns, *flags)
    drop(source, "a.csv", "id;name;rate\n1;Zoë\\n;1,234\n".encode("latin1"))
    for form in ["csv", "jsonl", "xlsx"]:
        twin = create(columns, *flags, name=form)
        shutil.copy(source / f"current.{form}", twin / "inbox")
        assert current(twin) == rows([dict(id=1, name="Zoë\\n", rate=Decimal("1.234"))]), form


def test_pandas_merged_index_cells_fill_their_rows(create, tmp_path):
    table = create("id int, region string, v int")
    frame = pd.DataFrame({"region": ["north", "north", "south"], "id": [1, 2, 3], "v": [7, 8, 9]})
    frame.set_index(["region", "id"]).to_excel(tmp_path / "a.xlsx")
    shutil.copy(tmp_path / "a.xlsx", table / "inbox")
    assert current(table) == rows(frame.to_dict("records"))


def test_a_guessed_type_is_printed_and_checked_until_it_is_confirmed(
    tarnfs, warehouse, mount, tmp_path
):
    (tmp_path / "a.csv").write_text("id,zip,city\n1,10115,Berlin\n")
    printed = tarnfs("create", warehouse / "t", "--like", "a.csv", "--key", "id")
    assert "\n  zip bigint (guessed)\n  city string\n" in printed
    tarnfs("alter", mount / "t", "rename-column", "zip", "code")
    later = "id,code\n2,010020\n"
    assert 'column code: "010020" would change' in refusal(mount / "t", "b.csv", later)
    tarnfs("alter", mount / "t", "widen-column", "code", "bigint")
    drop(mount / "t", "b.csv", later)
    assert current(mount / "t") == rows([dict(id=2, code=10020, city=None)])


@pytest.mark.parametrize("kind", ["hudi", "delta"])
def test_a_guessed_type_is_confirmed_in_the_other_formats(tarnfs, warehouse, mount, tmp_path, kind):
    (tmp_path / "a.csv").write_text("id,zip\n1,10115\n")
    tarnfs("create", warehouse / "t", "--like", "a.csv", "--key", "id", "--format", kind)
    later = "id,zip\n2,010020\n"
    assert 'column zip: "010020" would change' in refusal(mount / "t", "b.csv", later)
    tarnfs("alter", mount / "t", "widen-column", "zip", "bigint")
    drop(mount / "t", "b.csv", later)
    assert current(mount / "t") == rows([dict(id=2, zip=10020)])
    assert 'column id: "03" would change' in refusal(mount / "t", "c.csv", "id,zip\n03,1\n")


def test_a_formula_with_no_saved_result_is_refused(create, tmp_path):
    with_openpyxl(pa.table({"id": [1], "v": ["=1+1"]}), tmp_path / "a.xlsx")
    reason = refusal(create("id int, v int"), "a.xlsx", (tmp_path / "a.xlsx").read_bytes())
    assert "row 4, column V: the formula has no saved result" in reason


def test_cut_files_and_files_past_a_limit_are_refused(create):
    table = create("id int, v string")
    assert "cut short" in refusal(table, "a.csv.gz", gzip.compress(b"id,v\n1,a\n")[:-4])
    assert "never closed" in refusal(table, "b.csv", 'id,v\n1,"a')
    assert "never closed" in refusal(table, "c.json", '[{"id": 1},')
    rows_of_one = pa.compress(b"id,v\n" + (b"1," + b"a" * 2**20 + b"\n") * 80, "zstd", asbytes=True)
    assert "1000 times" in refusal(table, "d.csv.zst", rows_of_one, errno.EFBIG)


def test_a_table_like_a_file_takes_that_file_and_later_ones(tarnfs, warehouse, mount, tmp_path):
    (tmp_path / "a.csv").write_text("id,zip,price,rate\n1,007,19.99,0.5\n")
    auto_add = "tarnfs.schema.auto-add=true"
    tarnfs("create", warehouse / "t", "--like", "a.csv", "--key", "id", "--set", auto_add)
    shutil.copy(tmp_path / "a.csv", mount / "t/inbox")
    later = '{"id": 9876543210, "zip": "N1", "price": 1234567890.10, "rate": 0.0625, "new": true}'
    drop(mount / "t", "b.jsonl", later)
    first = dict(id=1, zip="007", price=Decimal("19.99"), rate=Decimal("0.5"), new=None)
    assert current(mount / "t") == rows([first, json.loads(later, parse_float=Decimal)])


def test_public_parquet_files_load_as_pyarrow_reads_them(tarnfs, warehouse, shared):
    beyond_microseconds = shared / "parquet/int96_from_spark.parquet"
    assert "INT96" in tarnfs.fails("create", warehouse / "t", "--like", beyond_microseconds)
    files = [f for f in (shared / "parquet").glob("*.parquet") if f != beyond_microseconds]
    assert len(files) > 20
    for file in files:
        tarnfs("create", warehouse / file.stem, "--like", file)
        tarnfs("put", warehouse / file.stem, file)
        expected = pq.read_table(file, coerce_int96_timestamp_unit="us")
        # PyIceberg reads a null list of maps as an empty one, so the data files are read directly.
        stored = pq.read_table(warehouse / file.stem / "data")
        # Arrow's comparison holds NaN unequal, and Python's cannot hold years past 9999.
        is_equal = stored.equals(expected.cast(stored.schema))
        assert is_equal or rows(stored) == rows(expected), file.name
