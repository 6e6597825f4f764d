"""Stored chunks that a view must not copy: categoricals, Julian dates and damaged pages."""

import datetime

import fastparquet
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from engines.orders import SCHEMA, Orders
from harness.readers import read_views, rows
from test_views import READERS, delta_table, files, read

each_kind = pytest.mark.parametrize("views", ["lazy", "compact"])
FORMS = ["current", "current.hive"]


def with_pyarrow(frame, path):
    frame.to_parquet(path, compression=None, row_group_size=2)


def with_pyarrow_and_no_schema(frame, path):
    frame.to_parquet(path, compression=None, row_group_size=2, store_schema=False)


def with_fastparquet(frame, path):
    fastparquet.write(str(path), frame, row_group_offsets=2, write_index=False)


def with_polars(frame, path):
    categories = pl.Enum(list(frame["who"].cat.categories))
    columns = {"who": pl.Series(list(frame["who"]), dtype=categories)}
    pl.DataFrame(columns).write_parquet(path, compression="uncompressed", row_group_size=2)


@each_kind
@pytest.mark.parametrize(
    "write", [with_pyarrow, with_pyarrow_and_no_schema, with_fastparquet, with_polars]
)
def test_a_deleted_category_is_in_no_row_groups_dictionary(tarnfs, warehouse, write, views):
    table = pa.table({"who": ["zz-erase-me", "ann", "bob", "ann", "bob", "bob"]})
    frame = table.to_pandas().astype("category")
    # In the second table the category's rows were in another file.
    for name, first, dead in [("same_file", 0, [0]), ("other_file", 1, [])]:
        delta_table(warehouse / name, table[first:], dead)
        write(frame[first:], warehouse / name / "base.parquet")
    mount = tarnfs.mount(warehouse, "--views", views)
    for directory in (
        mount / name / form for name in ("same_file", "other_file") for form in FORMS
    ):
        [view] = files(directory)
        assert b"erase-me" not in view.read_bytes()
        # The bytes of a compact view are compressed.
        for chunk in pq.read_table(view, read_dictionary=["who"])["who"].chunks:
            assert set(chunk.dictionary.to_pylist()) <= {"ann", "bob"}
        assert rows(read_views(directory)) == rows(table[1:])


@each_kind
@pytest.mark.parametrize("dead", [[], [2]])
def test_julian_dates_are_rebased_and_the_footer_says_so(tarnfs, warehouse, views, dead):
    # Spark 2 stores 1 January of the year 1 and 15 June 1500 as these days.
    stored = pa.table({"day": pa.array([-719_164, -171_489, 0], pa.date32())})
    spark = {"org.apache.spark.version": "2.4.8"}
    delta_table(warehouse / "t", stored.replace_schema_metadata(spark), dead)
    days = [datetime.date(1, 1, 1), datetime.date(1500, 6, 15), datetime.date(1970, 1, 1)]
    table = tarnfs.mount(warehouse, "--views", views) / "t"
    for view in [*(files(table / form)[0] for form in FORMS), table / "current.parquet"]:
        assert pq.read_table(view)["day"].to_pylist() == days[: 3 - len(dead)]
        keys = pq.read_metadata(view).metadata
        assert keys[b"org.apache.spark.version"] >= b"3.1.0"
        assert keys[b"writer.date.proleptic"] == b"true"


def test_julian_int96_is_rebased_in_both_forms_and_lazily_for_hive(tarnfs, warehouse):
    day = 86_400_000_000
    stored = pa.array(
        [0, -719_164 * day + 1, -171_489 * day + day - 1, None, 7], pa.timestamp("us")
    )
    spark = {"org.apache.spark.version": "2.4.8"}
    contents = pa.table({"at": stored.cast(pa.timestamp("us", "UTC"))}, metadata=spark)
    delta_table(warehouse / "t", contents, [0], use_deprecated_int96_timestamps=True)
    times = [
        "0001-01-01 00:00:00.000001",
        "1500-06-15 23:59:59.999999",
        "1970-01-01 00:00:00.000007",
    ]
    expected = rows([{"at": None}, *({"at": datetime.datetime.fromisoformat(at)} for at in times)])
    mount = tarnfs.mount(warehouse)
    assert rows(read_views(mount / "t/current.hive")) == expected
    assert mount.metric("view_rewritten_row_groups_total") == 0
    assert rows(read_views(mount / "t/current")) == expected


@each_kind
def test_every_checksum_in_a_view_is_right(tarnfs, warehouse, views):
    orders = Orders(tarnfs, warehouse / "t")
    orders.churn(300)
    orders.upsert(range(1000, 1030))
    table = tarnfs.mount(warehouse, "--views", views, "--no-maintenance") / "t"
    for form in ("current.flat", "current.flat.hive"):
        checked = pq.read_table(table / form, page_checksum_verification=True)
        assert rows(checked.cast(SCHEMA)) == orders.rows(), form


@each_kind
def test_a_page_that_fails_its_checksum_is_never_served_as_sound(tarnfs, warehouse, views):
    table = pa.table({"text": [f"value-{row}" for row in range(9)]})
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    for name, dead in [("copied", []), ("filtered", [0])]:
        delta_table(warehouse / name, table, dead, **options)
        base = warehouse / name / "base.parquet"
        base.write_bytes(base.read_bytes().replace(b"value-4", b"valve-4"))
    mount = tarnfs.mount(warehouse, "--views", views)
    for directory in [
        "filtered/current",
        "filtered/current.hive",
        "copied/current",
        "copied/current.hive",
    ]:
        with pytest.raises(OSError):
            [view.read_bytes() for view in (mount / directory).iterdir()]
    assert "checksum" in mount.errors()


@pytest.mark.parametrize("reader", READERS)
def test_pages_of_indexes_that_are_joined_keep_their_rows(tarnfs, warehouse, reader):
    # pyarrow widens a chunk's indexes as its dictionary grows. Some pages here are all one value,
    # and some all null.
    numbers = [None if n % 7 == 0 or 300 <= n < 520 else n // 250 * (n % 3) for n in range(3000)]
    table = pa.table({"id": range(3000), "n": numbers, "s": [f"{n}" for n in numbers]})
    small_pages = {"data_page_size": 1, "write_batch_size": 100, "use_dictionary": ["n", "s"]}
    live = delta_table(warehouse / "t", table, range(0, 3000, 11), **small_pages)
    assert rows(read(reader, tarnfs.mount(warehouse) / "t/current")) == rows(live)
