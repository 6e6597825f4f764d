"""What a drop does to a table, as the mount, PyIceberg and DuckDB each read it."""

import datetime
import decimal
import itertools
import json
import random
import subprocess
import uuid

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from harness import pyiceberg_writer
from harness.product import wait_for
from harness.readers import (
    connect,
    metadata_file,
    pyiceberg_table,
    quoted,
    read_with_duckdb,
    read_with_pyiceberg,
    rows,
)
from pyiceberg.expressions import EqualTo
from pyiceberg.schema import Schema
from pyiceberg.types import IntegerType, LongType, NestedField, StringType

ORDERED = ("--key", "id", "--ordering", "ts")
UTC = datetime.UTC


class Table:
    """The table `t` of a warehouse, and a mount of it."""

    def __init__(self, tarnfs, warehouse):
        self.tarnfs, self.stored = tarnfs, warehouse / "t"
        self.flags = ["--no-maintenance", "--refresh", "0s"]
        self.numbers = itertools.count()

    def create(self, columns, *options):
        self.tarnfs("create", self.stored, "--columns", columns, *options)
        return self.remount()

    def remount(self):
        """Mounts with an empty cache."""
        if hasattr(self, "mount"):
            self.mount.unmount()
        cache = self.tarnfs.directory / f"cache{next(self.numbers)}"
        self.mount = self.tarnfs.mount(self.stored.parent, "--cache-dir", cache, *self.flags)
        return self

    def file(self, content):
        """Text as CSV, a list as JSON Lines, and an Arrow table as Parquet."""
        path = self.tarnfs.directory / f"drop{next(self.numbers)}"
        if isinstance(content, pa.Table):
            pq.write_table(content, path := path.with_suffix(".parquet"))
        elif isinstance(content, str):
            (path := path.with_suffix(".csv")).write_text(content)
        else:
            (path := path.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, content)))
        return path

    def drop(self, content, into=""):
        """Gives the counts that are not zero."""
        subprocess.run(["cp", self.file(content), self.mount / f"t/inbox/{into}"], check=True)
        return self.counts()

    def history(self):
        return [json.loads(line) for line in (self.mount / "t/history.jsonl").open()]

    def counts(self):
        last = self.history()[-1]
        names = ("inserted", "updated", "deleted", "stale", "unmatched")
        return {name: last[name] for name in names if last[name]}

    def run(self, command, *args):
        return self.tarnfs(command, self.stored, *args)

    def read(self):
        return pq.read_table(self.mount / "t/current.flat")

    def holds(self, *expected):
        """Every reader gives these rows, each a tuple of all columns."""
        names = self.read().column_names
        self.equals([dict(zip(names, row, strict=True)) for row in expected])

    def equals(self, expected):
        assert rows(self.read()) == rows(expected)
        assert rows(read_with_pyiceberg(self.stored)) == rows(expected)
        assert rows(read_with_duckdb(self.stored)) == rows(expected)

    def data_files(self):
        return [task.file for task in pyiceberg_table(self.stored).scan().plan_files()]


@pytest.fixture
def table(tarnfs, warehouse):
    return Table(tarnfs, warehouse)


def test_a_file_that_repeats_keys_leaves_one_row_each(table):
    table.create("id bigint, v string", "--key", "id").drop("id,v\n1,old\n3,other\n")
    assert table.drop("id,v\n1,a\n2,b\n1,c\n2,d\n") == {"inserted": 1, "updated": 3}
    table.holds((1, "c"), (2, "d"), (3, "other"))


