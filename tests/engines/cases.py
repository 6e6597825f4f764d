"""Tables that are awkward for an engine to read, each with the rows that it should get."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
from harness.product import Arg, Tarnfs

from engines.orders import Orders

HOSTILE_NAMES = [
    "select",
    "Order Date",
    'a"b',
    "a`b",
    "it's",
    "x); DROP TABLE t --",
    "北京",
    "a\\b",
]
PARTITION_VALUES = ["a/b", "a%2Fb", "a=b", "a b", "a+b", "12:30", "..", "北京", "007", "NULL", None]


def load(tarnfs: Tarnfs, table: Path, contents: pa.Table, *flags: str) -> pa.Table:
    """Creates a table with the key `id`, and leaves it holding all but the first row."""
    pq.write_table(contents, tarnfs.directory / "all.parquet")
    pq.write_table(contents.select(["id"])[:1], tarnfs.directory / "first.parquet")
    tarnfs("create", table, "--like", "all.parquet", "--key", "id", *flags)
    tarnfs("put", table, "all.parquet")
    tarnfs("put", "--delete", table, "first.parquet")
    return contents[1:]


def hostile_names(tarnfs: Tarnfs, table: Path, names: list[str]) -> pa.Table:
    columns = {name: ["dead", name, None] for name in names}
    contents = pa.table({"id": [0, 1, 2], "Part Key": [1, 1, 2], **columns})
    return load(tarnfs, table, contents, "--partition-by", "Part Key")


def as_in_hive_form(table: pa.Table) -> pa.Table:
    """The rows under the names that the files of the `.hive` form give their columns."""
    return table.rename_columns(
        [
            re.sub("[ ,;{}()=.:]", lambda found: f"_x{ord(found[0]):X}", name)
            for name in table.column_names
        ]
    )


def partition_values(tarnfs: Tarnfs, table: Path, values: list[str | None]) -> pa.Table:
    contents = pa.table({"id": range(len(values) + 1), "k": [values[0], *values]})
    return load(tarnfs, table, contents, "--partition-by", "k")


def types_hive_lacks(tarnfs: Tarnfs, table: Path) -> pa.Table:
    """The rows as `ddl` declares them: with other types, and the levels as text."""
    columns = "id int, t time, u uuid, f fixed(2), at timestamptz"
    tarnfs("create", table, "--columns", columns, "--key=id", "--partition-by=at,bucket(1,id)")
    row = f"00:00:01,{UUID(int=7)},beef,2025-01-15T10:30:00Z"
    tarnfs("put", table, "-", stdin=f"id,t,u,f,at\n0,{row}\n1,{row}\n")
    tarnfs("put", "--delete", table, "-", stdin="id\n0\n")
    inside = {"id": 1, "t": 1_000_000, "u": UUID(int=7).bytes, "f": b"\xbe\xef"}
    return pa.Table.from_pylist([inside | {"at": "2025-01-15 10:30:00", "id_bucket": "0"}])


def repeated_decimals(tarnfs: Tarnfs, target: list[Arg], *flags: Arg) -> pa.Table:
    """Decimals of three widths that repeat often enough to be stored with dictionaries."""
    values = [Decimal(n % 9 - 4) * Decimal("1234.56") if n % 7 else None for n in range(600)]
    columns = {f"d{digits}": pa.array(values, pa.decimal128(digits, 2)) for digits in (9, 18, 38)}
    contents = pa.table({"id": range(len(values)), **columns})
    pq.write_table(contents, tarnfs.directory / "all.parquet")
    tarnfs("create", *target, "--like", "all.parquet", "--key", "id", *flags)
    tarnfs("put", *target, "all.parquet")
    return contents


def foreign_pages(tarnfs: Tarnfs, table: Path) -> Orders:
    """Dead rows in base files of many small pages and row groups, as other writers make them."""
    orders = Orders(tarnfs, table)
    orders.upsert(range(6000))
    styles = [
        ("2.0", "snappy", True),
        ("1.0", "gzip", ["region", "note", "amount"]),
        ("2.0", "none", False),
    ]
    files = sorted((table / "data").rglob("*.parquet"))
    for file, (version, codec, dictionary) in zip(files, styles, strict=True):
        pq.write_table(
            pq.ParquetFile(file).read(),
            file,
            data_page_version=version,
            compression=codec,
            use_dictionary=dictionary,
            row_group_size=400,
            data_page_size=256,
            write_batch_size=50,
            store_schema=False,
        )
    # Each file loses scattered rows, whole pages and a whole row group, and keeps one group whole.
    orders.delete([*range(0, 1200, 11), *range(1200, 2400), *range(2700, 3300), 5999])
    return orders


def public_tables(shared: Path, *words: str) -> Iterator[tuple[str, pa.Table]]:
    """The path beneath `tables/` and the rows of each public table with a word in its name."""
    for entry in json.loads((shared / "tables/index.json").read_text())["tables"]:
        if any(word in entry["name"] for word in words):
            expected = pq.read_table(shared / entry["expected"]["path"])
            yield entry["path"].removeprefix("tables/"), expected
