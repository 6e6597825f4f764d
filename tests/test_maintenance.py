"""Compaction, expiry and orphan cleanup, by command and in a mount's background."""

import itertools
import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from harness.product import wait_for
from harness.readers import (
    connect,
    metadata_file,
    pyiceberg_table,
    quoted,
    read_views,
    read_with_duckdb,
    read_with_pyiceberg,
    rows,
)
from harness.tables import Table, csv

EVERYTHING = ["--older-than", "0s", "--retain-last", 1]


def churned(tarnfs, location, *flags, **properties):
    """Two partitions of three files each, some of whose rows are dead."""
    table = Table(tarnfs, location, *flags, **{"tarnfs__grace": "0s"} | properties)
    for ts in range(3):
        table.put([(n, "ab"[n % 2], ts, f"v{n * 7 % 10}") for n in range(ts * 4, ts * 4 + 6)])
    return table


def live_files(table, minio=None):
    return list(pyiceberg_table(table.location, minio).scan().plan_files())


@contextmanager
def edited_metadata(table):
    newest = Path(metadata_file(table.location))
    metadata = json.loads(newest.read_text())
    yield metadata
    newest.write_text(json.dumps(metadata))


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86_400,) * 2)


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("not the table's")
    return path


def drop(mount, name, dropped):
    (mount / f"t/inbox/{name}.csv").write_text(csv(dropped))


def shown_files(mount):
    return len((mount / "t/files.jsonl").read_text().splitlines())


@pytest.mark.parametrize("version", [2, 3])
def test_compact_leaves_a_file_a_partition_and_the_same_rows(tarnfs, any_warehouse, version):
    warehouse, minio = any_warehouse
    table = churned(tarnfs, f"{warehouse}/t", "--format-version", version)
    before = table.records()
    assert [task["files"] for task in table("compact", "--dry-run")["tasks"]] == [3, 3]
    assert len(table.history()) == 3

    assert table("compact")["files_added"] == 2
    assert table("compact")["commits"] == 0
    assert table.history()[-1]["operation"] == "replace"
    assert [file.delete_files for file in live_files(table, minio)] == [set(), set()]
    assert len(table("expire", *EVERYTHING)["snapshots"]) == 3
    assert rows(read_with_pyiceberg(table.location, minio)) == rows(before)
    assert rows(read_with_duckdb(table.location, minio)) == rows(before)


