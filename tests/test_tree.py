"""The directories and files of a table, beyond its views."""

import csv
import datetime
import errno
import hashlib
import json
import os
import random
import subprocess
import time

import openpyxl
import pandas
import pyarrow.parquet as pq
import pytest
from harness import readers
from harness.product import binary


@pytest.fixture
def table(tarnfs, warehouse):
    """A mounted table with two commits."""
    columns = "id bigint, name string, dt date"
    tarnfs("create", "wh/db/t", "--columns", columns, "--key", "id", "--partition-by", "dt")
    table = tarnfs.mount(warehouse, "--no-maintenance") / "db/t"
    drop(table, "id,name,dt\n1,a,2025-01-15\n2,b,2025-01-15\n3,c,2025-01-16\n")
    drop(table, "id,name,dt,_op\n1,A,2025-01-15,u\n2,,,d\n4,d,2025-01-15,c\n")
    return table


def drop(table, text):
    (table / "inbox/drop.csv").write_text(text)


def lines(path):
    return sorted(path.read_text().splitlines()[1:])


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def snapshots(table):
    return sorted(os.listdir(table / "snapshots"))


FIRST = ["1,a,2025-01-15", "2,b,2025-01-15", "3,c,2025-01-16"]
SECOND = ["1,A,2025-01-15", "3,c,2025-01-16", "4,d,2025-01-15"]


def test_a_table_lists_its_directories_and_no_other_forms(table):
    names = "README as-of changes current diff files.jsonl history.jsonl inbox lookup refs rejected"
    assert sorted(os.listdir(table)) == [*names.split(), "snapshots", "table.json"]
    assert sorted(os.listdir(table / "current")) == ["dt=2025-01-15", "dt=2025-01-16"]
    assert os.listdir(table / "as-of") == os.listdir(table / "changes") == ["README"]
    assert sorted(os.listdir(table.parents[1])) == [".tarnfs", "db"]


def test_a_warehouse_that_is_a_table_shows_at_the_root(tarnfs, table):
    assert lines(tarnfs.mount("wh/db/t") / "current.csv") == SECOND


def test_a_snapshot_goes_by_its_name_its_id_and_a_ref(tarnfs, table):
    first, second = snapshots(table)
    tarnfs("tag", table, "q1.final", first)
    assert (table / "refs/main").resolve() == table / "snapshots" / second
    time.sleep(1.1)
    for name in [first, first.split("Z-")[1], "q1.final"]:
        assert lines(table / f"snapshots/{name}.csv") == FIRST
        assert len(readers.read_views(table / "snapshots" / name)) == 3
    assert lines(table / "refs/q1.final.csv") == FIRST


def test_as_of_gives_the_snapshot_of_that_time_or_nothing(table):
    first, second = (line["time"] for line in json_lines(table / "history.jsonl"))
    just_before = datetime.datetime.fromisoformat(second) - datetime.timedelta(milliseconds=1)
    assert lines(table / f"as-of/{first}.csv") == FIRST
    assert lines(table / f"as-of/{just_before.isoformat()}.csv") == FIRST
    assert lines(table / f"as-of/{second}.csv") == SECOND
    for name in ["2020-01-01", "2999-01-01", "soon"]:
        assert not (table / "as-of" / name).exists()


def test_changes_have_one_row_for_each_key(tarnfs, table):
    first, second = snapshots(table)
    changed = ["delete,2,b,2025-01-15", "insert,4,d,2025-01-15", "update,1,A,2025-01-15"]
    assert lines(table / f"changes/{second}.csv") == changed
    assert lines(table / f"changes/{first}..main.csv") == changed
    assert lines(table / "changes/..main.csv") == [f"insert,{row}" for row in SECOND]
    assert lines(table / "changes/main..main.csv") == []
    assert len(pandas.read_parquet(table / f"changes/{second}")) == 3
    drop(table, "id,_op\n4,d\n")
    tarnfs("compact", table)
    time.sleep(1.1)
    compaction = snapshots(table)[3]
    assert lines(table / f"changes/{compaction}.csv") == []
    assert lines(table / f"changes/{first}..{compaction}.csv") == changed[::2]


def test_changes_from_an_expired_snapshot_are_an_error(tarnfs, table):
    first, second = snapshots(table)
    tarnfs("alter", table, "set", "tarnfs.grace=0s")
    tarnfs("expire", table, "--older-than", "0s", "--retain-last", "1")
    time.sleep(1.1)
    for name in [f"{first}..main.csv", f"{second}.csv"]:
        with pytest.raises(FileNotFoundError):
            (table / "changes" / name).read_text()
    assert "may have expired" in (table.parents[1] / ".tarnfs/errors.log").read_text()


