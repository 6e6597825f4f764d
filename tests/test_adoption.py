"""Hudi and Delta tables that other engines made: `adopt`, and what their rules ask of a writer."""

import json
import re
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import CommitFailedError
from harness.product import binary, wait_for
from harness.readers import read_delta_with_duckdb, read_with_delta_rs, read_with_hudi, rows
from harness.tables import Table

# Each public table that cannot be written, with what its refusal must name.
REFUSED = {
    "type_widening": "typeWidening-preview",
}
ROW = (1, "a", 1, "one")


def copy(public, to):
    shutil.copytree(public, to)
    subprocess.run(["chmod", "-R", "u+w", to], check=True)


def copies(shared, warehouse, table_format):
    listed = json.loads((shared / "tables/index.json").read_text())["tables"]
    for table in (table for table in listed if table["format"] == table_format):
        copy(shared / table["path"], warehouse / table["name"])
        yield table["name"], pq.read_table(shared / table["expected"]["path"])


def mounted_rows(path):
    return pq.read_table(path / "current.parquet")


def drop(path, content, into=""):
    pq.write_table(content, path / "inbox" / into / ".drop.parquet")
    (path / "inbox" / into / ".drop.parquet").rename(path / "inbox" / into / "drop.parquet")


def test_each_public_hudi_table_is_written_or_refused_by_name(tarnfs, shared, warehouse, subtests):
    mount = tarnfs.mount(warehouse, "--refresh", "0s", "--no-maintenance")
    for name, expected in copies(shared, warehouse, "hudi"):
        with subtests.test(name):
            stored, path = warehouse / name, mount / name
            assert "tarnfs adopt" in tarnfs.fails("put", stored, "-", stdin="a\n1\n")
            before = sorted(stored.rglob("*"))
            done = tarnfs.run("adopt", stored, "--lock", "sole", "--drop-indexes", "--dry-run")
            assert sorted(stored.rglob("*")) == before
            if done.returncode != 0:
                assert REFUSED[name] in done.stderr
                continue
            version = json.loads((path / "table.json").read_text())["format_version"]
            tarnfs("adopt", stored, "--lock", "sole", "--drop-indexes")
            if name == "mor_v9_nonpartitioned_rollback":
                # It holds one key twice, and a drop leaves only the later row.
                expected = expected.filter(pc.field("txn_ts") != 1700000000002)
            # Every key is deleted and comes back, so one that we spelled otherwise would double.
            drop(path, expected.slice(1), "delete")
            assert rows(mounted_rows(path)) == rows(expected.slice(0, 1))
            drop(path, expected)
            assert rows(mounted_rows(path)) == rows(expected)
            tarnfs("compact", stored)
            assert rows(read_with_hudi(stored)) == rows(mounted_rows(path)) == rows(expected)
            assert json.loads((path / "table.json").read_text())["format_version"] == version
            assert json.loads(tarnfs("verify", stored, "--json"))["problems"] == []


def test_each_public_delta_table_is_written_or_refused_by_name(tarnfs, shared, warehouse, subtests):
    mount = tarnfs.mount(warehouse, "--refresh", "0s", "--no-maintenance")
    for name, expected in copies(shared, warehouse, "delta"):
        with subtests.test(name):
            stored, path = warehouse / name, mount / name
            assert REFUSED.get(name, "tarnfs adopt") in tarnfs.fails(
                "put", stored, "-", stdin="a\n1\n"
            )
            done = tarnfs.run("adopt", stored)
            if done.returncode != 0:
                assert REFUSED[name] in done.stderr
                continue
            drop(path, expected)
            tarnfs("compact", stored)
            assert rows(mounted_rows(path)) == rows(expected) + rows(expected)
            assert read_delta_with_duckdb(stored).num_rows == 2 * expected.num_rows
            lines = "".join(
                file.read_text()
                for file in sorted(stored.glob("_delta_log/*.json"))[-3:]
                if "tarnfs" in file.read_text()
            )
            assert '"protocol"' not in lines


def hudi_table(tarnfs, warehouse, *flags):
    table = Table(tarnfs, warehouse / "t", "--format", "hudi", *flags)
    table.put([ROW])
    return table


def test_a_hudi_key_is_per_partition_unless_declared_otherwise(tarnfs, warehouse):
    table = hudi_table(tarnfs, warehouse)
    shutil.rmtree(warehouse / "t/.hoodie/_tarnfs")
    assert "--lock sole" in table.fails("adopt")
    assert "one row in each partition" in " ".join(table("adopt", "--lock", "sole")["notes"])
    table.put([(1, "b", 2, "other")])
    assert table.rows() == [ROW, (1, "b", 2, "other")]
    assert (
        json.loads((tarnfs.mount(warehouse) / "t/table.json").read_text())["key_scope"]
        == "partition"
    )
    assert "part" in tarnfs.fails("put", table.location, "--delete", "-", stdin="id,ts\n1,3\n")