def test_compaction_keeps_row_ids_and_the_starting_sequence_number(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t", "--format-version", 3)

    def lineage():
        scan = f"iceberg_scan({quoted(metadata_file(table.location))})"
        query = f"SELECT id, _row_id, _last_updated_sequence_number FROM {scan} ORDER BY id"
        return connect("avro", "iceberg").sql(query).fetchall()

    before = lineage()
    table("compact")
    assert lineage() == before
    stored = pyiceberg_table(table.location)
    manifests = stored.current_snapshot().manifests(stored.io)
    entries = [entry for each in manifests for entry in each.fetch_manifest_entry(stored.io)]
    assert [(e.sequence_number, e.file_sequence_number) for e in entries] == [(3, 4), (3, 4)]


def test_compact_takes_one_partition_and_clusters_by_a_new_order(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    assert "no partition part=z" in table.fails("compact", "--partition", "part=z")
    assert table("compact", "--partition", "part=a")["files_removed"] == 3
    assert len(live_files(table)) == 4

    assert table("compact", "--sort-by", "value desc")["files_removed"] == 4
    for file in live_files(table):
        values = pq.ParquetFile(file.file.file_path).read()["value"].to_pylist()
        assert values == sorted(values, reverse=True)
    assert table("compact", "--sort-by", "value desc")["commits"] == 0


def test_a_damaged_file_fails_compaction_after_the_other_partitions_are_done(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    victim = min(file.file.file_path for file in live_files(table))
    os.truncate(victim, 100)
    assert victim in table.fails("compact")
    assert len(live_files(table)) == 4


def test_expire_deletes_exactly_what_its_dry_run_listed_and_leaves_no_orphan(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t", tarnfs__orphan_age="0s")
    table("tag", "kept", table.history()[0]["id"])
    table.put([(0, "a", 9, "")], "--delete")
    table("compact")
    tagged, current, before = table.rows("--snapshot", "kept"), table.rows(), table.stored()
    assert table("expire")["snapshots"] == []
    listed = table("expire", *EVERYTHING, "--dry-run")
    assert table.stored() == before

    assert table("expire", *EVERYTHING, "--orphans") == listed | {"dry_run": False}
    assert before - table.stored() == set(map(Path, listed["files"]))
    assert len(table.history()) == 2
    assert (table.rows("--snapshot", "kept"), table.rows()) == (tagged, current)
    table.put([(0, "a", 8, "older than its delete")])
    assert table.rows() == current
    assert table("verify")["problems"] == []


def test_expire_follows_the_retention_that_another_engine_gave_its_refs(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    table("compact")
    table.put([(0, "a", 9, "last")])
    ids = [int(line["id"]) for line in table.history()]
    statistics = plant(warehouse / "t/metadata/first.stats")
    with edited_metadata(table) as metadata:
        metadata["refs"] |= {
            "audit": {"type": "branch", "snapshot-id": ids[2], "min-snapshots-to-keep": 2},
            "brief": {"type": "tag", "snapshot-id": ids[3], "max-ref-age-ms": 1},
        }
        sizes = {"file-size-in-bytes": 15, "file-footer-size-in-bytes": 1, "blob-metadata": []}
        metadata["statistics"] = [
            {"snapshot-id": ids[0], "statistics-path": str(statistics)} | sizes
        ]

    report = table("expire", *EVERYTHING)
    assert (report["snapshots"], report["refs"]) == ([str(ids[0]), str(ids[3])], ["brief"])
    stored = pyiceberg_table(table.location)
    assert (sorted(stored.refs()), stored.metadata.statistics) == (["audit", "main"], [])
    assert not statistics.exists()
    assert table("verify")["problems"] == []


def test_the_snapshots_kept_by_count_are_the_current_ones_ancestors(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    table.put([(1, "a", 9, "undone")])
    first, second, *_ = (line["id"] for line in table.history())
    table("rollback", second)
    table("expire", "--older-than", "0s", "--retain-last", 3)
    assert [line["id"] for line in table.history()][:-1] == [first, second]


def test_grace_and_gc_enabled_hold_expiry_back(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t", tarnfs__grace="1h")
    report = table("expire", *EVERYTHING)
    assert (report["snapshots"], report["kept_for_grace"]) == ([], 2)
    table("alter", "set", "tarnfs.grace=0s", "gc.enabled=false")
    assert "gc.enabled" in table.fails("expire", *EVERYTHING)
    assert len(table.history()) == 3


def test_only_old_orphans_of_the_tables_own_kinds_are_deleted(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t", write__metadata__previous_versions_max=1)
    root = warehouse / "t"
    orphans = {plant(root / name) for name in ["data/part=a/x.parquet", "metadata/snap-1.avro"]}
    plant(root / "notes/x.parquet")
    plant(root / "data/README")
    plant(root / "metadata/.v1.metadata.json.crc")
    age(table.stored(), days=4)
    age([plant(root / "data/young.parquet")], days=0.5)
    before = table.stored()

    assert table("expire", "--orphans", "--older-than", "5d")["orphans"] == []
    assert set(map(Path, table("expire", "--orphans", "--dry-run")["orphans"])) == orphans
    table("expire", "--orphans", "--older-than", "0s")
    assert {path for path in before - table.stored() if path.suffix != ".json"} == orphans
    assert table("verify")["problems"] == []


def test_orphan_cleanup_takes_old_metadata_that_commits_left(tarnfs, warehouse):
    keep = {"write__metadata__previous_versions_max": 1}
    keep["write__metadata__delete_after_commit__enabled"] = "false"
    table = churned(tarnfs, warehouse / "t", **keep)
    age(table.stored(), days=4)
    names = [Path(path).name for path in table("expire", "--orphans")["orphans"]]
    assert names == ["v1.metadata.json", "v2.metadata.json"]
    table.put([(0, "a", 9, "still writable")])


@pytest.mark.parametrize(
    ("doubt", "message"),
    [
        ("lost manifest list", "cannot be read"),
        ("table within", "inside this one"),
        ("table alongside", "another table's"),
    ],
)
def test_orphan_cleanup_stops_at_a_doubt(tarnfs, warehouse, doubt, message):
    other = churned(tarnfs, warehouse / "other")
    table = churned(tarnfs, warehouse / "t")
    match doubt:
        case "lost manifest list":
            os.remove(pyiceberg_table(table.location).snapshots()[0].manifest_list)
        case "table within":
            shutil.copytree(other.location, warehouse / "t/data/inner")
        case "table alongside":
            shutil.copy(metadata_file(other.location), warehouse / "t/metadata/0-a.metadata.json")
    plant(warehouse / "t/data/x.parquet")
    age(before := table.stored(), days=4)
    assert message in table.fails("expire", "--orphans")
    assert table.stored() == before


def test_expiry_in_a_copy_is_refused(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    table("compact")
    shutil.copytree(table.location, warehouse / "copy")
    before = set(warehouse.rglob("*"))
    tarnfs.fails("expire", warehouse / "copy", *EVERYTHING, "--orphans")
    assert set(warehouse.rglob("*")) == before


def test_expiry_leaves_files_that_the_table_names_elsewhere(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t", tarnfs__orphan_age="0s")
    with edited_metadata(table) as metadata:
        named = shutil.move(metadata["snapshots"][0]["manifest-list"], warehouse / "list.avro")
        metadata["snapshots"][0]["manifest-list"] = str(named)
    shutil.move(warehouse / "t/data/part=a", warehouse / "linked")
    (warehouse / "t/data/part=a").symlink_to(warehouse / "linked")
    table("compact", "--allow-path", warehouse)
    outside = [named, *(warehouse / "linked").iterdir()]

    report = table("expire", *EVERYTHING, "--orphans", "--allow-path", warehouse)
    assert any("part=b" in path for path in report["files"])
    assert all(path.exists() for path in outside)


def test_a_partition_left_with_a_hundred_small_files_is_compacted(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t")
    loader = tarnfs.mount(warehouse, "--no-maintenance")
    for n in range(100):
        drop(loader, n, [(n, "a", 1, "x")])
    assert shown_files(loader) == 100
    loader.unmount()

    mounts = [tarnfs.mount(warehouse), tarnfs.mount(warehouse)]
    wait_for(lambda: [shown_files(mount) for mount in mounts] == [1, 1], "compaction")
    assert table.rows() == [(n, "a", 1, "x") for n in range(100)]
    wait_for(lambda: not any(m.metric("maintenance_backlog_files") for m in mounts), "no backlog")
    assert sum(mount.metric("compacted_files_total") for mount in mounts) == 100
    assert sum(mount.metric("compactions_abandoned_total") for mount in mounts) == 0
    assert [mount.errors() for mount in mounts] == ["", ""]


def test_a_table_that_never_stops_changing_is_compacted_with_no_row_regained(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t", tarnfs__compaction__min_files=4)
    mount, model, times = tarnfs.mount(warehouse), {}, itertools.count()

    def keep_changing():
        for ts in itertools.islice(times, 5):
            changed = [(key, "a", ts, f"v{ts}") for key in {ts * 7 % 23, ts * 3 % 17, 100 + ts}]
            drop(mount, ts, changed)
            model.update({row[0]: row for row in changed})
        return mount.metric("compactions_total") >= 3

    wait_for(keep_changing, "three compactions")
    assert table.rows() == sorted(model.values())
    assert rows(read_views(mount / "t/current")) == rows(table.records())
    assert mount.errors() == ""


def test_a_burst_of_commits_is_expired_before_the_minute_is_up(tarnfs, warehouse):
    churned(tarnfs, warehouse / "t", tarnfs__max_snapshots=2)
    mount = tarnfs.mount(warehouse)
    wait_for(lambda: mount.metric("expired_snapshots_total"), "the first expiry")
    for n in range(120):
        drop(mount, n, [(n, "a", 1, "x")])
    wait_for(lambda: mount.metric("expired_snapshots_total") > 100, "another", 30)


def test_a_backlog_that_cannot_be_expired_is_not_tried_in_every_round(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t", tarnfs__max_snapshots=2, tarnfs__grace="0s")
    loader = tarnfs.mount(warehouse, "--no-maintenance")
    for n in range(110):
        drop(loader, n, [(n, "a", 1, "x")])
    loader.unmount()
    oldest = pyiceberg_table(table.location).snapshots()[0]
    Path(oldest.manifest_list).write_text("damaged")

    mount, started = tarnfs.mount(warehouse), time.monotonic()
    wait_for(lambda: shown_files(mount) == 1, "the first compaction")
    for n in range(20):
        drop(mount, n, [(n, "b", 2, "y")])
    wait_for(lambda: shown_files(mount) < 16, "the second compaction")
    # A round ends soon after its compaction.
    time.sleep(1)
    assert 1 <= mount.metric("maintenance_failures_total") <= 1 + (time.monotonic() - started) // 60


def test_max_snapshots_expires_in_the_background_and_status_warns(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t", tarnfs__max_snapshots=2)
    mount = tarnfs.mount(warehouse)
    wait_for(lambda: len(os.listdir(mount / "t/snapshots")) == 2, "expiry")
    assert "max-snapshots" in mount.status()["tables"][0]["maintenance"]["warnings"][0]
    assert "max-snapshots" in tarnfs("status", mount.path)
    assert table("verify")["problems"] == []


def test_large_summaries_expire_before_the_metadata_outgrows_its_limit(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    with edited_metadata(table) as metadata:
        room = (128 << 20) - len(json.dumps(metadata)) - 100
        for snapshot in metadata["snapshots"]:
            snapshot["summary"]["operation"] = "overwrite"
            snapshot["summary"]["pad"] = "x" * (room // 3 - 20)
    many = [warehouse / f"{n}.csv" for n in range(20)]
    for n, file in enumerate(many):
        file.write_text(csv([(n, "a", 9, "x")]))
    assert "would pass 128 MiB" in table.fails("put", *many)
    assert len(table("expire")["snapshots"]) == 2
    assert table("put", *many)["updated"] == 14


def test_drop_partition_does_not_mistake_a_former_width_for_the_present_one(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t")
    table("alter", "partition-by", "truncate(100,id)")
    table.put([(n, "a", 1, "x") for n in range(200)])
    table("alter", "partition-by", "truncate(10,id)")
    assert "tarnfs compact" in table.fails("alter", "drop-partition", "id_trunc_10=0")
    table("compact")
    table("alter", "drop-partition", "id_trunc_10=0")
    assert [row[0] for row in table.rows()] == list(range(10, 200))


def test_small_files_of_a_former_partitioning_are_compacted_into_more(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t", tarnfs__compaction__min_files=2)
    for first in (0, 1):
        table.put([(n, "a", 1, f"v{n % 5}") for n in range(first, 20, 2)])
    table("alter", "partition-by", "value")
    mount = tarnfs.mount(warehouse)
    wait_for(lambda: shown_files(mount) == 5, "compaction")
    assert len(table.rows()) == 20


def test_a_rollback_to_another_engines_snapshot_forgets_later_deletes(tarnfs, warehouse):
    table = churned(tarnfs, warehouse / "t")
    table("expire", *EVERYTHING)
    with edited_metadata(table) as metadata:
        [theirs] = metadata["snapshots"]
        theirs["summary"] = {k: v for k, v in theirs["summary"].items() if "tarnfs" not in k}
    table.put([(77, "a", 9, "")], "--delete")
    table("rollback", theirs["snapshot-id"])
    table.put([(77, "a", 5, "back")])
    assert (77, "a", 5, "back") in table.rows()


def test_verify_takes_an_expiry_under_way_for_no_damage(tarnfs, bucket, gate):
    table = churned(tarnfs, f"{bucket}/t")
    table("compact")
    gate.stall(rb"HEAD \S+\.parquet")
    with ThreadPoolExecutor() as pool:
        verifying = pool.submit(table, "verify")
        assert gate.met.wait(60)
        assert table("expire", *EVERYTHING)["files"]
        gate.open()
        assert verifying.result()["problems"] == []


def test_hudi_logs_are_compacted_when_a_drop_overtakes_the_clustering(tarnfs, bucket, gate):
    table = Table(tarnfs, f"{bucket}/t", "--format=hudi")
    # Random text, so that the two groups pass the 8 MiB below which no drop can overtake.
    chance = random.Random(5)
    loaded = [(key, "a", 1, chance.randbytes(2000).hex()) for key in range(5000)]
    table.put(loaded[:2500])
    table.put(loaded[2500:])
    table.put([(0, "a", 2, "before"), (4999, "a", 2, "before")])
    gate.stall(rb"(PUT|POST) \S+\.parquet")
    with ThreadPoolExecutor() as pool:
        compacting = pool.submit(table, "compact")
        assert gate.met.wait(60)
        table.put([(1, "a", 2, "during")])
        gate.open()
        report = compacting.result()
    # The second commit is the next pass's clustering, which no drop overtakes.
    assert (report["abandoned"], report["commits"]) == (1, 2)
    changed = [(0, "a", 2, "before"), (1, "a", 2, "during"), (4999, "a", 2, "before")]
    assert table.rows() == sorted([*changed, *loaded[2:4999]])


def test_idle_and_untended_tables_cost_no_requests(tarnfs, warehouse):
    Table(tarnfs, warehouse / "t").put([(1, "a", 1, "x")])
    due = {"tarnfs__max_snapshots": 1, "tarnfs__compaction__min_files": 2}
    untended = churned(tarnfs, warehouse / "untended", tarnfs__maintenance="false", **due)
    mount = tarnfs.mount(warehouse)
    for name in ["t", "untended"]:
        os.listdir(mount / name / "snapshots")
    requests = mount.metric("store_requests_total")
    wait_for(lambda: mount.status()["tables"][0]["maintenance"], "the schedule's first look")
    time.sleep(2)
    assert mount.metric("store_requests_total") == requests
    assert len(untended.history()) == 3