def test_a_shell_loop_over_changes_keeps_an_exact_replica(tarnfs, table):
    tarnfs("create", "wh/db/copy", "--columns", "id bigint, name string, dt date", "--key", "id")
    replicate = f"""cd {table}; head=$(basename "$(readlink refs/main)")
        cp "changes/$(cat {tarnfs.directory}/cursor)..$head.parquet" ../copy/inbox/next.parquet
        echo "$head" > {tarnfs.directory}/cursor"""
    (tarnfs.directory / "cursor").touch()
    chance = random.Random(5)
    for step in range(24):
        if step % 8 in (3, 6):
            undo = ["rollback", table, chance.choice(snapshots(table))]
            tarnfs(*(undo if step % 8 == 3 else ["compact", table]))
            time.sleep(1.1)
        else:
            rows = [
                f"{chance.randrange(20)},n{step},2025-01-1{chance.randrange(3)},{chance.choice('uud')}"
                for _ in range(6)
            ]
            drop(table, "\n".join(["id,name,dt,_op", *rows]))
        if chance.random() < 0.7:
            tarnfs.sh(replicate)
            assert lines(table / "../copy/current.csv") == lines(table / "current.csv")


def test_a_partition_has_every_form_with_every_column(table):
    partition = str(table / "current/dt=2025-01-16")
    row = {"id": 3, "name": "c", "dt": datetime.date(2025, 1, 16)}
    assert pq.ParquetFile(partition + ".parquet").read().to_pylist() == [row]
    [flat] = os.listdir(partition + ".flat")
    assert pq.ParquetFile(f"{partition}.flat/{flat}").read().to_pylist() == [row]
    assert json_lines(table / "current/dt=2025-01-16.jsonl") == [row | {"dt": "2025-01-16"}]
    assert (table / "current/dt=2025-01-16.csv").read_bytes() == b"id,name,dt\n3,c,2025-01-16\n"
    [view] = os.listdir(partition)
    assert pq.read_schema(f"{partition}/{view}").names == ["id", "name"]


def test_a_sheet_keeps_formulas_and_long_numbers_as_text(table):
    drop(table, "id,name,dt\n9007199254740993,=1+1,2025-02-01\n")
    sheet = openpyxl.load_workbook(table / "current/dt=2025-02-01.xlsx").active
    cells = [(cell.value, cell.data_type) for cell in sheet[2]]
    assert cells == [("9007199254740993", "s"), ("=1+1", "s"), (datetime.datetime(2025, 2, 1), "d")]


def test_a_form_too_large_for_the_cache_points_to_cat(tarnfs, table):
    drop(table, "id,name,dt\n" + "".join(f"{n},{'x' * 100},2025-01-15\n" for n in range(20000)))
    small = tarnfs.mount("wh", "--cache-size", "1MiB")
    with pytest.raises(OSError) as refusal:
        (small / "db/t/current.csv").read_bytes()
    assert refusal.value.errno == errno.EFBIG
    assert "tarnfs cat" in small.errors()
    assert len(tarnfs("cat", table, "--cache-size", "1MiB").splitlines()) == 20001


def test_an_empty_table_has_one_file_with_every_column(tarnfs, table):
    drop(table, "id,_op\n1,d\n3,d\n4,d\n")
    [file] = (table / "current").iterdir()
    assert pq.read_table(file).num_rows == 0
    assert pq.read_schema(file).names == ["id", "name", "dt"]


def test_a_file_that_a_commit_does_not_touch_keeps_its_name(table):
    first, second = (table / "snapshots" / name for name in snapshots(table))
    assert os.listdir(first / "dt=2025-01-16") == os.listdir(second / "dt=2025-01-16")
    assert not set(os.listdir(first / "dt=2025-01-15")) & set(os.listdir(second / "dt=2025-01-15"))


def test_a_long_partition_name_opens_and_one_too_long_fails_its_listing(tarnfs, warehouse):
    tarnfs("create", "wh/t", "--columns", "id int, p string", "--partition-by", "p")
    mount = tarnfs.mount(warehouse)
    drop(mount / "t", f"id,p\n1,{'x' * 1022}\n")
    (view,) = (mount / f"t/current/p={'x' * 1022}").iterdir()
    assert pq.ParquetFile(view).read().to_pylist() == [{"id": 1}]

    drop(mount / "t", f"id,p\n2,{'y' * 4000}\n3,z\n")
    with pytest.raises(OSError) as raised:
        os.listdir(mount / "t/current")
    assert raised.value.errno == errno.EIO
    assert "4002 bytes" in mount.errors()
    assert sorted(pandas.read_parquet(mount / "t/current.flat").id) == [1, 2, 3]


def test_a_flat_path_outlives_its_partition(tarnfs, warehouse, table):
    (view,) = (table / "current/dt=2025-01-16.flat").iterdir()
    before = view.read_bytes()
    drop(table, "id,_op\n3,d\n")
    other = tarnfs.mount(warehouse) / "db/t"
    assert (other / view.relative_to(table)).read_bytes() == before


def test_create_refuses_a_place_that_no_mount_would_show(tarnfs, warehouse, table):
    (warehouse / "file").touch()
    columns = ["--columns", "id int"]
    assert "is a file" in tarnfs.fails("create", "wh/file", *columns)
    for place in ["wh/db/t/inner", table / "current/inner"]:
        assert "inside the table" in tarnfs.fails("create", place, *columns)


