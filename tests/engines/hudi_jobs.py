"""The options of Spark's Hudi jobs on the ledger's table, and a check of every kind of query."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engines.worker import Spark

WRITE = "hoodie.datasource.write"
PARALLELISM = {
    f"hoodie.{job}.shuffle.parallelism": "1" for job in ("upsert", "insert", "delete", "bulkinsert")
}
# Spark compacts, clusters, cleans and archives every few commits.
SERVICES = {
    "hoodie.compact.inline.max.delta.commits": "5",
    "hoodie.clustering.inline": "true",
    "hoodie.clustering.inline.max.commits": "7",
    "hoodie.cleaner.commits.retained": "4",
    "hoodie.keep.min.commits": "6",
    "hoodie.keep.max.commits": "8",
    "hoodie.metadata.compact.max.delta.commits": "5",
}


def job(
    table_type: str = "MERGE_ON_READ", operation: str = "upsert", **more: str
) -> dict[str, str]:
    """An option `a__b` is `hoodie.a.b`."""
    return {
        "hoodie.table.name": "t",
        # The timeline server would listen on every interface.
        "hoodie.embed.timeline.server": "false",
        "hoodie.metadata.index.column.stats.enable": "false",
        "hoodie.metadata.index.partition.stats.enable": "false",
        "hoodie.write.auto.upgrade": "false",
        f"{WRITE}.table.type": table_type,
        f"{WRITE}.operation": operation,
        f"{WRITE}.recordkey.field": "id",
        f"{WRITE}.precombine.field": "ts",
        f"{WRITE}.partitionpath.field": "part",
        **PARALLELISM,
        **{f"hoodie.{name.replace('__', '.')}": value for name, value in more.items()},
    }


def as_created(options: Mapping[str, str], version: int) -> dict[str, str]:
    """The same job, for a table that tarnfs created."""
    return {
        **options,
        f"{WRITE}.hive_style_partitioning": "true",
        f"{WRITE}.partitionpath.urlencode": "true",
        "hoodie.write.table.version": str(version),
        **(
            {f"{WRITE}.payload.class": "org.apache.hudi.common.model.DefaultHoodieRecordPayload"}
            if version < 9
            else {}
        ),
    }


def check_snapshot(spark: Spark, path: Path, expected: Counter[Any]) -> None:
    """Spark gives these rows whether it lists files itself or asks the metadata table."""
    for enabled in ["true", "false"]:
        found = spark.read(path, {"hoodie.metadata.enable": enabled})
        assert found == expected, (
            f"metadata table: {enabled}; extra {found - expected}, missing {expected - found}"
        )
