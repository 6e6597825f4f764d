"""A table on an object store gives way to another, whose files have the same names and sizes."""

import os
import time

import deltalake
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from harness.readers import read_views


@pytest.mark.parametrize("table_format", ["iceberg", "delta"])
def test_a_commit_that_is_replaced_within_a_second_is_read_anew(
    tarnfs, minio, bucket, table_format
):
    store, root, table = minio.filesystem(), bucket.removeprefix("s3://"), f"{bucket}/t"

    def files_of(key):
        tarnfs("create", table, "--columns=id bigint", "--key=id", f"--format={table_format}")
        tarnfs("put", table, "-", stdin=f"id\n{key}\n")
        found = store.get_file_info(pyarrow.fs.FileSelector(root, recursive=True))
        files = {it.path: store.open_input_file(it.path).read() for it in found if it.is_file}
        store.delete_dir_contents(root)
        # JSON may end in spaces, which make the sizes equal.
        return {
            path: data.rstrip().ljust(8192) if path.endswith(".json") else data
            for path, data in files.items()
        }

    def upload(files):
        for path, data in files.items():
            with store.open_output_stream(path, compression=None) as out:
                out.write(data)

    def ids():
        return sorted(read_views(mount / "current")["id"].to_pylist())

    old, new = files_of(1), files_of(2)
    upload(new | old)
    mount = tarnfs.mount(table, "--no-maintenance", "--refresh=0s")
    shared = sorted(old.keys() & new.keys())
    # The outcome must be right at any speed. Only a quick round can show a time that is too coarse.
    for _ in range(10):
        time.sleep(1.02 - time.time() % 1)
        second = int(time.time())
        upload({path: old[path] for path in shared})
        os.listdir(mount / "current")
        upload({path: new[path] for path in shared})
        if int(time.time()) == second:
            break
    seen = ids()
    (mount / "inbox/row.csv").write_text("id\n3\n")
    assert (seen, sorted(tarnfs("cat", table).split()[1:])) == ([2], ["2", "3"])


def test_a_new_tables_data_file_is_not_taken_for_a_cached_one(tarnfs, minio, bucket, tmp_path):
    store, root, names = minio.filesystem(), bucket.removeprefix("s3://"), set()
    for value in ("old", "new"):
        (table := tmp_path / value).mkdir()
        pq.write_table(pa.table({"v": [value]}), table / "part-0.parquet")
        deltalake.convert_to_deltalake(table)
        store.delete_dir_contents(root)
        for file in filter(lambda it: it.is_file(), table.rglob("*")):
            with store.open_output_stream(f"{root}/t/{file.relative_to(table)}") as out:
                out.write(file.read_bytes())
        mount = tarnfs.mount(f"{bucket}/t", "--no-maintenance")
        assert read_views(mount / "current")["v"].to_pylist() == [value]
        names.update(os.listdir(mount / "current"))
        mount.unmount()
    assert len(names) == 2
