"""Iceberg tables whose files Spark and Iceberg's Java library wrote as ORC or Avro."""

import uuid
from itertools import count

import pyarrow.dataset
import pytest
from harness.readers import read_views, rows
from harness.tables import Table

from engines.spark import collect, iceberg_catalog, session

NUMBERS = count()
VALUES = """
    id, id % 2 = 0 AS flag, int(id - 5) AS small, float(id / 4) AS single, id / 3 AS wide,
    cast(id * 1.25 - 9 AS decimal(9,2)) AS price, cast(id * -1e20 AS decimal(38,4)) AS vast,
    date_add(date'1500-01-01', int(id * 97)) AS day,
    timestamp_micros(id * 1234567891234 - 2000000000123456) AS instant,
    cast(timestamp_micros(id * 9876543219876 - 3000000000654321) AS timestamp_ntz) AS local,
    if(id % 5 = 0, NULL, concat('näme ', id)) AS `the name`, unhex(hex(id)) AS raw,
    if(id % 7 = 0, NULL, array(id, NULL)) AS list, map('k', id, 'l', NULL) AS by_text,
    map(int(id), array(string(id))) AS by_number,
    if(id % 3 = 0, NULL, named_struct('a', id, 'b', named_struct('c', string(id)))) AS nested
"""


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="module")
def spark(tmp_path_factory, lake):

    home = tmp_path_factory.mktemp("spark")
    with session(home, ["spark-iceberg"], iceberg_catalog("hadoop", lake)) as spark:
        yield spark


@pytest.fixture(params=["orc", "avro"])
def kind(request):
    return request.param


def create(spark, lake, kind, rest, **properties):
    name = f"t{next(NUMBERS)}"
    properties |= {
        "write.format.default": kind,
        "write.delete.mode": "merge-on-read",
        "tarnfs.writers-take-turns": "true",
    }
    listed = ", ".join(f"'{key}' = '{value}'" for key, value in properties.items())
    spark.sql(
        f"CREATE TABLE lake.db.{name} {rest.format(f'USING iceberg TBLPROPERTIES ({listed})')}"
    )
    return f"lake.db.{name}", lake / "db" / name


def java_table(spark, location):
    tables = spark._jvm.org.apache.iceberg.hadoop.HadoopTables(spark._jsc.hadoopConfiguration())
    return tables.load(str(location))


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *(("orc", codec) for codec in ["zlib", "zstd", "snappy", "lz4", "none"]),
        *(("avro", codec) for codec in ["gzip", "zstd", "snappy", "uncompressed"]),
    ],
)
def test_every_type_reads_as_in_spark(tarnfs, spark, lake, kind, codec):
    query = "{} AS SELECT " + VALUES + " FROM range(0, 3000, 1, 1)"
    name, location = create(spark, lake, kind, query, **{f"write.{kind}.compression-codec": codec})
    spark.sql(f"DELETE FROM {name} WHERE id % 11 = 0")
    assert {path.suffix for path in (location / "data").glob("[!.]*")} == {f".{kind}"}
    expected, mount = collect(spark.table(name)), tarnfs.mount(location)
    assert rows(read_views(mount / "current")) == expected
    assert rows(pyarrow.dataset.dataset(mount / "current").to_table()) == expected


def test_drops_and_compaction_follow_deletes_and_schema_changes(tarnfs, spark, lake, kind):
    columns = "(id bigint NOT NULL, part string, n int, old string, s struct<a: int, b: int>)"
    name, location = create(spark, lake, kind, columns + " {} PARTITIONED BY (part)")
    values = "id, string(id % 2), int(id), 'old', named_struct('a', 1, 'b', 2)"
    spark.sql(f"INSERT INTO {name} SELECT {values} FROM range(20)")
    spark.sql(f"DELETE FROM {name} WHERE id IN (3, 4)")
    for change in [
        "SET IDENTIFIER FIELDS id",
        "ALTER COLUMN n TYPE bigint",
        "DROP COLUMN old",
        "ADD COLUMN old string",
        "RENAME COLUMN s.a TO c",
    ]:
        spark.sql(f"ALTER TABLE {name} {change}")
    table, mount = Table.at(tarnfs, location), tarnfs.mount(location, "--no-maintenance")
    assert rows(table.records()) == collect(spark.table(name))
    (mount / "inbox/fix.csv").write_text("id,old\n5,five\n")
    (mount / "inbox/delete/gone.csv").write_text("id\n6\n")
    expected = collect(spark.table(name))
    assert rows(table.records()) == expected and expected.total() == 17
    assert {"id": 5, "part": "1", "n": 5, "s": {"c": 1, "b": 2}, "old": "five"} in table.records()
    assert not table("verify")["problems"]
    table("compact")
    formats = spark.sql(f"SELECT DISTINCT file_format FROM {name}.files").collect()
    assert [row[0] for row in formats] == ["PARQUET"] and collect(spark.table(name)) == expected


def test_times_uuids_and_equality_deletes_as_flink_writes_them(tarnfs, spark, lake, kind):
    jvm, location = spark._jvm, lake / f"java-{kind}"
    iceberg = jvm.org.apache.iceberg
    columns = ["--columns", "id bigint, at time, token uuid, code fixed(2)", "--key", "id"]
    tarnfs("create", location, *columns, "--set", "tarnfs.writers-take-turns=true")
    stored, file_format = java_table(spark, location), iceberg.FileFormat.fromString(kind)
    key, ids = stored.schema().select(["id"]), spark.sparkContext._gateway.new_array(jvm.int, 1)
    ids[0] = 1
    factory = iceberg.data.GenericAppenderFactory(stored.schema(), stored.spec(), ids, key, None)
    files = iceberg.io.OutputFileFactory.builderFor(stored, 0, 0).format(file_format).build()
    # Py4J would hand a small number over as an Integer.
    keys, token = [2**40 + n for n in range(3)], uuid.uuid4()

    data = factory.newDataWriter(files.newOutputFile(), file_format, None)
    for number in keys:
        record = iceberg.data.GenericRecord.create(stored.schema())
        record.setField("id", number)
        record.setField("at", jvm.java.time.LocalTime.parse("10:30:00.000123"))
        record.setField("token", jvm.java.util.UUID.fromString(str(token)))
        record.setField("code", bytearray(b"ab"))
        data.write(record)
    data.close()
    stored.newAppend().appendFile(data.toDataFile()).commit()
    deletes = factory.newEqDeleteWriter(files.newOutputFile(), file_format, None)
    deletes.write(iceberg.data.GenericRecord.create(key).copy("id", keys[1]))
    deletes.close()
    stored.newRowDelta().addDeletes(deletes.toDeleteFile()).commit()

    found = read_views(tarnfs.mount(location) / "current").to_pylist()
    assert [it["id"] for it in found] == [keys[0], keys[2]]
    assert {(str(it["at"]), str(it["token"]), it["code"]) for it in found} == {
        ("10:30:00.000123", str(token), b"ab")
    }
