"""The metastores of Hive 2.1 to 4, as catalogs and for --hive-sync."""

import os
import shutil
from pathlib import Path

import pytest
from harness.product import wait_for
from harness.readers import read_views, rows
from pyiceberg.table import StaticTable

from engines import metastores
from engines.test_rest import TestCatalog

__all__ = ["TestCatalog"]

UNCHECKED = "tarnfs.metastore-cannot-compare"
SHAPE = ["--columns=id int, v string, p string", "--key=id", "--partition-by=p"]


@pytest.fixture(scope="module", params=metastores.RECIPES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def metastore(release, tmp_path_factory):
    with metastores.metastore(release, tmp_path_factory.mktemp("metastore")) as uri:
        yield uri


@pytest.fixture
def hive(metastore):
    client = metastores.HiveClient(metastore)
    yield client
    client.transport.close()


@pytest.fixture
def catalog(metastore, warehouse):
    return metastore, warehouse, b"alter_table"


@pytest.fixture
def flags(metastore, warehouse):
    return ["--catalog", metastore, "--warehouse", warehouse]


def csv(tarnfs, *target):
    return sorted(tarnfs("cat", *target, "--format=csv").split()[1:])


def files(directory):
    return sorted(path for path in Path(directory).rglob("*") if path.is_file())


def test_each_release_lacks_the_calls_that_it_is_here_for(release, hive):
    def has(call, *arguments):
        try:
            call(*arguments)
        except hive.types.NoSuchObjectException:
            return True
        except hive.unknown_method:
            return False

    plain = has(hive.call.get_table, "default", "absent")
    wrapped = has(hive.call.get_table_req, hive.types.GetTableRequest("default", "absent"))
    assert (plain, wrapped) == (release != "4.0", release != "2.1")


@pytest.mark.parametrize("form", ["iceberg", "hudi", "delta"])
def test_a_table_is_listed_read_and_written(tarnfs, warehouse, metastore, flags, hive, form):
    tarnfs("create", f"{form}_db.t", *flags, f"--format={form}", *SHAPE)
    database = tarnfs.mount(warehouse, "--catalog", metastore) / f"{form}_db"
    (database / "t/inbox/1.csv").write_text("id,v,p\n1,old,a\n")
    tarnfs("alter", database / "t", "add-column", "n", "int")
    (database / "t/inbox/2.csv").write_text("id,v,p,n\n1,new,a,1\n2,new,b,2\n")

    expected = rows([{"id": n, "v": "new", "p": p, "n": n} for n, p in [(1, "a"), (2, "b")]])
    names = ["t", "t_ro", "t_rt"] if form == "hudi" else ["t"]
    assert sorted(os.listdir(database)) == hive.tables(f"{form}_db") == names
    assert rows(read_views(database / "t/current")) == expected
    record = hive.table(f"{form}_db", "t")
    if form == "iceberg":
        assert UNCHECKED not in record.parameters
        theirs = StaticTable.from_metadata(record.parameters["metadata_location"])
        assert rows(theirs.scan().to_arrow()) == expected
    if form == "hudi":
        wait_for(lambda: hive.partitions("hudi_db", "t_ro") == ["p=a", "p=b"], "the partitions")
        assert hive.table("hudi_db", "t_ro").sd.cols[-1].name == "n"


def test_hudis_lock_is_taken_and_released(tarnfs, warehouse, metastore, hive):
    lock = {"uris": metastore, "database": "default", "table": "locked"}
    lock = [f"--set=hoodie.write.lock.hivemetastore.{key}={value}" for key, value in lock.items()]
    tarnfs("create", warehouse / "t", "--format=hudi", *SHAPE)
    tarnfs("adopt", warehouse / "t", "--lock=metastore", *lock)

    def next_lock_id():
        component = hive.types.LockComponent(3, 2, "default", "locked", operationType=6)
        reply = hive.call.lock(hive.types.LockRequest([component], user="test", hostname="here"))
        assert reply.state == hive.types.LockState.ACQUIRED
        hive.call.unlock(hive.types.UnlockRequest(reply.lockid))
        return reply.lockid

    before = next_lock_id()
    tarnfs("put", warehouse / "t", "-", stdin="id,v,p\n1,a,x\n")
    assert next_lock_id() > before + 1


def test_hive_sync_follows_a_table_from_start_to_end(tarnfs, warehouse, metastore, hive):
    tarnfs("create", stored := warehouse / "synced/t", *SHAPE)
    tarnfs("put", stored, "-", stdin="id,v,p\n1,a,x\n2,b,y\n")
    mount = tarnfs.mount(warehouse, "--hive-sync", metastore, "--no-maintenance")
    name, table = ("tarnfs_synced", "t"), mount / "synced/t"

    def columns():
        try:
            return [(column.name, column.type) for column in hive.table(*name).sd.cols]
        except hive.types.NoSuchObjectException:
            return None

    assert wait_for(columns, "the table") == [("id", "int"), ("v", "string")]
    assert hive.table(*name).sd.location == f"file:{table}/current.hive"
    assert hive.partitions(*name) == ["p=x", "p=y"]
    (table / "inbox/a.csv").write_text("id,v,p\n3,c,z\n")
    wait_for(lambda: len(hive.partitions(*name)) == 3, "the new partition")
    assert hive.call.get_partition(*name, ["z"]).sd.location == f"file:{table}/current.hive/p=z"

    analyzed = hive.call.get_partition(*name, ["x"])
    analyzed.parameters |= {"COLUMN_STATS_ACCURATE": '{"BASIC_STATS":"true"}', "numRows": "1"}
    as_given = hive.types.EnvironmentContext({"DO_NOT_UPDATE_STATS": "true"})
    hive.call.alter_partition_with_environment_context(*name, analyzed, as_given)
    assert "numRows" in hive.call.get_partition(*name, ["x"]).parameters
    (table / "inbox/b.csv").write_text("id,v,p\n4,d,x\n")
    wait_for(lambda: "numRows" not in hive.call.get_partition(*name, ["x"]).parameters, "no count")

    tarnfs("put", "--delete", table, "-", stdin="id\n2\n")
    tarnfs("compact", table)
    wait_for(lambda: hive.partitions(*name) == ["p=x", "p=z"], "the empty partition to go")
    tarnfs("alter", table, "add-column", "n", "int")
    wait_for(lambda: len(columns()) == 3, "the new column")
    # The metastore refuses to see a string become an int, so the table is built again.
    tarnfs("alter", table, "drop-column", "v")
    wait_for(lambda: columns() == [("id", "int"), ("n", "int")], "the column to go")
    assert hive.partitions(*name) == ["p=x", "p=z"] and hive.tables(name[0]) == ["t"]
    assert mount.errors() == ""
    shutil.rmtree(stored)
    wait_for(lambda: hive.tables(name[0]) == [], "the table to go")


@pytest.mark.parametrize("form", ["iceberg", "hudi", "delta"])
def test_rename_and_drop_leave_the_files(tarnfs, warehouse, flags, hive, form):
    old, new = f"old_{form}", f"new_{form}"
    suffixes = ["", "_ro", "_rt"] if form == "hudi" else [""]
    tarnfs("create", f"{old}.a", *flags, f"--format={form}", *SHAPE)
    tarnfs("put", f"{old}.a", *flags, "-", stdin="id,v,p\n1,a,x\n")
    before = files(warehouse)

    tarnfs("rename", f"{old}.a", f"{new}.b", *flags)
    assert (hive.tables(old), hive.tables(new)) == ([], [f"b{it}" for it in suffixes])
    assert files(warehouse) == before
    tarnfs("put", f"{new}.b", *flags, "-", stdin="id,v,p\n2,b,y\n")
    assert csv(tarnfs, f"{new}.b", *flags) == ["1,a,x", "2,b,y"]
    if form == "hudi":
        assert hive.partitions(new, "b_ro") == ["p=x", "p=y"]

    before = files(warehouse)
    tarnfs("drop", f"{new}.b", *flags)
    assert hive.tables(new) == [] and files(warehouse) == before


def test_a_rename_onto_any_taken_name_changes_nothing(tarnfs, flags, hive):
    tarnfs("create", "taken.a", *flags, "--format=hudi", *SHAPE)
    tarnfs("create", "taken.b_ro", *flags, *SHAPE)
    assert "taken.b_ro already exists" in tarnfs.fails("rename", "taken.a", "taken.b", *flags)
    assert "_rt" in tarnfs.fails("rename", "taken.a_rt", "taken.c", *flags)
    assert hive.tables("taken") == ["a", "a_ro", "a_rt", "b_ro"]
    tarnfs("rename", "taken.a_rt", "taken.c_rt", *flags)
    assert hive.tables("taken") == ["b_ro", "c", "c_ro", "c_rt"]
    # A table whose name only looks like one of another's is its own.
    tarnfs("create", "taken.b", *flags, "--format=hudi", "--write-mode=copy-on-write", *SHAPE)
    tarnfs("drop", "taken.b", *flags)
    tarnfs("drop", "taken.c_ro", *flags)
    assert hive.tables("taken") == ["b_ro"]


@pytest.mark.parametrize("command", ["rename", "drop"])
def test_a_table_that_hive_manages_keeps_its_files(tarnfs, warehouse, flags, hive, command):
    database = f"managed_{command}"
    tarnfs("create", f"{database}.a", *flags, *SHAPE)
    tarnfs("put", f"{database}.a", *flags, "-", stdin="id,v,p\n1,a,x\n")
    record = hive.table(database, "a")
    hive.call.drop_table(database, "a", False)
    del record.parameters["EXTERNAL"]
    record.tableType, record.id = "MANAGED_TABLE", None
    hive.call.create_table(record)
    stored = hive.table(database, "a")
    assert stored.tableType == "MANAGED_TABLE" or "TRANSLATED_TO_EXTERNAL" in stored.parameters

    before = files(warehouse)
    tarnfs(command, f"{database}.a", *([f"{database}.b"] if command == "rename" else []), *flags)
    assert files(warehouse) == before
    if command == "rename":
        assert csv(tarnfs, f"{database}.b", *flags) == ["1,a,x"]


def test_a_new_table_does_not_share_a_renamed_ones_directory(tarnfs, flags):
    for name, row in [("first", "1,a,x"), ("second", "2,b,x")]:
        tarnfs("create", "reused.t", *flags, *SHAPE, "--set=tarnfs.grace=0s")
        tarnfs("put", "reused.t", *flags, "-", stdin=f"id,v,p\n{row}\n")
        tarnfs("rename", "reused.t", f"reused.{name}", *flags)
    tarnfs("drop", "reused.second", *flags, "--purge", "--yes")
    assert csv(tarnfs, "reused.first", *flags) == ["1,a,x"]


def test_hives_other_tables_cannot_be_renamed_or_dropped(tarnfs, flags, hive):
    tarnfs("create", "plain.t", *flags, *SHAPE)
    record = hive.table("plain", "t")
    record.tableName, record.parameters, record.id = "theirs", {"EXTERNAL": "TRUE"}, None
    hive.call.create_table(record)
    tarnfs.fails("rename", "plain.theirs", "plain.ours", *flags)
    tarnfs.fails("drop", "plain.theirs", *flags)
    assert hive.tables("plain") == ["t", "theirs"]


def test_hive_4_on_derby_takes_commits_though_it_cannot_compare(tarnfs, warehouse, tmp_path):
    with metastores.metastore("4.0", tmp_path / "metastore", is_on_derby=True) as uri:
        target = ["derby.t", "--catalog", uri, "--warehouse", warehouse]
        tarnfs("create", *target, "--columns=n int")
        for n in (1, 2):
            tarnfs("put", *target, "-", stdin=f"n\n{n}\n")
        assert csv(tarnfs, *target) == ["1", "2"]
        assert UNCHECKED in metastores.HiveClient(uri).table("derby", "t").parameters
        assert (tmp_path / "metastore/metastore.log").read_text().count("Fatal error") == 1


def test_doctor_passes(tarnfs, warehouse, metastore):
    report = tarnfs("doctor", warehouse, "--catalog", metastore, "--hive-sync", metastore)
    assert "ok    catalog" in report and "ok    hive-sync" in report