def test_a_small_drop_beside_many_dead_rows_writes_only_its_own_deletes(table):
    table.create("id bigint, v string", "--key", "id")
    table.drop(pa.table({"id": range(20_010), "v": ["old"] * 20_010}))
    table.drop(pa.table({"id": range(4, 20_010)}), "delete")
    table.remount().drop("id,v\n1,new\n")
    table.drop("id\n2\n", "delete")
    deletes = pyiceberg_table(table.stored).inspect.delete_files()
    assert sorted(deletes["record_count"].to_pylist()) == [2, 20_006]
    table.remount().holds((0, "old"), (1, "new"), (3, "old"))
    table.run("compact")
    table.holds((0, "old"), (1, "new"), (3, "old"))
    assert len(pyiceberg_table(table.stored).inspect.delete_files()) == 0


def test_the_last_of_tied_rows_wins_before_and_after_compaction(table):
    table.create("id bigint, ts bigint, v string", *ORDERED)
    assert table.drop("id,ts,v\n1,5,a\n1,5,b\n1,5,c\n1,4,late\n2,5,a\n")["stale"] == 1
    table.drop("id,ts,v\n2,5,b\n")
    table.drop("id,ts,v\n2,5,c\n")
    table.holds((1, 5, "c"), (2, 5, "c"))
    table.run("compact")
    table.holds((1, 5, "c"), (2, 5, "c"))
    assert table.drop("id,ts,v\n1,5,d\n2,4,late\n") == {"updated": 1, "stale": 1}
    table.holds((1, 5, "d"), (2, 5, "c"))


def test_an_ordering_value_of_nan_refuses_the_file(table):
    table.create("id bigint, ts double", *ORDERED)
    with pytest.raises(subprocess.CalledProcessError):
        table.drop("id,ts\n1,1\n2,NaN\n")
    (reason,) = (table.mount / "t/rejected").glob("*.error")
    assert "line 3, column ts: the ordering value is NaN" in reason.read_text()


def test_a_partition_value_of_zero_keeps_its_sign(table):
    table.create("id bigint, f double", "--key", "id", "--partition-by", "f")
    table.drop("id,f\n1,-0.0\n2,0.0\n")
    assert [str(value) for value in table.read().sort_by("id")["f"].to_pylist()] == ["-0.0", "0.0"]


def test_a_delete_obeys_ordering_and_is_remembered(table):
    table.create("id bigint, ts bigint", *ORDERED, "--set", "tarnfs.grace=0s")
    table.drop("id,ts\n1,10\n2,10\n")
    assert table.drop("id,ts\n1,5\n", "delete") == {"stale": 1}
    assert table.drop("id,ts\n1,20\n3,20\n", "delete") == {"deleted": 1, "unmatched": 1}
    table.drop("id,ts\n4,10\n")
    table.run("compact")
    table.run("expire", "--older-than", "0s", "--retain-last", "1")
    assert table.remount().drop("id,ts\n1,15\n3,15\n") == {"stale": 2}
    table.holds((2, 10), (4, 10))
    # Without an ordering value a delete always applies, and is not remembered.
    assert table.drop("id\n2\n", "delete") == {"deleted": 1}
    assert table.drop("id,ts\n1,20\n2,1\n") == {"inserted": 2}
    table.holds((1, 20), (2, 1), (4, 10))


def test_a_delete_is_forgotten_after_the_retention_time(table):
    table.create("id bigint, ts bigint", *ORDERED).drop("id,ts\n1,20\n", "delete")
    assert table.drop("id,ts\n1,15\n") == {"stale": 1}
    table.run("alter", "set", "history.expire.max-snapshot-age-ms=1")
    wait_for(lambda: table.drop("id,ts\n1,15\n") == {"inserted": 1}, "the delete to expire")


def test_remembered_deletes_stay_in_few_files(table):
    table.create("id bigint, ts bigint", *ORDERED)
    for key in range(20):
        table.drop(f"id,ts\n{key},9\n", "delete")
    listed = json.loads(pyiceberg_table(table.stored).properties["tarnfs.remembered-deletes"])
    files = [table.stored / f"_tarnfs/deletes/{file['id']}.parquet" for file in listed["files"]]
    assert len(files) <= 4
    assert sorted(pq.read_table(files)["id"].to_pylist()) == list(range(20))
    assert table.drop([{"id": key, "ts": 8} for key in range(21)]) == {
        "stale": 20,
        "inserted": 1,
    }


