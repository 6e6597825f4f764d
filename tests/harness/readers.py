"""Readers that we did not write, and a way to compare what they give."""

import datetime
import importlib.resources
import math
import re
import uuid
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.fs
from deltalake import DeltaTable, QueryBuilder
from hudi import HudiTable
from pyiceberg.table import StaticTable

from harness.minio import KEY, SECRET, Minio


def quoted(text: object) -> str:
    """A SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


def connect(
    *extensions: str, minio: Minio | None = None, endpoint: str | None = None
) -> duckdb.DuckDBPyConnection:
    """DuckDB in UTC, with extensions from their Python packages and none downloaded."""
    offline: dict[str, Any] = {"autoinstall_known_extensions": False}
    connection = duckdb.connect(config=offline)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    for name in [*(["httpfs"] if minio else []), *extensions]:
        package = Path(str(importlib.resources.files(f"duckdb_extension_{name}")))
        connection.execute(f"LOAD {quoted(next(package.rglob('*.duckdb_extension')))}")
    if minio:
        address = quoted((endpoint or minio.endpoint).removeprefix("http://"))
        connection.execute(
            f"CREATE SECRET (TYPE s3, KEY_ID '{KEY}', SECRET '{SECRET}', ENDPOINT {address},"
            " URL_STYLE 'path', USE_SSL false, REGION 'us-east-1')"
        )
    return connection


def read_views(directory: Path) -> pa.Table:
    """A mounted data directory, through DuckDB, with the columns that its levels give."""
    pattern = quoted(f"{directory}/**/*.parquet")
    return connect().sql(f"FROM read_parquet({pattern})").to_arrow_table()


def metadata_file(table: Path | str, minio: Minio | None = None) -> str:
    """The newest metadata file of a table in the Hadoop layout."""
    in_bucket = str(table).startswith("s3://")
    filesystem = minio.filesystem() if minio and in_bucket else pyarrow.fs.LocalFileSystem()
    selector = pyarrow.fs.FileSelector(f"{str(table).removeprefix('s3://')}/metadata")
    names = (file.base_name for file in filesystem.get_file_info(selector))
    versions = (re.fullmatch(r"v(\d+)\.metadata\.json", name) for name in names)
    return f"{table}/metadata/v{max(int(found[1]) for found in versions if found)}.metadata.json"


def pyiceberg_table(table: Path | str, minio: Minio | None = None) -> StaticTable:
    properties = {"s3.access-key-id": KEY, "s3.secret-access-key": SECRET, "s3.region": "us-east-1"}
    properties["s3.endpoint"] = minio.endpoint if minio else "http://127.0.0.1:9"
    return StaticTable.from_metadata(metadata_file(table, minio), properties)


def read_with_pyiceberg(table: Path | str, minio: Minio | None = None) -> pa.Table:
    """The stored table, with no mount."""
    return pyiceberg_table(table, minio).scan().to_arrow()


def read_with_duckdb(table: Path | str, minio: Minio | None = None) -> pa.Table:
    """The stored table, with no mount."""
    scan = f"FROM iceberg_scan({quoted(metadata_file(table, minio))})"
    return connect("avro", "iceberg", minio=minio).sql(scan).to_arrow_table()


def read_with_hudi(table: Path | str) -> pa.Table:
    """A stored Hudi table, through the `hudi` package and without its meta columns."""
    found = pa.Table.from_batches(HudiTable(str(table)).read())
    return found.select([name for name in found.column_names if not name.startswith("_hoodie_")])


def read_with_delta_rs(table: Path | str, version: int | None = None) -> pa.Table:
    """A stored Delta table. Only its query engine applies deletion vectors."""
    query = QueryBuilder().register("t", DeltaTable(table, version=version))
    return pa.table(query.execute("SELECT * FROM t").read_all())


def read_delta_with_duckdb(table: Path | str, version: int | None = None) -> pa.Table:
    at = "" if version is None else f", version = {version}"
    return connect("delta").sql(f"FROM delta_scan({quoted(table)}{at})").to_arrow_table()


def rows(table: pa.Table | Iterable[dict[str, Any]]) -> Counter[Any]:
    """Rows as a multiset, in which the order of rows, columns and map entries means nothing."""
    if not isinstance(table, pa.Table):
        return Counter(_comparable(row) for row in table)
    return Counter(_comparable(row) for row in table.to_pylist(maps_as_pydicts="strict"))


def _comparable(value: Any) -> Any:
    match value:
        case dict():
            return frozenset((key, _comparable(item)) for key, item in value.items())
        case list() | tuple():
            return tuple(_comparable(item) for item in value)
        case float() if math.isnan(value):
            return "NaN"
        case datetime.datetime(tzinfo=datetime.tzinfo()):
            return value.astimezone(datetime.UTC).replace(tzinfo=None)
        case uuid.UUID():
            return value.bytes
        case _:
            return value
