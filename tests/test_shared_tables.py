"""Tables that other engines wrote, against the rows that other readers found in them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import readers


def read_flat(directory):
    files = sorted(directory.iterdir())
    assert files
    return pa.concat_tables([pq.read_table(file) for file in files], promote_options="default")


def public_tables(shared, table_format):
    listed = json.loads((shared / "tables/index.json").read_text())["tables"]
    tables = [table for table in listed if table["format"] == table_format]
    assert tables
    return tables


@pytest.mark.parametrize("views", ["lazy", "compact"])
@pytest.mark.parametrize("table_format", ["iceberg", "hudi", "delta"])
def test_every_public_table_gives_its_expected_rows(tarnfs, shared, table_format, views, subtests):
    mount = tarnfs.mount(shared, "--views", views)
    for table in public_tables(shared, table_format):
        with subtests.test(table["name"]):
            expected = pq.read_table(shared / table["expected"]["path"])
            directory = mount / table["path"]
            flat = read_flat(directory / "current.flat")
            assert flat.column_names == expected.column_names
            assert readers.rows(flat) == readers.rows(expected)
            assert readers.rows(pq.read_table(directory / "current.parquet")) == readers.rows(flat)
            files = (directory / "current").rglob("*.parquet")
            views_only = pa.concat_tables(
                [pq.ParquetFile(file).read() for file in files], promote_options="default"
            )
            inside = expected.select(views_only.column_names)
            assert readers.rows(views_only) == readers.rows(inside)
            assert not json.loads((directory / "table.json").read_text())["writable"]


@pytest.mark.parametrize("table_format", ["iceberg", "hudi", "delta"])
def test_changes_lead_from_each_snapshot_to_the_next(tarnfs, shared, table_format, subtests):
    mount = tarnfs.mount(shared)
    for table in public_tables(shared, table_format):
        with subtests.test(table["name"]):
            directory = mount / table["path"]
            names = sorted(path.name for path in (directory / "snapshots").iterdir())
            for before, after in zip(names, names[1:], strict=False):
                old, new = (read_flat(directory / f"snapshots/{s}.flat") for s in (before, after))
                changes = read_flat(directory / f"changes/{before}..{after}")
                ops = changes["_op"].to_pylist()
                assert len(old) + ops.count("insert") - ops.count("delete") == len(new)
                came = changes.filter(pa.array([op != "delete" for op in ops], pa.bool_()))
                assert readers.rows(came.drop_columns("_op")) <= readers.rows(new)
                if old.schema == new.schema:
                    added = readers.rows(new) - readers.rows(old)
                    assert readers.rows(came.drop_columns("_op")) == added


def test_public_tables_read_the_same_from_s3(tarnfs, shared, minio, bucket, subtests):
    filesystem = minio.filesystem()
    for file in (shared / "tables").rglob("*"):
        if file.is_file():
            key = f"{bucket.removeprefix('s3://')}/{file.relative_to(shared)}"
            with filesystem.open_output_stream(key, compression=None) as out:
                out.write(file.read_bytes())
    mount = tarnfs.mount(bucket)
    for table_format in ["iceberg", "hudi", "delta"]:
        for table in public_tables(shared, table_format):
            with subtests.test(table["name"]):
                expected = pq.read_table(shared / table["expected"]["path"])
                flat = read_flat(mount / table["path"] / "current.flat")
                assert readers.rows(flat) == readers.rows(expected)
