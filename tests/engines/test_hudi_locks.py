"""Spark with Hudi 1.1 and tarnfs write one table at once, under each lock that they can share."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from harness.ledger import as_rows
from harness.product import wait_for
from harness.readers import rows
from harness.tables import csv

from engines.hudi_jobs import check_snapshot, job
from engines.install import installed
from engines.process import free_port, java, listening, running
from engines.worker import spark_worker, values

LOCK = "hoodie.write.lock"
STEPS = 5


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with spark_worker(tmp_path_factory.mktemp("spark"), "hudi-1") as worker:
        yield worker


@pytest.fixture
def lock_settings(request, kind, tmp_path):
    if kind == "zookeeper":
        port, main = free_port(), "org.apache.zookeeper.server.ZooKeeperServerMain"
        command = java(
            [installed("zookeeper")],
            "-Dzookeeper.admin.enableServer=false",
            main,
            port,
            tmp_path / "zookeeper",
        )
        with running("zookeeper", command, tmp_path / "zookeeper") as server:
            server.wait_until(lambda: listening(port))
            yield {
                "zookeeper.url": f"127.0.0.1:{port}",
                "zookeeper.base_path": "/hudi",
                "zookeeper.lock_key": "t",
            }
    elif kind == "metastore":
        yield {
            "hivemetastore.uris": request.getfixturevalue("metastore"),
            "hivemetastore.database": "default",
            "hivemetastore.table": "t",
        }
    else:
        yield {}


@pytest.mark.parametrize("kind", ["filesystem", "zookeeper", "metastore"])
def test_both_write_at_once_and_no_key_is_lost_or_doubled(
    tarnfs, warehouse, spark, kind, lock_settings
):
    path = warehouse / "t"
    spark.write(
        path, values([(0, "a", 0, "first"), (1, "a", 0, "first"), (2, "b", 0, "first")]), job()
    )
    flags = [f"--set={LOCK}.{name}={value}" for name, value in lock_settings.items()]
    needed = json.loads(tarnfs("adopt", path, "--lock", kind, *flags, "--json"))["other_writers"]
    options = (
        job()
        | needed
        | {
            f"{LOCK}.wait_time_ms_between_retry": "50",
            f"{LOCK}.client.wait_time_ms_between_retry": "200",
        }
    )
    inbox, conflicts, has_conflicted = tarnfs.mount(warehouse) / "t/inbox", [], threading.Event()

    def theirs():
        for step in range(1, STEPS + 1):
            while True:
                try:
                    spark.write(
                        path,
                        values([(0, "a", step, "spark"), (1000 + step, "a", step, "spark")]),
                        options,
                    )
                    break
                except RuntimeError as error:
                    assert "conflict" in str(error).lower()
                    conflicts.append(error)
                    has_conflicted.set()

    # Ours change Spark's file group until that has made one of its writes start again.
    expected, step = {1: (1, "a", 0, "first")}, 0
    with ThreadPoolExecutor() as pool:
        other = pool.submit(theirs)
        while not other.done():
            step += 1
            dropped = [(2, "b", step, "ours"), (2000 + step, "b", step, "ours")]
            dropped += [] if has_conflicted.is_set() else [(1, "a", step, "ours")]
            (inbox / f"{step}.csv").write_text(csv(dropped))
            expected |= {row[0]: row for row in dropped}
            wait([other], timeout=0.3)
        other.result()
    assert conflicts
    theirs_left = [
        (0, "a", STEPS, "spark"),
        *((1000 + n, "a", n, "spark") for n in range(1, STEPS + 1)),
    ]
    everything = as_rows([*theirs_left, *expected.values()])
    check_snapshot(spark, path, everything)
    assert (
        rows(json.loads(line) for line in tarnfs("cat", path, "--format", "jsonl").splitlines())
        == everything
    )


def test_a_job_that_takes_no_lock_is_named(tarnfs, warehouse, spark):
    path = warehouse / "t"
    spark.write(path, values([(0, "a", 0, "first")]), job())
    tarnfs("adopt", path, "--lock", "sole")
    with ThreadPoolExecutor() as pool:
        before = len(list(path.glob(".hoodie/timeline/*.requested")))
        other = pool.submit(spark.write, path, values([(0, "a", 1, "spark")]), job())
        wait_for(
            lambda: len(list(path.glob(".hoodie/timeline/*.requested"))) > before, "Spark to begin"
        )
        assert "another engine" in tarnfs.fails("put", path, "-", stdin=csv([(1, "a", 1, "ours")]))
        other.result()
    tarnfs("put", path, "-", stdin=csv([(1, "a", 1, "ours")]))
    check_snapshot(spark, path, as_rows([(0, "a", 1, "spark"), (1, "a", 1, "ours")]))