def test_create_like_reads_a_pipe_and_names_a_missing_file_once(tarnfs):
    tarnfs("create", "wh/a", "--like", "-", stdin="id,name\n1,a\n")
    tarnfs.sh("tarnfs create wh/b --like <(tarnfs cat wh/a; echo 1,a)")
    assert tarnfs("cat", "wh/b").strip() == "id,name"
    assert tarnfs.fails("create", "wh/c", "--like", "absent.csv").count("absent.csv") == 1


def test_a_missing_bucket_is_one_clear_message(tarnfs, bucket):
    assert tarnfs.fails("cat", f"{bucket}-x/t") == f"tarnfs: {bucket}-x/t: no such bucket\n"


def test_reports_describe_the_table(table):
    described = json.loads((table / "table.json").read_text())
    assert (described["format"], described["writable"]) == ("iceberg", True)
    assert (described["key"], described["partitioning"]) == (["id"], ["dt"])
    assert [column["name"] for column in described["columns"]] == ["id", "name", "dt"]
    history = json_lines(table / "history.jsonl")
    assert [line["snapshot"] for line in history] == snapshots(table)
    assert [history[1][count] for count in ["inserted", "updated", "deleted"]] == [1, 1, 1]
    [source] = history[0]["sources"]
    dropped = "id,name,dt\n" + "".join(row + "\n" for row in FIRST)
    assert source["sha256"] == hashlib.sha256(dropped.encode()).hexdigest()
    assert (source["name"], source["uid"]) == ("drop.csv", os.getuid())
    files = json_lines(table / "files.jsonl")
    assert sum(file["rows"] - file["deleted_rows"] for file in files) == 3
    assert all(os.path.getsize(file["file"]) == file["bytes"] for file in files)


def test_an_unreadable_table_says_why_and_spares_the_others(table, warehouse):
    (warehouse / "db/bad/metadata").mkdir(parents=True)
    (warehouse / "db/bad/metadata/v1.metadata.json").write_text("{")
    bad = table.parent / "bad"
    with pytest.raises(OSError):
        os.listdir(bad / "current")
    assert "v1.metadata.json" in json.loads((bad / "table.json").read_text())["error"]
    assert "table.json" in os.listdir(bad)
    assert lines(table / "current.csv") == SECOND


def test_cat_and_history_work_on_a_location_and_in_a_mount(tarnfs, table):
    first, second = json_lines(table / "history.jsonl")
    for target in ["wh/db/t", table]:
        assert sorted(tarnfs("cat", target).splitlines()[1:]) == SECOND
        assert tarnfs("history", target, "--json") == (table / "history.jsonl").read_text()
    assert sorted(tarnfs("cat", table, "--snapshot", first["id"]).splitlines()[1:]) == FIRST
    assert sorted(tarnfs("cat", table, "--as-of", first["time"]).splitlines()[1:]) == FIRST
    changes = tarnfs("cat", table, "--changes", second["id"], "--format", "jsonl").splitlines()
    assert sorted(json.loads(line)["_op"] for line in changes) == ["delete", "insert", "update"]
    assert "no snapshot" in tarnfs.fails("cat", table, "--snapshot", "12")
    assert "no Iceberg, Hudi or Delta table" in tarnfs.fails("cat", "wh/db")


def test_follow_prints_each_commit_as_it_lands(tarnfs, table):
    command = [binary(), "cat", table, "--follow", "--snapshot", snapshots(table)[0]]
    with subprocess.Popen(command, env=tarnfs.env, stdout=subprocess.PIPE, text=True) as tail:
        try:
            printed = csv.DictReader(tail.stdout)
            assert sorted(next(printed)["id"] for _ in range(3)) == ["1", "2", "4"]
            drop(table, "id,name\n3,C\n")
            assert next(printed) == {"_op": "update", "id": "3", "name": "C", "dt": "2025-01-16"}
        finally:
            tail.kill()


def test_put_commits_files_and_standard_input_as_one(tarnfs, table):
    (tarnfs.directory / "a.csv").write_text("id,name,dt\n7,first,2025-01-15\n")
    report = tarnfs("put", table, "a.csv", "-", "--json", stdin='{"id": 7, "name": "second"}\n')
    assert json.loads(report)["inserted"] == 1
    assert "7,second,2025-01-15" in tarnfs("cat", table).splitlines()
    last = json.loads(tarnfs("history", table, "--json").splitlines()[-1])
    assert [source["name"] for source in last["sources"]] == ["a.csv", "-"]
    assert last["snapshot"] == json.loads(report)["snapshot"]


def test_the_demo_runs_and_leaves_nothing_mounted(tarnfs):
    shown = tarnfs("demo", "tour")
    assert "2,Globex,80.00" in shown and "lots" in shown
    assert os.listdir(tarnfs.directory / "tour/mnt") == []