def test_a_key_moves_through_partitions(table):
    table.create("id bigint, v string, p string", "--key", "id", "--partition-by", "p")
    table.drop("id,v,p\n1,kept,A\n2,other,A\n")
    table.drop("id,p\n1,B\n")
    table.drop("id,p\n1,C\n")
    table.holds((1, "kept", "C"), (2, "other", "A"))
    assert sorted(path.name for path in (table.mount / "t/current").iterdir()) == [
        "p=A",
        "p=C",
    ]


def test_composite_keys_that_look_alike_are_distinct(table):
    keys = [
        ("a,b", "c"),
        ("a", "b,c"),
        ("007", "x"),
        ("7", "x"),
        ("", "ab"),
        ("ab", ""),
    ]
    keys += [
        ("a\0", "b"),
        ("a", "\0b"),
        *((str(n % 250), str(n // 250)) for n in range(50_000)),
    ]
    a, b = zip(*keys, strict=True)
    table.create("a string, b string, v int", "--key", "a,b")
    assert table.drop(pa.table({"a": a, "b": b, "v": [0] * len(a)})) == {"inserted": len(a)}
    halves = pa.table({"a": a[::2], "b": b[::2], "v": [1] * len(a[::2])})
    assert table.remount().drop(halves) == {"updated": len(halves)}
    table.equals(pa.table({"a": a, "b": b, "v": [1 - n % 2 for n in range(len(a))]}))


def test_files_of_one_commit_set_different_columns_of_a_key(table):
    table.create("id bigint, x string, y string, z string", "--key", "id")
    table.drop("id,x,y,z\n1,x0,y0,z0\n2,x0,y0,z0\n")
    first = table.file("id,x\n1,x1\n3,x1\n")
    second = table.file([{"id": 1, "y": "y1"}, {"id": 2, "z": None}, {"id": 3, "y": "y1"}])
    table.run("put", first, second)
    assert len(table.history()) == 2
    table.holds((1, "x1", "y1", "z0"), (2, "x0", "y0", None), (3, "x1", "y1", None))


def test_an_update_ignores_ordering_and_inserts_nothing(table):
    table.create("id bigint, ts bigint, v string", *ORDERED).drop("id,ts,v\n1,9,a\n2,9,b\n")
    assert table.drop("id,v\n1,filled\n3,none\n", "update") == {
        "updated": 1,
        "unmatched": 1,
    }
    assert table.drop("id,ts\n2,1\n", "update") == {"updated": 1}
    table.holds((1, 9, "filled"), (2, 1, "b"))


def test_a_rollback_undoes_changes_and_deletes(table):
    table.create("id bigint, ts bigint", *ORDERED).drop("id,ts\n1,10\n2,10\n")
    table.drop("id,ts\n4,50\n", "delete")
    before = table.history()[-1]["id"]
    table.drop("id,ts\n1,50\n")
    table.drop("id,ts\n2,50\n3,50\n", "delete")
    table.run("rollback", before)
    counts = table.drop("id,ts\n1,20\n2,20\n3,20\n4,20\n")
    assert counts == {"updated": 2, "inserted": 1, "stale": 1}
    table.holds((1, 20), (2, 20), (3, 20))


def test_a_table_without_a_key_appends(table):
    table.create("v string, p int", "--partition-by", "p")
    for _ in range(2):
        assert table.drop("v,p\na,1\nb,2\na,1\n") == {"inserted": 3}
    table.holds(*[("a", 1), ("b", 2), ("a", 1)] * 2)
    table.run("put", "--overwrite", table.file("v,p\nc,1\n"))
    assert table.counts() == {"inserted": 1, "deleted": 4}
    table.holds(("b", 2), ("b", 2), ("c", 1))


def test_an_overwrite_replaces_partitions_in_files_of_an_older_partitioning(table):
    table.create("id bigint, ts bigint, p string", *ORDERED)
    table.drop("id,ts,p\n1,9,A\n2,9,A\n3,9,B\n4,9,B\n")
    table.run("alter", "partition-by", "p")
    table.drop("id,ts,p\n5,9,A\n6,9,C\n")
    table.run("put", "--overwrite", table.file("id,ts,p\n1,1,A\n3,1,A\n7,1,A\n"))
    assert table.counts() == {"inserted": 1, "updated": 2, "deleted": 2}
    table.holds((1, 1, "A"), (3, 1, "A"), (7, 1, "A"), (4, 9, "B"), (6, 9, "C"))


def test_keys_are_found_after_the_schema_and_the_partitioning_change(table):
    table.create("id int, ts int, p string, v float", *ORDERED, "--partition-by", "p")
    table.drop("id,ts,p,v\n1,5,A,1.5\n2,5,A,2.5\n3,5,B,3.5\n")
    table.drop("id,ts\n9,7\n", "delete")
    table.run("alter", "widen-column", "id", "bigint")
    table.run("alter", "widen-column", "ts", "bigint")
    table.run("alter", "rename-column", "v", "w")
    table.run("alter", "partition-by", "bucket(4,id)")
    table.run("alter", "set", "tarnfs.schema.auto-add=true")
    counts = table.drop(f"id,ts,note\n1,6,new\n2,4,late\n9,6,late\n{2**40},1,big\n")
    assert counts == {"updated": 1, "stale": 2, "inserted": 1}
    table.holds(
        (1, 6, "A", 1.5, "new"),
        (2, 5, "A", 2.5, None),
        (3, 5, "B", 3.5, None),
        (2**40, 1, None, None, "big"),
    )


INSTANTS = [
    datetime.datetime(1969, 12, 30, 23, 59, 59, 500_000, UTC),
    datetime.datetime(1970, 1, 1, tzinfo=UTC),
    datetime.datetime(2025, 1, 31, 23, 30, tzinfo=UTC),
]
SOURCES = {
    "timestamptz": (
        pa.array(INSTANTS),
        ["year(c)", "month(c)", "day(c)", "hour(c)", "c"],
    ),
    "date": (
        pa.array([instant.date() for instant in INSTANTS]),
        ["month(c)", "bucket(5,c)"],
    ),
    "bigint": (pa.array([-11, 0, 2**40]), ["bucket(5,c)", "truncate(10,c)"]),
    "string": (
        pa.array(["北京市", "", "a/b c"]),
        ["bucket(5,c)", "truncate(2,c)", "c"],
    ),
    "binary": (
        pa.array([b"\xff\x00\x01", b"", b"ab"]),
        ["bucket(5,c)", "truncate(2,c)"],
    ),
    "decimal(9,2)": (
        pa.array(map(decimal.Decimal, ["-1.28", "0.00", "10.65"]), pa.decimal128(9, 2)),
        ["bucket(5,c)", "truncate(50,c)", "c"],
    ),
}


@pytest.mark.parametrize("of", SOURCES)
def test_each_transform_puts_a_row_where_pyiceberg_looks_for_it(table, of):
    values, partitionings = SOURCES[of]
    data = pa.table({"id": range(4), "c": pa.concat_arrays([values, pa.nulls(1, values.type)])})
    table.create(f"id bigint, c {of}", "--key", "id")
    for partitioning in partitionings:
        table.run("alter", "partition-by", partitioning)
        table.drop(data)
        stored = pyiceberg_table(table.stored)
        transform = stored.spec().fields[0].transform
        expected = transform.transform(stored.schema().find_type("c"))
        for file in table.data_files():
            column = pq.ParquetFile(file.file_path.removeprefix("file://")).read()["c"]
            if pa.types.is_temporal(column.type):
                column = column.cast(pa.int32() if of == "date" else pa.int64())
            assert {expected(value) for value in column.to_pylist()} == {file.partition[0]}
        assert rows(table.read()) == rows(read_with_pyiceberg(table.stored)) == rows(data)


EXTREMES = {
    "boolean": [False, True],
    "int": [-5, 7],
    "double": [-0.5, 1e300],
    "decimal(12,2)": [decimal.Decimal("-1.29"), decimal.Decimal("700.00")],
    "decimal(38,4)": [decimal.Decimal("-1.2900"), decimal.Decimal("1" * 20 + ".0000")],
    "date": [datetime.date(1960, 1, 1), datetime.date(2025, 1, 15)],
    "time": [datetime.time(0, 0, 1), datetime.time(23, 59)],
    "timestamptz": INSTANTS[::2],
    "string": ["a" * 100, "北" * 100],
    "binary": [b"\x00" * 100, b"\xff" * 100],
    "uuid": [uuid.UUID(int=1), uuid.UUID(int=2**128 - 1)],
    "list<int>": [[1, None], []],
    "struct<a:double,b:string>": [{"a": 1.0, "b": None}, {"a": None, "b": "x"}],
}


def test_a_key_of_any_type_is_found_through_the_manifests_bounds(tarnfs, warehouse):
    for number, of in enumerate(EXTREMES):
        if of == "double" or "<" in of:
            continue
        stored, file = warehouse / f"t{number}", tarnfs.directory / "keys.parquet"
        tarnfs("create", stored, "--columns", f"k {of}, n int", "--key", "k,n")
        pq.write_table(pa.table({"k": EXTREMES[of], "n": [1, 1]}), file)
        tarnfs("put", stored, file)
        for end, key in enumerate(EXTREMES[of]):
            pq.write_table(pa.table({"k": [key], "n": [1]}), file)
            cache = tarnfs.directory / f"cache-{number}-{end}"
            report = json.loads(tarnfs("put", stored, file, "--json", "--cache-dir", cache))
            assert report["updated"] == 1, of


def test_every_type_is_kept_by_a_partial_update_and_has_usable_bounds(table):
    values = {f"c{n}": [*pair, None] for n, pair in enumerate(EXTREMES.values())}
    declared = ", ".join(f"c{n} {of}" for n, of in enumerate(EXTREMES))
    table.create(f"id bigint, v int, {declared}", "--key", "id")
    table.drop(pa.table({"id": [1, 2, 3], **values}))
    table.drop("id,v\n3,0\n1,0\n2,0\n")
    expected = pa.table({"id": [1, 2, 3], "v": [0] * 3, **values})
    assert rows(table.read()) == rows(read_with_pyiceberg(table.stored)) == rows(expected)
    # DuckDB gives Arrow a UUID as text.
    as_text = [row | {"c10": row["c10"] and str(row["c10"])} for row in expected.to_pylist()]
    assert rows(read_with_duckdb(table.stored)) == rows(as_text)
    stored, (file,) = pyiceberg_table(table.stored), table.data_files()
    physical = pq.ParquetFile(file.file_path.removeprefix("file://")).schema
    assert physical.column(physical.names.index("c10")).logical_type.type == "UUID"
    for name, (*pair, _) in list(values.items())[:-2]:
        field = stored.schema().find_field(name).field_id
        assert field in file.lower_bounds and file.null_value_counts[field] == 1
        for value in pair:
            assert len(list(stored.scan(row_filter=EqualTo(name, value)).plan_files())) == 1, name
    assert not list(stored.scan(row_filter=EqualTo("c1", 8)).plan_files())


def test_version_3_keeps_a_rows_id_through_updates_and_compaction(table):
    def lineage():
        scan = f"iceberg_scan({quoted(metadata_file(table.stored))})"
        query = f"SELECT id, _row_id, _last_updated_sequence_number FROM {scan}"
        return {key: tuple(rest) for key, *rest in connect("avro", "iceberg").sql(query).fetchall()}

    table.create("id bigint, v string", "--key", "id", "--format-version", "3")
    table.drop("id,v\n1,a\n2,b\n3,c\n4,d\n")
    first = lineage()
    table.drop("id,v\n2,B\n5,e\n")
    table.drop("id,v,_op\n2,BB,update\n3,,delete\n3,C,insert\n")
    table.holds((1, "a"), (2, "BB"), (3, "C"), (4, "d"), (5, "e"))
    assert list(table.stored.rglob("*.puffin"))
    later = lineage()
    assert (later[1], later[2]) == (first[1], (first[2][0], 3))
    assert len({row_id for row_id, _ in [*first.values(), later[3], later[5]]}) == 6
    table.run("compact")
    assert len(table.data_files()) == 1 and lineage() == later


def write_with_pyiceberg(table, batches, *more_fields):
    fields = [
        NestedField(1, "id", LongType(), required=True),
        NestedField(2, "ts", LongType()),
    ]
    schema = Schema(*fields, *more_fields, identifier_field_ids=[1])
    theirs = pyiceberg_writer.create(table.stored, schema)
    theirs.transaction().set_properties({"tarnfs.ordering": "ts"}).commit_transaction()
    for batch in batches:
        pyiceberg_writer.append(theirs, batch)
    table.remount()
    return theirs


def test_a_row_under_an_equality_delete_no_longer_holds_its_key(table):
    theirs = write_with_pyiceberg(table, [[{"id": key, "ts": 9} for key in (1, 2, 3)]])
    field = pa.field("id", pa.int64(), False, {"PARQUET:field_id": "1"})
    pyiceberg_writer.add_deletes(theirs, pa.table([[1, 2]], pa.schema([field])), [1])
    pyiceberg_writer.append(theirs, [{"id": 2, "ts": 3}])
    assert table.drop("id,ts\n1,5\n2,5\n3,5\n") == {
        "inserted": 1,
        "updated": 1,
        "stale": 1,
    }
    expected = rows([{"id": 1, "ts": 5}, {"id": 2, "ts": 5}, {"id": 3, "ts": 9}])
    assert rows(table.read()) == rows(read_with_duckdb(table.stored)) == expected


def test_remembered_deletes_outlive_every_snapshot_that_tarnfs_made(table):
    table.create("id bigint, ts bigint", *ORDERED, "--set", "tarnfs.grace=0s")
    table.run("alter", "set", "tarnfs.writers-take-turns=true")
    table.drop("id,ts\n1,20\n", "delete")
    pyiceberg_writer.append(pyiceberg_writer.load(table.stored), [{"id": 2, "ts": 1}])
    table.run("expire", "--older-than", "0s", "--retain-last", "1")
    assert len(table.history()) == 1
    assert table.drop("id,ts\n1,15\n2,15\n") == {"stale": 1, "updated": 1}


def test_an_upsert_replaces_both_rows_of_a_key_that_pyiceberg_left_twice(table):
    first = [
        {"id": 9, "ts": 1},
        {"id": 1, "ts": 7, "v": "newer"},
        {"id": 2, "ts": None},
    ]
    second = [{"id": 1, "ts": 3, "v": "older"}, {"id": 9, "ts": 1}, {"id": 5, "ts": 5}]
    write_with_pyiceberg(table, [first, second], NestedField(3, "v", StringType()))
    assert "id=1" in table.tarnfs.run("verify", table.stored).stderr
    assert table.drop("id,ts\n1,5\n1,8\n2,0\n") == {"stale": 1, "updated": 2}
    table.drop("id\n9\n", "delete")
    table.holds((1, 8, "newer"), (2, 0, None), (5, 5, None))
    table.run("verify")


def test_a_new_row_takes_write_defaults_and_needs_its_required_columns(table):
    needed = NestedField(3, "needed", StringType(), required=True)
    theirs = write_with_pyiceberg(table, [[{"id": 1, "ts": 0, "needed": "a"}]], needed)
    theirs.update_schema().add_column("n", IntegerType()).commit()
    theirs.update_schema().set_default_value("n", 42).commit()
    message = table.tarnfs.fails("put", table.stored, table.file("id,ts\n1,1\n2,1\n"))
    assert "line 3" in message and "required column needed" in message
    table.drop([{"id": 1, "ts": 1}, {"id": 2, "ts": 1, "needed": "b"}])
    table.holds((1, 1, "a", None), (2, 1, "b", 42))


def test_a_drop_larger_than_memory_and_the_cache_spills_and_commits(table):
    table.flags += ["--memory-limit", "64MiB", "--cache-size", "1MiB"]
    table.create("id bigint, p int, v string", "--key", "id", "--partition-by", "p")
    ids = pa.array(random.Random(1).sample(range(150_000), 150_000))
    text = pc.binary_repeat(ids.cast(pa.string()), 8)
    table.drop(pa.table({"id": ids, "p": pc.bit_wise_and(ids, 127), "v": text}))
    assert table.mount.metric("write_spills_total") > 2
    assert len(table.data_files()) == 128
    assert table.drop(pa.table({"id": ids[::50], "p": [-1] * 3_000})) == {"updated": 3_000}
    stored = read_with_duckdb(table.stored).sort_by("id")
    assert stored["v"].to_pylist() == [str(key) * 8 for key in range(150_000)]
    assert pc.sum(pc.equal(stored["p"], -1)).as_py() == 3_000


def test_a_lookup_builds_the_index_of_only_the_files_whose_bounds_hold_a_key(table):
    table.create("id string, v int", "--key", "id")
    for letter in "abc":
        table.drop([{"id": letter * 80 + str(n), "v": 0} for n in range(3)])
    assert table.mount.metric("index_segments_built_total") == 0
    assert table.remount().drop([{"id": "b" * 80 + "2", "v": 1}]) == {"updated": 1}
    assert table.mount.metric("index_segments_built_total") == 1


@pytest.mark.parametrize("through", ["a mount", "a command"])
def test_the_first_drop_with_no_index_reads_the_keys_and_the_index_follows(table, through):
    def upsert(ts):
        """Two rows win, one is late, one is new, and one has a key that was deleted."""
        ids = [3, 199_999, 140_000, 200_000 + ts, 7]
        rows = pa.table({"id": ids, "ts": [ts, ts, 1, ts, ts], "v": [f"v{ts}"] * 5})
        if through == "a mount":
            return table.drop(rows)
        table.run("put", table.file(rows), "--cache-dir", cache)
        return table.counts()

    def has_segment():
        return any(entry.stat().st_size > 500_000 for entry in (cache / "entries").iterdir())

    ids = range(200_000)
    table.create("id bigint, ts bigint, v string", *ORDERED)
    table.drop(pa.table({"id": ids, "ts": [5] * len(ids), "v": ["old"] * len(ids)}))
    table.drop("id\n7\n", "delete")
    table.remount()
    cache = table.tarnfs.directory / "cache"
    assert upsert(6) == {"updated": 2, "stale": 1, "inserted": 2}
    if through == "a mount":
        wait_for(lambda: table.mount.metric("index_segments_built_total") == 1, "the index")
    else:
        assert not has_segment()
    assert upsert(7) == {"updated": 3, "stale": 1, "inserted": 1}
    if through == "a command":
        assert has_segment()
    stored = read_with_duckdb(table.stored)
    assert len(stored) == 200_002
    changed = stored.filter(pc.field("v") != "old").sort_by("id")
    assert changed["id"].to_pylist() == [3, 7, 199_999, 200_006, 200_007]
