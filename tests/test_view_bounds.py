"""What a lazy view knows of a file that has lost rows, without merging it: statistics and size."""

import datafusion
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from harness.readers import connect

GROUP = 128 << 10


def load(tarnfs, groups, *flags):
    keys = range(groups * GROUP)
    table = pa.table(
        {
            "id": pa.array(keys, pa.int64()),
            "name": [f"name {key:07}" for key in keys],
            "kind": pa.array([key % 3 for key in keys], pa.int32()),
            "holed": pa.array([key if key % 2 else None for key in keys], pa.int64()),
        }
    )
    pq.write_table(table, tarnfs.directory / "rows.parquet")
    tarnfs("create", "t", "--like=rows.parquet", "--key=id", *flags)
    tarnfs("put", "t", "rows.parquet")


def delete(tarnfs, keys):
    tarnfs("put", "t", "-", "--delete", stdin="id\n" + "".join(f"{key}\n" for key in keys))


def largest_view(directory):
    return max(directory.glob("*.parquet"), key=lambda view: view.stat().st_size)


@pytest.mark.parametrize("table_format", ["iceberg", "hudi", "delta"])
@pytest.mark.parametrize("form", ["current", "current.hive"])
def test_statistics_stay_while_the_rows_with_the_bounds_live(tarnfs, table_format, form):
    load(tarnfs, 3, f"--format={table_format}")
    delete(tarnfs, [0, GROUP + 5, 3 * GROUP - 1])
    view = largest_view(tarnfs.mount("t", "--no-maintenance") / form)
    file, described = pq.ParquetFile(view), []
    for group in range(file.num_row_groups):
        values, names = file.read_row_group(group), []
        for place, name in enumerate(values.column_names):
            if stated := file.metadata.row_group(group).column(place).statistics:
                true = pc.min_max(values[name]).as_py()
                assert (stated.min, stated.max, stated.null_count) == (*true.values(), 0)
                names.append(name)
        described.append(names)
    assert described == [["kind"], ["id", "name", "kind"], ["kind"]]
    assert b"name 0000000" not in view.read_bytes()

    # Both engines answer this from statistics where they can.
    query, context = "SELECT min(id), max(id), count(holed) FROM {}", datafusion.SessionContext()
    context.register_parquet("t", str(view))
    expected = [(1, 3 * GROUP - 2, 3 * GROUP // 2 - 2)]
    assert connect().sql(query.format(f"'{view}'")).fetchall() == expected
    assert [tuple(it.values()) for it in context.sql(query.format("t")).to_pylist()] == expected


def test_one_key_is_found_by_merging_one_row_group(tarnfs):
    load(tarnfs, 6)
    delete(tarnfs, range(50, 6 * GROUP, 100))
    mount = tarnfs.mount("t", "--no-maintenance")
    view = largest_view(mount / "current")
    assert connect().sql(f"SELECT kind FROM '{view}' WHERE id = 7").fetchall() == [(1,)]
    assert mount.metric("view_merged_bytes_total") < 2 * 8 * GROUP


@pytest.mark.parametrize("table_format", ["iceberg", "delta"])
def test_a_file_with_no_dead_rows_is_copied_though_its_key_is_required(tarnfs, table_format):
    load(tarnfs, 1, f"--format={table_format}")
    assert "id" in tarnfs.fails("put", "t", "-", stdin="id,name\n,none\n")
    mount = tarnfs.mount("t", "--no-maintenance")
    assert pq.read_table(largest_view(mount / "current")).num_rows == GROUP
    assert mount.metric("view_merged_bytes_total") == 0


def test_neighbouring_dead_rows_make_room_for_one_row_group(tarnfs):
    load(tarnfs, 6)
    mount = tarnfs.mount("t", "--no-maintenance", "--refresh=0s")
    sizes = [largest_view(mount / "current").stat().st_size]
    for keys in (range(100, 110), range(200, 6 * GROUP, GROUP)):
        delete(tarnfs, keys)
        sizes.append((view := largest_view(mount / "current")).stat().st_size)
        assert len(view.read_bytes()) == sizes[-1]
    whole, near, scattered = sizes
    assert near - whole < (scattered - whole) / 5
