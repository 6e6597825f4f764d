"""Opening one partition of an Iceberg table with very many files reads only its own manifests."""

import datetime
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import pyiceberg_writer
from harness.readers import pyiceberg_table
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import IntegerType, LongType, NestedField, StringType

# More than one manifest holds.
PARTITIONS = 2100
START = datetime.datetime(1969, 1, 1)

LEVELS = {
    "p": ("int", lambda n: n - 100),
    "truncate(3,p)": ("bigint", lambda n: 3 * n - 300),
    "truncate(9,p)": ("string", lambda n: f"{n:04}/é.csv"),
    "day(p)": ("date", lambda n: START.date() + datetime.timedelta(days=n)),
    "month(p)": ("date", lambda n: datetime.date(1960 + n // 12, n % 12 + 1, 1)),
    "hour(p)": ("timestamp", lambda n: START + datetime.timedelta(days=364, hours=n)),
}


def load(tarnfs, level, ids, value):
    typed, partition = LEVELS[level]
    rows = {"id": ids, "p": [partition(n) for n in ids], "v": [value] * len(ids)}
    pq.write_table(pa.table(rows), tarnfs.directory / "rows.parquet")
    if not (tarnfs.directory / "wh/t").exists():
        columns = f"id bigint, p {typed}, v string"
        tarnfs("create", "wh/t", "--columns", columns, "--key", "id", "--partition-by", level)
    tarnfs("put", "wh/t", "rows.parquet")


def contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.parametrize("level", LEVELS)
def test_a_partition_is_the_same_without_the_other_manifests(tarnfs, warehouse, level):
    load(tarnfs, level, range(PARTITIONS), "old")
    whole = tarnfs.mount(warehouse, "--no-maintenance") / "t"
    names = os.listdir(whole / "current")
    assert len(names) == PARTITIONS
    # A low value, which is in the first manifest.
    name = min(names[::7], key=lambda it: pq.read_table(whole / "current" / it)["id"][0].as_py())
    expected = contents(whole / "current" / name)
    [snapshot] = os.listdir(whole / "snapshots")

    manifests = pyiceberg_table(warehouse / "t").inspect.manifests().to_pylist()
    later = min(manifests, key=lambda it: it["added_data_files_count"])
    os.remove(later["path"])
    for directory in ["current", f"snapshots/{snapshot}"]:
        fresh = tarnfs.mount(warehouse, "--no-maintenance") / "t" / directory
        assert contents(fresh / name) == expected
        with pytest.raises(OSError):
            os.listdir(fresh)


def test_deletes_apply_and_every_partition_opens_whichever_way_it_is_read(tarnfs, warehouse):
    tarnfs(
        *("create", "wh/t", "--columns", "id bigint, p int, v string"),
        *("--key", "id", "--partition-by", "p"),
    )
    lines = (f"{n},{n // 2},old\n" for n in range(2 * PARTITIONS))
    tarnfs("put", "wh/t", "-", stdin="id,p,v\n" + "".join(lines))
    tarnfs("put", "wh/t", "-", stdin="id,p,v\n4198,2099,new\n4196,2099,moved\n-1,,none\n")
    current = tarnfs.mount(warehouse, "--no-maintenance") / "t/current"

    def values(name):
        rows = pq.read_table(current / name).to_pylist()
        return sorted((row["id"], row["v"]) for row in rows)

    assert values("p=2099") == [(4196, "moved"), (4198, "new"), (4199, "old")]
    assert (current / "p=2098.csv").read_text() == "id,p,v\n4197,2098,old\n"
    for number in range(3):
        assert values(f"p={number}") == [(2 * number, "old"), (2 * number + 1, "old")]
    # Those cost as much as the whole snapshot, which has therefore been read.
    for manifest in (warehouse / "t/metadata").glob("*-m*.avro"):
        manifest.rename(manifest.with_suffix(".away"))
    assert values("p=1000") == [(2000, "old"), (2001, "old")]
    for manifest in (warehouse / "t/metadata").glob("*.away"):
        manifest.rename(manifest.with_suffix(".avro"))

    for name, expected in [
        ("p=__HIVE_DEFAULT_PARTITION__", True),
        ("p=007", False),
        ("p=2100", False),
    ]:
        fresh = tarnfs.mount(warehouse, "--no-maintenance") / "t/current"
        assert (fresh / name).exists() == expected
    assert len(os.listdir(current)) == PARTITIONS + 1


def test_another_writers_partition_opens_after_widening_and_a_new_level(tarnfs, warehouse):
    fields = [(1, "id", LongType()), (2, "p", IntegerType()), (3, "q", StringType())]
    schema = Schema(*(NestedField(*field, required=False) for field in fields))
    spec = PartitionSpec(PartitionField(2, 1000, IdentityTransform(), "p"))
    table = pyiceberg_writer.create(warehouse / "t", schema, spec)
    pyiceberg_writer.append(table, [{"id": n, "p": n, "q": "old"} for n in range(-9, 9)])
    table.update_schema().update_column("p", LongType()).commit()
    table.update_spec().add_identity("q").commit()
    pyiceberg_writer.append(table, [{"id": n, "p": n, "q": "new"} for n in (-5, 1 << 40)])
    pyiceberg_writer.append(table, [{"id": n, "p": 100, "q": str(n)} for n in range(2000)])
    [*_, largest] = sorted(
        table.current_snapshot().manifests(table.io), key=lambda it: it.added_files_count
    )
    os.remove(largest.manifest_path.removeprefix("file://"))

    current = tarnfs.mount(warehouse) / "t/current"
    assert sorted(pq.read_table(current / "p=-5")["q"].to_pylist()) == ["new", "old"]
    assert pq.read_table(current / f"p={1 << 40}")["id"].to_pylist() == [1 << 40]
    with pytest.raises(OSError):
        os.listdir(current / "p=100")
