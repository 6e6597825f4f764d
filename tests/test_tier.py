"""Cold storage: `tarnfs tier`, the same in a mount's upkeep, and `write.data.path`."""

import json
import select
import shutil
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from harness.product import wait_for
from harness.readers import pyiceberg_table, read_views, read_with_pyiceberg, rows
from harness.steps import killed_at_each_write, objects
from harness.tables import Table

TODAY = datetime.now(UTC).date().isoformat()
OLD, OLDER = "2020-02-01", "2020-01-01"
ROWS = [(1, OLDER, 1, "a"), (2, OLDER, 1, "b"), (3, OLD, 1, "c"), (4, TODAY, 1, "d")]
EXPIRE_ALL = ("expire", "--older-than", "0s", "--retain-last", "1", "--orphans")


def tiered(tarnfs, location, cold, *flags, **properties):
    settings = {"tarnfs__grace": "0s", "tarnfs__orphan_age": "0s"} | properties
    table = Table(
        tarnfs, location, *flags, tarnfs__tier__location=cold, tarnfs__tier__after="90d", **settings
    )
    table.put([*ROWS, (5, OLDER, 1, "deleted")])
    table.put([(5, OLDER, 2, "")], "--delete")
    return table


def data_files(table, minio):
    return [
        task.file.file_path for task in pyiceberg_table(table.location, minio).scan().plan_files()
    ]


def as_rows(found):
    return sorted((it["id"], str(it["part"]), it["ts"], it["value"]) for it in found.to_pylist())


@pytest.mark.parametrize("version", [2, 3])
def test_old_partitions_move_and_expiry_frees_only_the_hot_copies(
    tarnfs, warehouse, bucket, minio, version
):
    other = tiered(tarnfs, warehouse / "other", f"{bucket}/cold")
    other("tier")
    with minio.filesystem().open_output_stream(f"{bucket[5:]}/cold/stranger.parquet") as out:
        out.write(b"not ours")
    others = objects(minio, bucket)
    table = tiered(tarnfs, warehouse / "t", f"{bucket}/cold", "--format-version", version)
    planned = table("tier", "--dry-run")["tasks"]
    assert [task["partition"] for task in planned] == [f"part={OLDER}", f"part={OLD}"]
    assert objects(minio, bucket) == others

    assert table("tier")["files_added"] == 2
    assert table.history()[-1]["operation"] == "replace"
    assert table("tier")["commits"] == 0
    table(*EXPIRE_ALL)
    hot = [path.parent.name for path in (warehouse / "t/data").rglob("*") if path.is_file()]
    assert hot == [f"part={TODAY}"]
    assert table.rows() == ROWS == as_rows(read_with_pyiceberg(table.location, minio))

    table.put([(3, OLD, 2, "")], "--delete")
    table(*EXPIRE_ALL)
    assert len(objects(minio, bucket).keys() - others.keys()) == 1
    assert objects(minio, bucket).items() >= others.items()
    assert other.rows() == ROWS and not table("verify")["problems"]


def test_listed_paths_keep_opening_and_a_late_upsert_works(tarnfs, warehouse, bucket, minio):
    table = tiered(tarnfs, warehouse / "t", f"{bucket}/cold", tarnfs__grace="1h")
    mount = tarnfs.mount(warehouse, "--no-maintenance")
    views = {path: path.read_bytes() for path in (mount / "t/current").rglob("*.parquet")}
    tarnfs("tier", mount / "t")
    table(*EXPIRE_ALL)
    fresh = tarnfs.mount(warehouse, "--no-maintenance")
    for path, content in views.items():
        assert (fresh.path / path.relative_to(mount.path)).read_bytes() == content
    assert as_rows(read_views(mount / "t/current")) == ROWS

    (mount / "t/inbox/late.csv").write_text(f"id,part,ts,value\n1,{OLDER},2,late\n")
    expected = [(1, OLDER, 2, "late"), *ROWS[1:]]
    assert as_rows(read_views(mount / "t/current")) == expected
    assert as_rows(read_with_pyiceberg(table.location, minio)) == expected
    # Compaction does not bring a cold partition back.
    table("compact")
    assert [TODAY in path for path in data_files(table, minio) if "s3://" not in path] == [True]
    assert table.rows() == expected


def test_a_mount_moves_them_by_itself(tarnfs, warehouse, bucket, minio):
    table = tiered(tarnfs, warehouse / "t", f"{bucket}/cold")
    mount = tarnfs.mount(warehouse)
    assert as_rows(read_views(mount / "t/current")) == ROWS
    wait_for(lambda: mount.metric("tiered_bytes_total"), "the mount to tier the table")
    assert sum(path.startswith(f"{bucket}/cold/t-") for path in data_files(table, minio)) == 2
    assert as_rows(read_views(mount / "t/current")) == ROWS


def test_killing_it_at_any_write_loses_nothing_and_leaves_nothing(tarnfs, bucket, minio, gate):
    table = tiered(tarnfs, f"{bucket}/wh/t", f"{bucket}/cold")
    kills = 0
    for _ in killed_at_each_write(tarnfs, minio, gate, bucket, "tier", table.location):
        kills += 1
        assert table.rows() == ROWS
        table("tier")
        table(*EXPIRE_ALL)
        stored = [f"s3://{path}" for path in objects(minio, bucket) if path.endswith(".parquet")]
        assert sorted(it for it in stored if "/_tarnfs/" not in it) == sorted(
            data_files(table, minio)
        )
        assert sum("/cold/" in path for path in stored) == 2 and table.rows() == ROWS
    assert kills >= 6