def test_an_index_that_would_go_stale_stops_writes_until_it_is_dropped(tarnfs, shared, warehouse):
    copy(shared / "tables/hudi/mor_v8_trips_8i3u1d", stored := warehouse / "t")
    assert "record_index" in tarnfs.fails("adopt", stored, "--lock", "sole")
    tarnfs("adopt", stored, "--lock", "sole", "--drop-indexes")
    assert not (stored / ".hoodie/metadata/record_index").exists()
    properties = stored / ".hoodie/hoodie.properties"
    properties.write_text(
        properties.read_text().replace("partitions=files", "partitions=column_stats,files")
    )
    assert "column_stats" in tarnfs.fails("put", stored, "-", stdin="uuid\nx\n")


@pytest.mark.parametrize(
    "setting", ["hoodie.table.cdc.enabled=true", "hoodie.populate.meta.fields=false"]
)
def test_a_hudi_feature_that_is_not_written_is_named(tarnfs, warehouse, setting):
    table = hudi_table(tarnfs, warehouse)
    with open(warehouse / "t/.hoodie/hoodie.properties", "a") as properties:
        properties.write(f"{setting}\n")
    for message in [table.fails("adopt", "--lock", "sole"), table.fails("compact")]:
        assert setting.split("=")[0] in message and "create --from" in message


def test_an_unfinished_write_of_another_engine_breaks_the_sole_rule(tarnfs, warehouse):
    table = hudi_table(tarnfs, warehouse)
    theirs = (
        warehouse
        / f"t/.hoodie/{time.strftime('%Y%m%d%H%M%S999', time.gmtime())}.deltacommit.requested"
    )
    theirs.touch()
    message = tarnfs.fails("put", table.location, "-", stdin="id,part,ts\n2,a,1\n")
    assert "another engine has begun" in message and "`sole`" in message
    assert "taken to be dead" in " ".join(table("adopt")["notes"])
    table.put([(2, "a", 1, "two")])
    assert theirs.exists()


def test_a_commit_waits_for_hudis_lock_file_and_leaves_none(tarnfs, warehouse):
    table = hudi_table(tarnfs, warehouse)
    needed = table("adopt", "--lock", "filesystem")["other_writers"]
    assert needed["hoodie.write.lock.provider"].endswith("FileSystemBasedLockProvider")
    (lock := warehouse / "t/.hoodie/lock").write_text("{}")
    writer = threading.Thread(target=table.put, args=[[(2, "a", 1, "two")]])
    writer.start()
    wait_for((warehouse / "t/.hoodie/_tarnfs/turn").exists, "the writer to take its turn")
    writer.join(timeout=1)
    assert table.rows() == [ROW]
    lock.unlink()
    writer.join()
    assert len(table.rows()) == 2 and not lock.exists()


def test_a_commit_waits_for_hudis_storage_lock_and_leaves_it_expired(tarnfs, minio, bucket):
    table, store = Table(tarnfs, f"{bucket}/t", "--format", "hudi"), minio.filesystem()
    table("adopt", "--lock", "storage")
    lock = f"{bucket.removeprefix('s3://')}/t/.hoodie/.locks/table_lock.json"

    def hold(expired):
        until = int(time.time() + 300) * 1000
        with store.open_output_stream(lock) as file:
            file.write(json.dumps({"expired": expired, "validUntil": until, "owner": "x"}).encode())

    hold(expired=False)
    with ThreadPoolExecutor() as pool:
        put = pool.submit(table.put, [ROW])
        assert not wait([put], timeout=2).done and table.rows() == []
        hold(expired=True)
        put.result()
    left = json.loads(store.open_input_stream(lock).read())
    assert table.rows() == [ROW] and left["expired"] and left["owner"] != "x"


def test_instants_follow_those_written_in_a_zone_ahead(tarnfs, warehouse):
    table = hudi_table(tarnfs, warehouse)
    ahead = time.strftime("%Y%m%d%H%M%S000", time.gmtime(time.time() + 8 * 3600))
    (warehouse / f"t/.hoodie/{ahead}.deltacommit").write_text('{"operationType": "UPSERT"}')
    table.put([(1, "a", 2, "later")])
    assert table.history()[-1]["id"] > ahead
    assert read_with_hudi(table.location)["value"].to_pylist() == ["later"]


def test_a_scheduled_compaction_is_only_a_plan_and_later_drops_follow_it(tarnfs, warehouse):
    table = hudi_table(tarnfs, warehouse)
    table.put([(1, "a", 2, "logged")])
    table("compact", "--schedule")
    (plan,) = (warehouse / "t/.hoodie").glob("*.compaction.*")
    table.put([(1, "a", 3, "after")])
    assert list((warehouse / "t/part=a").glob(f".*_{plan.name[:17]}.log.*"))
    assert table("compact")["commits"] > 0
    assert (warehouse / f"t/.hoodie/{plan.name[:17]}.commit").exists()
    assert read_with_hudi(table.location)["value"].to_pylist() == ["after"]


