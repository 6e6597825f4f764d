"""Real processes that are killed, run out of disk or lose their store. TARNFS_KILLS sets how many
kills each store gets."""

import itertools
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.ledger import KINDS
from harness.minio import Minio
from harness.product import binary, is_mounted, is_running, wait_for
from harness.readers import (
    read_views,
    read_with_delta_rs,
    read_with_duckdb,
    read_with_hudi,
    read_with_pyiceberg,
    rows,
)
from harness.tables import Table, csv

KILLS = int(os.environ.get("TARNFS_KILLS", "12"))
SHARED_KEYS = 5


def numbered_drop(n):
    """Two rows of its own, in two partitions, and one on a key that other drops fight over."""
    return [(10 * n, "a", n, "own"), (10 * n + 1, "b", n, "own"), shared_row(n)]


def shared_row(n):
    return (-1 - n % SHARED_KEYS, "ab"[n % 2], n, "shared")


def cp(tarnfs, mount, name, dropped):
    source = tarnfs.directory / f"{name}.csv"
    source.write_text(csv(dropped))
    return subprocess.Popen(["cp", source, mount / "t/inbox/"], stderr=subprocess.PIPE, text=True)


class Crowd:
    """Two mounts and a run of commands, all writing to one table until told to stop."""

    def __init__(self, tarnfs, warehouse, table):
        self.tarnfs, self.warehouse, self.table = tarnfs, warehouse, table
        self.mounts = [tarnfs.mount(warehouse), tarnfs.mount(warehouse)]
        self.numbers = itertools.count(1)
        self.acknowledged = set()
        self.command = None
        self.stopped = threading.Event()

    def copy_to(self, index):
        while not self.stopped.is_set():
            n = next(self.numbers)
            copying = cp(self.tarnfs, self.mounts[index], n, numbered_drop(n))
            copying.communicate()
            if copying.returncode == 0:
                self.acknowledged.add(n)
            else:
                time.sleep(0.05)

    def run_commands(self):
        while not self.stopped.is_set():
            n = next(self.numbers)
            source = self.tarnfs.directory / f"{n}.csv"
            source.write_text(csv(numbered_drop(n)))
            if self.run("put", source) == 0:
                self.acknowledged.add(n)
            if n % 3 == 0:
                self.run("compact" if n % 2 else "expire")

    def run(self, verb, *args):
        command = [binary(), verb, self.table.location, *args]
        self.command = subprocess.Popen(command, env=self.tarnfs.env, stdout=subprocess.DEVNULL)
        return self.command.wait()

    def kill(self, victim):
        """Gives whether there was a process to kill."""
        if victim < len(self.mounts):
            self.mounts[victim].kill()
            self.mounts[victim] = self.tarnfs.mount(self.warehouse, at=self.mounts[victim].path)
            return True
        command = self.command
        if command:
            command.kill()
        return command is not None and command.wait() == -signal.SIGKILL


@pytest.mark.parametrize("kind", ["iceberg", "hudi", "hudi-9-cow", "delta"])
def test_no_acknowledged_drop_is_lost_when_writers_are_killed(tarnfs, any_warehouse, kind):
    warehouse, minio = any_warehouse
    properties = {"tarnfs__max_snapshots": 30, "tarnfs__grace": "5s"}
    properties |= {"tarnfs__compaction__min_files": 4, "write__metadata__previous_versions_max": 5}
    table = Table(tarnfs, f"{warehouse}/t", *KINDS.get(kind, ()), **properties)
    crowd, chance, history = Crowd(tarnfs, warehouse, table), random.Random(1), {}
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(crowd.copy_to, index) for index in range(2)]
        writers.append(pool.submit(crowd.run_commands))
        try:
            for kill in range(KILLS):
                # Each kill follows a commit, so that a slow machine is tested no less.
                done = len(crowd.acknowledged)
                wait_for(lambda done=done: len(crowd.acknowledged) > done, "a drop to commit")
                time.sleep(chance.random() / 10)
                wait_for(lambda: crowd.kill(chance.randrange(3)), "a process to kill")
                if kill % 4 == 0:
                    history |= {line["id"]: line for line in table.history()}
        finally:
            crowd.stopped.set()
    for writer in writers:
        writer.result()
    for mount in crowd.mounts:
        mount.unmount()

    stored = table.rows()
    present = {ts for _, _, ts, value in stored if value == "own"}
    assert crowd.acknowledged <= present
    expected = {row[0]: row for n in sorted(present) for row in numbered_drop(n)}
    assert stored == sorted(expected.values())
    history |= {line["id"]: line for line in table.history()}
    names = [source["name"] for line in history.values() for source in line.get("sources", [])]
    assert set(Counter(names).values()) == {1}
    assert table("verify")["problems"] == []
    if kind == "iceberg":
        assert rows(read_with_pyiceberg(table.location, minio)) == rows(table.records())
    elif not minio:
        read = read_with_delta_rs if kind == "delta" else read_with_hudi
        assert rows(read(table.location)) == rows(table.records())
    print(f"{KILLS} kills, {len(crowd.acknowledged)} drops acknowledged, {len(present)} present")


