"""Spark reads and writes a table whose older partitions tarnfs has moved from a disk to MinIO."""

from datetime import UTC, datetime

import pytest
from harness.minio import KEY, SECRET
from harness.steps import objects
from harness.tables import Table

from engines.spark import ICEBERG_EXTENSIONS, session

TODAY, OLD = datetime.now(UTC).date().isoformat(), "2020-01-01"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="module")
def spark(tmp_path_factory, lake, minio):
    catalog = {
        "": "org.apache.iceberg.spark.SparkCatalog",
        ".type": "hadoop",
        ".warehouse": str(lake),
        ".cache-enabled": "false",
        ".io-impl": "org.apache.iceberg.io.ResolvingFileIO",
        ".s3.endpoint": minio.endpoint,
        ".s3.path-style-access": "true",
        ".s3.access-key-id": KEY,
        ".s3.secret-access-key": SECRET,
        ".client.region": "us-east-1",
    }
    settings = {f"spark.sql.catalog.lake{name}": value for name, value in catalog.items()}
    settings["spark.sql.extensions"] = ICEBERG_EXTENSIONS
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("AWS_EC2_METADATA_DISABLED", "true")
        home = tmp_path_factory.mktemp("spark")
        with session(home, ["spark-iceberg", "iceberg-aws"], settings) as spark:
            yield spark


@pytest.mark.parametrize(("version", "scheme"), [(2, "s3"), (3, "s3a")])
def test_spark_reads_across_both_stores(tarnfs, spark, lake, bucket, minio, version, scheme):
    name, cold = f"lake.db.v{version}", f"{scheme}{bucket[2:]}/cold"
    table = Table(
        tarnfs,
        lake / f"db/v{version}",
        *("--format-version", version, "--set", "write.delete.mode=merge-on-read"),
        tarnfs__tier__location=cold,
        tarnfs__tier__after="90d",
        tarnfs__writers_take_turns="true",
        tarnfs__grace="0s",
    )

    def in_spark(columns="*", suffix=""):
        return sorted(map(tuple, spark.sql(f"SELECT {columns} FROM {name}{suffix}").collect()))

    table.put([(key, OLD if key < 6 else TODAY, 1, "first") for key in range(8)])
    spark.sql(f"DELETE FROM {name} WHERE id = 0")
    row_ids = in_spark("id, _row_id") if version == 3 else None
    before = in_spark()
    table("tier")
    table("expire", "--older-than", "0s", "--retain-last", "1")
    assert not [path for path in table.stored() if OLD in str(path)]
    paths = in_spark("file_path", ".data_files")
    assert [path.startswith(f"{cold}/") for (path,) in paths] == [False, True]
    assert in_spark() == table.rows() == before
    if row_ids:
        assert in_spark("id, _row_id") == row_ids

    table.put([(1, OLD, 2, "late")])
    spark.sql(f"DELETE FROM {name} WHERE id = 2")
    assert in_spark() == table.rows() == [(1, OLD, 2, "late"), *before[2:]]
    table("tier")
    table("compact")
    table("expire", "--older-than", "0s", "--retain-last", "1")
    assert in_spark() == table.rows() == [(1, OLD, 2, "late"), *before[2:]]
    assert len(objects(minio, bucket)) == 1


def test_both_write_to_the_data_path(tarnfs, spark, lake, bucket):
    settings = {"write__data__path": f"{bucket}/data", "tarnfs__writers_take_turns": "true"}
    table = Table(tarnfs, lake / "db/elsewhere", **settings)
    table.put([(1, "a", 1, "tarnfs")])
    spark.sql("INSERT INTO lake.db.elsewhere VALUES (2, 'a', 1, 'spark')")
    # Nothing shows that Spark's file, in another kind of store, is this table's.
    assert "--allow-path" in table.fails("cat")
    found = sorted(map(tuple, spark.table("lake.db.elsewhere").collect()))
    assert found == table.rows("--allow-path", f"{bucket}/data") and len(found) == 2
