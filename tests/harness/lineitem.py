"""TPC-H lineitem, which the end-to-end test and the benchmarks load."""

import subprocess
from pathlib import Path

KEY = "l_orderkey,l_linenumber"

# Spelled so that every reader's types hash alike.
COLUMNS = """l_orderkey::bigint, l_partkey::bigint, l_suppkey::bigint, l_linenumber::int,
    l_quantity::decimal(15,2), l_extendedprice::decimal(15,2), l_discount::decimal(15,2),
    l_tax::decimal(15,2), l_returnflag::varchar, l_linestatus::varchar, l_shipdate::date,
    l_commitdate::date, l_receiptdate::date, l_shipinstruct::varchar, l_shipmode::varchar,
    l_comment::varchar"""


def generate(directory: Path, scale: float, table: str = "lineitem") -> Path:
    """Writes a table of TPC-H as one Parquet file, unless it is there already."""
    file = directory / f"{table}.parquet"
    if not file.exists():
        command = ["tpchgen-cli", "parquet", "-s", str(scale), f"--tables={table}"]
        subprocess.run([*command, "--output-dir", directory], check=True, capture_output=True)
    return file


def fingerprint(source: str) -> str:
    """SQL for a row count and a hash of every column, which the rows' order does not change."""
    return f"SELECT count(*), sum(hash({COLUMNS})) FROM {source}"
