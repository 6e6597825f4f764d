"""Spark in a process of its own, so that one test can use several releases."""

import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from harness.ledger import COLUMNS
from harness.tables import Row

from engines.install import installed
from engines.spark import collect, session

T = TypeVar("T")
Options = Mapping[str, str]
# These belong to the worker's process.
_exits = ExitStack()
_sessions: list[Any] = []

HUDI = {
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
    "spark.sql.shuffle.partitions": "1",
    "spark.default.parallelism": "1",
    # Spark 3.3.2 and later need this of every Parquet reader, and Hudi 0.12's does not set it.
    "spark.hadoop.spark.sql.legacy.parquet.nanosAsLong": "false",
}
DELTA = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "1",
    "spark.sql.shuffle.partitions": "1",
}


def values(rows: Iterable[Row]) -> str:
    """A query that gives some rows of the ledger's columns."""
    listed = ", ".join(f"({key}L, '{part}', {ts}L, '{value}')" for key, part, ts, value in rows)
    return f"SELECT * FROM VALUES {listed} AS t({', '.join(COLUMNS)})"


class Spark:
    def __init__(self, pool: ProcessPoolExecutor, library: str) -> None:
        self.pool, self.library = pool, library
        self.format = "hudi" if library.startswith("hudi") else "delta"

    def call(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs a module's function, which is given the session first."""
        return self.pool.submit(_call, work, arguments).result()

    def sql(self, statement: str) -> Counter[Any]:
        return self.call(_sql, statement)

    def read(
        self, path: Path | str, options: Options | None = None, query: str = ""
    ) -> Counter[Any]:
        """A table's rows without meta columns, or what a query of them as `t` gives."""
        return self.call(_read, self.format, str(path), options or {}, query)

    def write(self, path: Path | str, query: str, options: Options) -> None:
        self.call(_write, self.format, str(path), query, options)


@contextmanager
def spark_worker(
    home: Path, library: str, settings: Options | None = None, zone: str = "UTC"
) -> Iterator[Spark]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_start, home, library, settings or {}, zone).result()
        try:
            yield Spark(pool, library)
        finally:
            pool.submit(_stop).result()


def _start(home: Path, library: str, settings: Options, zone: str) -> None:
    os.chdir(home)
    is_old = library == "hudi-0.12"
    if is_old:
        os.environ["JAVA_HOME"] = str(installed("java-8"))
    settings = {**(HUDI if library.startswith("hudi") else DELTA), **settings}
    release = "older-pyspark" if is_old else "pyspark"
    _sessions.append(_exits.enter_context(session(home, [library], settings, zone, release)))
    _sessions[0].sparkContext.setLogLevel("ERROR")


def _stop() -> None:
    _exits.close()


def _call(work: Callable[..., T], arguments: Sequence[Any]) -> T:
    try:
        return work(_sessions[0], *arguments)
    except Exception as error:
        # Spark's own exceptions hold Java objects, which cannot be sent to another process.
        lines = str(error).splitlines()
        causes = [
            line
            for at, line in enumerate(lines)
            if "\tat " not in line or "\tat " not in lines[at - 1]
        ]
        raise RuntimeError("\n".join(causes)) from None


def _sql(spark: Any, statement: str) -> Counter[Any]:
    return collect(spark.sql(statement))


def _read(spark: Any, kind: str, path: str, options: Options, query: str) -> Counter[Any]:
    frame = spark.read.format(kind).options(**options).load(path)
    if query:
        frame.createOrReplaceTempView("t")
        return collect(spark.sql(query))
    return collect(frame.drop(*(name for name in frame.columns if name.startswith("_hoodie_"))))


def _write(spark: Any, kind: str, path: str, query: str, options: Options) -> None:
    spark.sql(query).write.format(kind).options(**options).mode("append").save(path)