@pytest.mark.parametrize(
    "field", ["d", "day(t)", "hour(t)", "month(t)", "year(t)", "bucket(2,id),d"]
)
def test_a_partition_is_old_once_all_of_it_is(tarnfs, warehouse, bucket, field):
    shape = ["--columns", "id int, d date, t timestamptz", "--partition-by", field]
    cold = ["--set", f"tarnfs.tier.location={bucket}", "--set", "tarnfs.tier.after=400d"]
    tarnfs("create", warehouse / "t", *shape, *cold)
    # The second row is on the boundary, so a part of its partition is not old enough.
    times = [datetime.now(UTC) - timedelta(days, minutes=-5) for days in (800, 400, 0)]
    lines = [f"{n},{time.date()},{time.isoformat()}\n" for n, time in enumerate(times)]
    tarnfs("put", warehouse / "t", "-", stdin="id,d,t\n" + "".join(lines) + "9,,\n")
    assert json.loads(tarnfs("tier", warehouse / "t", "--json"))["files_removed"] == 1


def test_what_cannot_be_tiered_says_why(tarnfs, warehouse, tmp_path):
    assert "tarnfs.tier.location" in Table(tarnfs, warehouse / "unset").fails("tier")
    for kind in ("hudi", "delta"):
        assert "only an Iceberg" in Table(tarnfs, warehouse / kind, "--format", kind).fails("tier")
    table = tiered(tarnfs, warehouse / "ids", "s3://cold", "--partition-by", "bucket(2,id)")
    assert "only date partitions" in table.fails("tier")
    assert "absolute" in table.fails("alter", "set", "tarnfs.tier.location=cold")
    assert "hunter2" not in table.fails("alter", "set", "tarnfs.tier.location=s3://a:hunter2@b")
    assert "a time" in table.fails("alter", "set", "tarnfs.tier.after=soon")

    (tmp_path / "archive").mkdir()
    table = tiered(tarnfs, warehouse / "local", tmp_path / "archive")
    assert "--allow-path" in table.fails("tier")
    assert table("tier", "--allow-path", tmp_path / "archive")["files_added"] == 2
    assert table.rows("--allow-path", tmp_path / "archive") == ROWS


@pytest.mark.parametrize("version", [2, 3])
def test_new_files_go_to_the_data_path(tarnfs, warehouse, bucket, minio, version):
    settings = {"write__data__path": f"{bucket}/data", "tarnfs__grace": "0s"}
    first, second = (
        Table(
            tarnfs,
            warehouse / name,
            "--format-version",
            version,
            **settings,
            tarnfs__orphan_age="0s",
        )
        for name in "ab"
    )
    for table in (first, second):
        table.put(ROWS)
        table.put([(1, OLDER, 2, "new")])
        assert not Path(table.location, "data").exists()
    assert len(objects(minio, bucket)) == 2 * 5
    first("compact")
    first(*EXPIRE_ALL)
    assert len(objects(minio, bucket)) == 5 + 3
    for table in (first, second):
        assert as_rows(read_with_pyiceberg(table.location, minio)) == table.rows()
    assert first.rows() == second.rows() == [(1, OLDER, 2, "new"), *ROWS[1:]]


def test_orphan_cleanup_spares_what_another_table_keeps_in_its_directory(tarnfs, bucket):
    host = Table(tarnfs, f"{bucket}/host", tarnfs__orphan_age="0s")
    host.put(ROWS)
    shared = f"{bucket}/host/data"
    guest = tiered(tarnfs, f"{bucket}/guest", shared, write__data__path=shared)
    guest("tier")
    assert host(*EXPIRE_ALL)["orphans"] == []
    assert guest.rows() == ROWS


def test_a_table_cannot_choose_an_hdfs_host(tarnfs, warehouse):
    with socket.create_server(("127.0.0.1", 0)) as server:
        cold = f"hdfs://127.0.0.1:{server.getsockname()[1]}/cold"
        assert "--allow-path" in tiered(tarnfs, warehouse / "t", cold).fails("tier")
        assert select.select([server], [], [], 0)[0] == []


def test_a_relocated_copy_never_deletes_the_originals_cold_files(tarnfs, warehouse, bucket, minio):
    table = tiered(tarnfs, warehouse / "t", f"{bucket}/cold")
    table("tier")
    cold = objects(minio, bucket)
    copy = Table.at(tarnfs, shutil.copytree(warehouse / "t", warehouse / "restored/t"))
    assert "shared with the original" in copy("relocate")["notes"][0]
    assert copy("tier")["files_added"] == 2
    copy(*EXPIRE_ALL)
    assert objects(minio, bucket).items() > cold.items()
    table(*EXPIRE_ALL)
    assert table.rows() == copy.rows() == ROWS
    assert rows(read_with_pyiceberg(copy.location, minio)) == rows(copy.records())
