"""A local Spark session with Hive support. A process can start only one."""

import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.readers import rows

from engines.install import installed
from engines.process import QUICK_JVM

ICEBERG_EXTENSIONS = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"


def iceberg_catalog(kind: str, place: str | Path) -> dict[str, str]:
    """The settings for a catalog called `lake`, which sees other writers' commits at once."""
    return {
        "spark.sql.extensions": ICEBERG_EXTENSIONS,
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": kind,
        f"spark.sql.catalog.lake.{'warehouse' if kind == 'hadoop' else 'uri'}": str(place),
        "spark.sql.catalog.lake.cache-enabled": "false",
    }


def collect(frame: Any) -> Counter[Any]:
    """A data frame's rows, to compare with those of other readers."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {plain(key): plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return bytes(value) if isinstance(value, bytearray) else value

    return rows(plain(row.asDict(recursive=True)) for row in frame.collect())


@contextmanager
def session(
    home: Path,
    libraries: Sequence[str],
    settings: Mapping[str, str],
    zone: str = "UTC",
    release: str = "pyspark",
) -> Iterator[Any]:
    """`libraries` are installed sets of jars to put on the class path."""
    sys.path.append(str(installed(release)))
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TZ=zone)
    time.tzset()
    options = [*QUICK_JVM, f"-Duser.timezone={zone}", f"-Dderby.system.home={home}"]
    defaults = {
        "spark.driver.memory": "2g",
        "spark.driver.extraJavaOptions": " ".join(options),
        "spark.driver.extraClassPath": ":".join(f"{installed(name)}/*" for name in libraries),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(home / "spark-warehouse"),
    }
    builder = importlib.import_module("pyspark.sql").SparkSession.builder.master("local[2]")
    for name, value in {**defaults, **settings}.items():
        builder = builder.config(name, value)
    spark = builder.enableHiveSupport().getOrCreate()
    jvm = spark.sparkContext._gateway.proc
    try:
        yield spark
    finally:
        spark.stop()
        jvm.kill()
        jvm.wait()