def test_the_files_of_a_killed_write_are_rolled_back_by_the_next(tarnfs, warehouse, tmp_path):
    table = hudi_table(tarnfs, warehouse)
    (source := tmp_path / "large.csv").write_text(
        "id,part,ts\n" + "".join(f"{n},p{n % 500},1\n" for n in range(2, 20_000))
    )
    with subprocess.Popen([binary(), "put", table.location, source], env=tarnfs.env) as writer:
        wait_for(lambda: any((warehouse / "t").glob("part=p*/*.parquet")), "a first file")
        writer.kill()
    table.put([(1, "a", 2, "next")])
    assert table.rows() == [(1, "a", 2, "next")]
    assert not list((warehouse / "t").glob("part=p*/*.parquet"))
    assert len(list((warehouse / "t/.hoodie").glob("*.requested"))) == len(table.history())


@pytest.mark.parametrize(
    ("line", "cause"),
    [('"",1,a,', "key is empty"), ('x,1,"",', "partition column")],
)
def test_a_row_that_hudi_could_not_keep_is_refused_by_line(tarnfs, warehouse, line, cause):
    shape = [
        "--columns",
        "id string, ts bigint, part string, v string",
        "--key",
        "id",
        "--ordering",
        "ts",
    ]
    tarnfs("create", warehouse / "t", "--format", "hudi", *shape, "--partition-by", "part")
    message = tarnfs.fails("put", warehouse / "t", "-", stdin=f"id,ts,part,v\nok,1,../b,\n{line}\n")
    assert cause in message and "line 3" in message


def delta_table(tarnfs, stored, properties=None, **columns):
    write_deltalake(stored, pa.table({"id": [1, 2], **columns}), configuration=properties)
    return lambda text: tarnfs.run("put", stored, "-", stdin=text)


def test_a_delta_table_keeps_its_protocol_and_so_copies_on_write(tarnfs, warehouse):
    put = delta_table(tarnfs, stored := warehouse / "t", n=pa.array([1, 2], pa.int8()))
    before = DeltaTable(stored).protocol()
    assert "no deletion vectors" in tarnfs("adopt", stored, "--key", "id")
    assert re.search("line 2.*300 is not a byte", put("id,n\n1,300\n").stderr)
    assert put("id,n\n1,-128\n").returncode == 0
    assert DeltaTable(stored).protocol() == before
    found = DeltaTable(stored).to_pyarrow_table().sort_by("id")["n"]
    assert (found.type, found.to_pylist()) == (pa.int8(), [-128, 2])


def test_delta_constraints_are_honoured_or_named(tarnfs, warehouse):
    put = delta_table(tarnfs, stored := warehouse / "t", n=[1, 2], s=["a", "b"])
    DeltaTable(stored).alter.add_constraint({"fit": "n > 0 AND (s = 'a' OR n >= 2)"})
    tarnfs("adopt", stored, "--key", "id")
    assert re.search("line 3.*fit", put("id,n,s\n3,1,a\n4,1,b\n").stderr)
    # The row lacks `s`, so only the stored value shows that it breaks the rule.
    assert "fit" in put("id,n\n2,1\n").stderr
    assert put("id,n\n1,1\n").returncode == 0
    DeltaTable(stored).alter.add_constraint({"short": "n + 1 < 50"})
    assert re.search("short", put("id,n\n1,1\n").stderr)


def test_an_append_only_delta_table_takes_only_new_keys(tarnfs, warehouse):
    put = delta_table(tarnfs, stored := warehouse / "t", {"delta.appendOnly": "true"}, n=[1, 2])
    tarnfs("adopt", stored, "--key", "id")
    assert "append-only" in put("id,n\n1,5\n").stderr
    assert put("id,n\n3,5\n").returncode == 0
    assert read_with_delta_rs(stored).num_rows == 3


def test_the_delta_change_feed_has_both_images_of_an_update(tarnfs, warehouse):
    put = delta_table(
        tarnfs, stored := warehouse / "t", {"delta.enableChangeDataFeed": "true"}, n=[1, 2]
    )
    tarnfs("adopt", stored, "--key", "id")
    assert put("_op,id,n\nu,1,10\nd,2,\nu,3,30\n").returncode == 0
    feed = pa.table(DeltaTable(stored).load_cdf(starting_version=2).read_all()).to_pylist()
    assert sorted((row["_change_type"], row["id"], row["n"]) for row in feed) == [
        ("delete", 2, 2),
        ("insert", 3, 30),
        ("update_postimage", 1, 10),
        ("update_preimage", 1, 1),
    ]