def fill(disk, pages_left):
    (disk / "filler").unlink(missing_ok=True)
    free = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes((free.f_bavail - pages_left) * free.f_frsize))


def test_a_full_disk_is_a_clear_error_at_every_step_and_loses_nothing(tarnfs, small_disk):
    table = Table(tarnfs, small_disk / "wh/t")
    table.put(numbered_drop(1))
    mount = tarnfs.mount(small_disk / "wh", "--no-maintenance")

    def copy():
        copying = cp(tarnfs, mount, "drop", numbered_drop(1 + SHARED_KEYS))
        return copying.communicate()[1]

    def compact():
        done = tarnfs.run("compact", table.location)
        return done.returncode and done.stderr

    for attempt in [copy, compact]:
        before = (table.rows(), table.history())
        for pages_left in itertools.count():
            fill(small_disk, pages_left)
            if not (message := attempt()):
                break
            assert "No space left" in message
            assert (table.rows(), table.history()) == before, message
        assert pages_left >= 4
    assert len(table.history()) == 3
    assert table("verify")["problems"] == []
    assert read_with_duckdb(table.location).num_rows == 5


def test_a_store_that_goes_away_and_returns_loses_nothing(tarnfs, tmp_path, minio):
    own = Minio(tmp_path / "minio")
    try:
        tarnfs.env |= own.env()
        warehouse = own.bucket()
        table = Table(tarnfs, f"{warehouse}/t")
        mount = tarnfs.mount(warehouse)
        assert cp(tarnfs, mount, 1, numbered_drop(1)).wait() == 0

        with open(mount / "t/inbox/.2.csv", "w") as staged:
            staged.write(csv(numbered_drop(2)))
        own.stop()
        with pytest.raises(OSError, match="Input/output error"):
            os.rename(staged.name, mount / "t/inbox/2.csv")
        waiting = cp(tarnfs, mount, 3, numbered_drop(3))
        own.start()
        if waiting.wait() != 0:
            assert table.rows() == sorted(numbered_drop(1))
            assert cp(tarnfs, mount, 3, numbered_drop(3)).wait() == 0
        (kept,) = (mount / "t/rejected").glob("*2.csv")
        kept.rename(mount / "t/inbox" / kept.name)

        assert table.rows() == sorted(row for n in [1, 2, 3] for row in numbered_drop(n))
        assert rows(read_views(mount / "t/current")) == rows(table.records())
        assert len(table.history()) == 3
    finally:
        own.stop()


def test_sigterm_during_a_commit_finishes_it_and_unmounts(tarnfs, warehouse):
    table = Table(tarnfs, warehouse / "t")
    mount = tarnfs.mount(warehouse)
    dropped = [(n, str(n % 500), 1, "x") for n in range(20_000)]
    copying = cp(tarnfs, mount, "large", dropped)
    while not (warehouse / "t/data").exists():
        assert copying.poll() is None
    os.kill(mount.pid, signal.SIGTERM)

    assert copying.wait() == 0
    wait_for(lambda: not is_running(mount.pid), "the daemon to exit")
    assert not is_mounted(mount.path)
    assert table.rows() == dropped
