"""Reading a table on MinIO."""

import contextlib
import functools
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.parquet as pq
from harness import readers
from harness.minio import free_port
from harness.product import is_mounted, wait_for

from bench.rig import Figure, Rig, check_same, medians, run, stored, timed, views

QUERIES = {
    "Q1": """SELECT l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice),
        sum(l_extendedprice * (1 - l_discount)),
        sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)),
        avg(l_quantity), avg(l_extendedprice), avg(l_discount), count(*)
        FROM {} WHERE l_shipdate <= DATE '1998-09-02' GROUP BY 1, 2 ORDER BY 1, 2""",
    "Q6": """SELECT sum(l_extendedprice * l_discount) FROM {}
        WHERE l_shipdate >= DATE '1994-01-01' AND l_shipdate < DATE '1995-01-01'
        AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24""",
}


@functools.cache
def updated_table(rig: Rig) -> str:
    table = f"{rig.minio.bucket()}/lineitem"
    rig.load_updated(table)
    return table


@contextlib.contextmanager
def distant(rig: Rig) -> Iterator[str]:
    """Points tarnfs at an endpoint that adds 20 ms to each request, and gives it."""

    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    command = [sys.executable, "-m", "bench.delay", str(port), str(rig.minio.port), "0.02"]
    with subprocess.Popen(command) as proxy:
        try:
            wait_for(listens, "the proxy")
            rig.tarnfs.env |= rig.minio.env(f"http://127.0.0.1:{port}")
            yield f"http://127.0.0.1:{port}"
        finally:
            rig.tarnfs.env |= rig.minio.env()
            proxy.kill()


def fetch(sql: duckdb.DuckDBPyConnection, query: str) -> Any:
    return sql.sql(query).fetchall()


def laziness(rig: Rig) -> Iterator[Figure]:
    table, column = updated_table(rig), "l_extendedprice"
    files = readers.pyiceberg_table(table, rig.minio).inspect.data_files()["file_path"].to_pylist()
    filesystem = rig.minio.filesystem()
    footers = [pq.read_metadata(file[len("s3://") :], filesystem=filesystem) for file in files]
    footer_bytes = sum(footer.serialized_size + 8 for footer in footers)
    column_bytes = sum(
        footer.row_group(group).column(footer.schema.names.index(column)).total_compressed_size
        for footer in footers
        for group in range(footer.num_row_groups)
    )

    def measure(work: str) -> tuple[float, float, float]:
        """Seconds, and the requests and bytes beyond the table's metadata."""
        with rig.mount(table) as mount:
            source = views(mount / "current")
            counters = ("store_requests_total", "store_read_bytes_total")
            seconds = timed((mount / "table.json").read_bytes)
            before = [mount.metric(counter) for counter in counters]
            if work == "list":
                seconds += timed(run, "ls", "-lR", mount / "current")
            elif work == "sum":
                seconds += timed(fetch, rig.sql, f"SELECT sum({column}) FROM {source}")
            else:
                seconds += timed(rig.fingerprint, source)
            after = [mount.metric(counter) for counter in counters]
            return seconds, after[0] - before[0], after[1] - before[1]

    listing, summing, (full, _, _) = (
        medians([measure(work) for _ in range(rig.runs)]) for work in ("list", "sum", "scan")
    )
    yield Figure("`ls -lR current`", listing[0], "a full scan", full, 0.05)
    yield Figure("Its requests", listing[1], "data files", len(files), 2, "")
    yield Figure("Its bytes", listing[2] / 1e3, "footers", footer_bytes / 1e3, 1, "kB")
    yield Figure("Sum one column", summing[0], "a full scan", full, 0.2)
    fetched = (summing[2] - footer_bytes) / 1e6
    yield Figure("Its bytes beyond footers", fetched, "the column", column_bytes / 1e6, 2, "MB")


def queries(rig: Rig) -> Iterator[Figure]:
    table = updated_table(rig)
    with distant(rig) as endpoint:
        for name, query in QUERIES.items():
            runs: list[tuple[float, ...]] = []
            for _ in range(rig.runs):
                sql = readers.connect("avro", "iceberg", minio=rig.minio, endpoint=endpoint)
                with rig.mount(table) as mount:
                    ours = query.format(views(mount / "current"))
                    theirs = query.format(stored(table, rig.minio))
                    runs.append(tuple(timed(fetch, sql, q) for q in (ours, ours, theirs, theirs)))
                    check_same(fetch(sql, ours), fetch(sql, theirs))
            first, second, their_first, their_second = medians(runs)
            peer = "DuckDB `iceberg_scan`"
            yield Figure(f"{name} at 20 ms, first run", first, peer, their_first, 1.5)
            yield Figure(f"{name} at 20 ms, second run", second, peer, their_second, 0.5)


@contextlib.contextmanager
def rclone(rig: Rig, table: str, endpoint: str) -> Iterator[Path]:
    point = rig.new_path()
    point.mkdir()
    remote = f":s3:{table.removeprefix('s3://')}"
    command = ["rclone", "mount", remote, str(point), "--config=", "--read-only", "--quiet"]
    command += ["--s3-provider=Minio", "--s3-env-auth", f"--s3-endpoint={endpoint}"]
    with subprocess.Popen(command, env=rig.tarnfs.env) as daemon:
        try:
            wait_for(lambda: is_mounted(point), "rclone to mount")
            yield point
        finally:
            daemon.terminate()


def remote_copy(rig: Rig) -> Iterator[Figure]:
    table = f"{rig.minio.bucket()}/lineitem"
    rig.load_updated(table)
    rig.tarnfs("compact", table)
    # So that the data directory holds the compacted files alone.
    rig.tarnfs("alter", table, "set", "tarnfs.grace=0s")
    rig.tarnfs("expire", table, "--older-than", "0s", "--retain-last", "1")
    runs: list[tuple[float, ...]] = []
    with distant(rig) as endpoint:
        for _ in range(rig.runs):
            ours, theirs = rig.new_path(), rig.new_path()
            with rig.mount(table) as mount:
                copied = timed(run, "cp", "-r", mount / "current", ours)
            with rclone(rig, table, endpoint) as point:
                runs.append((copied, timed(run, "cp", "-r", point / "data", theirs)))
            check_same(rig.fingerprint(views(ours)), rig.fingerprint(views(theirs)))
            shutil.rmtree(ours)
            shutil.rmtree(theirs)
    copied, peer = medians(runs)
    yield Figure("`cp -r current`, compacted, at 20 ms", copied, "`rclone mount`", peer, 0.7)


WORKLOADS = [laziness, queries, remote_copy]