def test_delta_statistics_bound_long_text_and_allow_for_dead_rows(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t", "--format", "delta")
    texts = ["a" * 500, "z" * 500 + "é"]
    table.put([(key, "a", 1, text) for key, text in enumerate(texts)])
    table.put([(0, "b", 2, "moved")])
    log = sorted((warehouse / "t/_delta_log").glob("*.json"))[-1].read_text().splitlines()
    (stats,) = (
        json.loads(it["add"]["stats"])
        for it in map(json.loads, log)
        if it.get("add", {}).get("deletionVector")
    )
    assert (stats["numRecords"], stats["tightBounds"]) == (2, False)
    assert stats["minValues"]["value"] <= texts[0] and stats["maxValues"]["value"] >= texts[1]


def test_delta_rs_and_tarnfs_race_through_merge_optimize_and_vacuum(tarnfs, warehouse):
    put = delta_table(tarnfs, stored := warehouse / "t", n=[0, 0])
    tarnfs("adopt", stored, "--key", "id")

    def theirs():
        for step in range(1, 13):
            source = pa.table({"id": [2, 100 + step], "n": [step, step]})
            for work in [
                lambda table, source=source: (
                    table.merge(source, "t.id = s.id", source_alias="s", target_alias="t")
                    .when_matched_update_all()
                    .when_not_matched_insert_all()
                    .execute()
                ),
                lambda table: table.optimize.compact(),
                lambda table: table.vacuum(dry_run=False),
            ]:
                wait_for(lambda work=work: lands(work), "delta-rs to commit")

    def lands(work):
        try:
            work(DeltaTable(stored))
        except CommitFailedError:
            return False
        return True

    with ThreadPoolExecutor() as pool:
        other = pool.submit(theirs)
        for step in range(1, 13):
            assert put(f"id,n\n1,{step}\n{200 + step},{step}\n").returncode == 0
            tarnfs("compact", stored)
        other.result()
    expected = [
        (1, 12),
        (2, 12),
        *((first + step, step) for first in (100, 200) for step in range(1, 13)),
    ]
    assert rows(read_with_delta_rs(stored)) == rows({"id": key, "n": n} for key, n in expected)


def test_adopting_delta_on_s3_needs_the_promise_of_no_other_writer(tarnfs, bucket):
    table = Table(tarnfs, f"{bucket}/t", "--format", "delta")
    assert "--lock sole" in table.fails("adopt")
    assert table("adopt", "--lock", "sole")["properties"]["tarnfs.lock"] == "sole"


def test_a_hudi_copy_keeps_a_key_that_is_unique_in_each_partition(tarnfs, warehouse):
    source = Table(tarnfs, warehouse / "t", "--format", "hudi", tarnfs__key_scope="partition")
    source.put([ROW, (1, "b", 1, "other")])
    tarnfs("create", copied := warehouse / "copy", "--from", source.location, "--format", "hudi")
    tarnfs("put", copied, "-", stdin="id,part,ts,value\n1,a,2,new\n")
    assert sorted(tarnfs("cat", copied).split()[1:]) == ["1,a,2,new", "1,b,1,other"]


def test_a_delta_file_is_kept_for_the_retention_time_after_its_removal(tarnfs, warehouse):
    write_deltalake(stored := warehouse / "t", pa.table({"id": [1]}))
    first, long_ago = stored / f"_delta_log/{0:020}.json", int(time.time() - 10 * 86400) * 1000
    first.write_text(re.sub(r'"timestamp":\d+', f'"timestamp":{long_ago}', first.read_text()))
    write_deltalake(stored, pa.table({"id": [2]}), mode="overwrite")
    tarnfs("adopt", stored, "--set=tarnfs.grace=0s")
    tarnfs("expire", stored)
    assert DeltaTable(stored, version=0).to_pyarrow_table()["id"].to_pylist() == [1]


def test_a_delta_rollback_brings_back_no_row_that_the_columns_now_forbid(tarnfs, warehouse):
    write_deltalake(stored := warehouse / "t", pa.table({"v": pa.array([1000], pa.int32())}))
    narrow = pa.table({"v": pa.array([1], pa.int8())})
    write_deltalake(stored, narrow, mode="overwrite", schema_mode="overwrite")
    tarnfs("adopt", stored)
    assert "has changed since" in tarnfs.fails("rollback", stored, "0")


def test_a_command_on_a_mounted_table_shows_at_once(tarnfs, warehouse):
    Table(tarnfs, warehouse / "t", "--format", "delta").put([ROW])
    path = tarnfs.mount(warehouse, "--refresh", "1h") / "t"
    assert len(mounted_rows(path)) == 1
    tarnfs("alter", path, "drop-partition", "part=a")
    assert len(mounted_rows(path)) == 0
