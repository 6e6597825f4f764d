"""Mirrors a real PostgreSQL, MySQL and MariaDB: their DDL, their dumps and their change streams."""

import errno
import importlib
import json
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.product import wait_for
from harness.readers import connect, rows

from engines import databases, streaming
from engines.install import installed
from engines.shop import SHARDS, TABLES, Shop

FORMATS = ["iceberg", "hudi", "delta"]
OWN_TABLES = ["customers", "orders", "items", "kinds"]
SCRIPT = Path(__file__).parents[2] / "scripts/kafka-to-table"
ROUTES = """
[[route]]
from = "shop.visits_*"
to = "ods/visits"
create = true
format = "{0}"

[[route]]
from = "shop.*"
to = "ods/{{table}}"
create = true
format = "{0}"
"""


@contextmanager
def shop_in(server, home):
    if server == "postgresql":
        tools = max(Path("/usr/lib/postgresql").glob("*/lib/wal2json.so")).parents[1] / "bin"
        with databases.postgresql(home, tools) as database:
            yield Shop(database, tools, [f"{tools}/pg_dump", database.client[-1]])
    else:
        with getattr(databases, server)(home) as database:
            client, *options = database.client
            dumper = "mariadb-dump" if server == "mariadb" else f"{client}dump"
            yield Shop(database, None, [dumper, *options, "shop"])


def create(tarnfs, schema, table_format):
    (tarnfs.directory / "schema.sql").write_bytes(schema)
    (tarnfs.directory / "tarnfs.toml").write_text(ROUTES.format(table_format))
    flags = ["--ordering=source-position", "--set=tarnfs.schema.auto-add=true"]
    made = tarnfs(
        "create", "wh/ods", "--ddl=schema.sql", f"--format={table_format}", "--json", *flags
    )
    return {it["name"]: it["key"] for it in json.loads(made)["created"]}


def mount(tarnfs):
    return tarnfs.mount("wh", "--config=tarnfs.toml", at=tarnfs.directory / "mnt")


def load(mounted, dump, tables=OWN_TABLES):
    for name in tables:
        shutil.copyfile(dump / f"{name}.txt", mounted / f"ods/{name}/inbox/dump/{name}.txt")


def check(shop, mounted, tables):
    for name in tables:
        # Given a path, pyarrow opens it twice, and a compaction may come between.
        file = (mounted / f"ods/{name}/current.parquet").read_bytes()
        stored = pq.read_table(pa.BufferReader(file))
        stored = stored.drop_columns("_source_position")
        assert rows(stored) == shop.rows(SHARDS if name == "visits" else [name], stored.schema), (
            name
        )


@pytest.mark.parametrize("server", ["postgresql", "mysql", "mariadb"])
def test_the_schema_and_the_dump_load_unedited(tarnfs, tmp_path, server):
    with shop_in(server, tmp_path / "server") as shop:
        shop.create()
        shop.trade(60)
        shop.dump(dump := tmp_path / "server/dump")
        for table_format in FORMATS:
            keys = create(tarnfs, shop.schema(), table_format)
            assert keys == {name: ["id"] for name in TABLES} | {"items": ["order_id", "line"]}
            load(mounted := mount(tarnfs), dump, TABLES)
            check(shop, mounted, TABLES)
            mounted.unmount()
            shutil.rmtree(tmp_path / "wh")
        homeless = "numeric, b interval" if shop.tools else "decimal(65,30), b point"
        shop.database.run(f"CREATE TABLE shop.odd (id int PRIMARY KEY, a {homeless})")
        (tmp_path / "schema.sql").write_bytes(shop.schema())
    refusal = tarnfs.fails("create", "wh/ods", "--ddl=schema.sql")
    assert all(f"odd.{it}" in refusal for it in f"a {homeless}".split(", "))
    assert not (tmp_path / "wh").exists()


class Wal2json:
    def __init__(self, shop, version):
        self.run, self.version = shop.database.run, version
        self.run("SELECT pg_create_logical_replication_slot('mirror', 'wal2json')")

    def news(self):
        options = f"'format-version', '{self.version}', 'include-lsn', '1', 'include-pk', '1'"
        query = f"SELECT data FROM pg_logical_slot_get_changes('mirror', NULL, NULL, {options})"
        return self.run(query).encode().splitlines(keepends=True)


class Debezium:
    """Sends a whole database, with the marks of its transactions, to one topic of one partition."""

    def __init__(self, shop, home, stack):
        self.shop, self.marks = shop, 0
        self.brokers = stack.enter_context(streaming.broker(home / "kafka"))
        shop.database.run("CREATE TABLE shop.marks (id int PRIMARY KEY)")
        if shop.tools:
            shop.database.run("CREATE PUBLICATION dbz_publication FOR ALL TABLES")
            settings = streaming.postgresql_connector(shop.database, "mirror")
        else:
            settings = streaming.mysql_connector(shop.database, home / "history")
        settings |= {
            "snapshot.mode": "no_data",
            "skipped.operations": "none",
            "value.converter": "org.apache.kafka.connect.json.JsonConverter",
            "value.converter.replace.null.with.default": "false",
            "provide.transaction.metadata": "true",
            "topic.creation.default.partitions": 1,
            "topic.creation.default.replication.factor": 1,
            "transforms": "one",
            "transforms.one.type": "org.apache.kafka.connect.transforms.RegexRouter",
            "transforms.one.regex": ".*",
            "transforms.one.replacement": "shop",
        }
        stack.enter_context(streaming.debezium(home / "connect", self.brokers, source=settings))
        sys.path.append(str(installed("kafka-client")))
        kafka = importlib.import_module("confluent_kafka")
        client = {"bootstrap.servers": self.brokers, "group.id": "test"}
        self.consumer = kafka.Consumer(client | {"topic.metadata.refresh.interval.ms": 500})
        stack.callback(self.consumer.close)
        self.consumer.assign([kafka.TopicPartition("shop", 0, 0)])

    def news(self):
        """The messages up to the end of a transaction that marks the present."""
        self.marks += 1
        self.shop.database.run(f"INSERT INTO shop.marks VALUES ({self.marks})")
        lines, deadline = [], time.monotonic() + 300
        while not (len(lines) > 1 and b'"table":"marks"' in lines[-2] and b'"END"' in lines[-1]):
            assert time.monotonic() < deadline
            if (it := self.consumer.poll(1)) is not None and not it.error() and it.value():
                lines.append(b'{"key":%s,"value":%s}\n' % (it.key() or b"null", it.value()))
        return lines


@pytest.fixture(params=["wal2json-1", "wal2json-2", "debezium-postgresql", "debezium-mysql"])
def source(request, tmp_path):
    """A shop, its schema and first dump, and the stream of all that has happened since."""
    producer, kind = request.param.split("-")
    with ExitStack() as stack:
        server = "mysql" if kind == "mysql" else "postgresql"
        shop = stack.enter_context(shop_in(server, tmp_path / "server"))
        shop.create()
        schema = shop.schema()
        shop.trade(30)
        shop.database.run("".join(f"DELETE FROM shop.{it};" for it in SHARDS))
        stream = Wal2json(shop, kind) if producer == "wal2json" else Debezium(shop, tmp_path, stack)
        shop.dump(dump := tmp_path / "server/dump")
        yield shop, schema, dump, stream


def disagreements(mounted):
    """The orders whose total is not the sum of their items, or None while the mount is down."""
    try:
        pinned = (mounted / "_synced").resolve(strict=True) / "ods"
        orders, items = (
            pa.concat_tables(map(pq.read_table, (pinned / it).iterdir()))
            for it in ("orders", "items")
        )
    except OSError:
        return None
    duckdb = connect()
    duckdb.register("orders", orders)
    duckdb.register("items", items)
    return duckdb.sql("""
        FROM orders
        FULL JOIN (SELECT order_id AS id, sum(amount) AS sum FROM items GROUP BY 1) USING (id)
        WHERE total IS DISTINCT FROM sum""").fetchall()


@contextmanager
def reading_synced(mounted):
    """Reads orders and items together, again and again, and checks that they always agreed."""
    stop, seen = threading.Event(), []

    def read():
        while not stop.wait(0.01):
            seen.append(disagreements(mounted))

    (reader := threading.Thread(target=read)).start()
    try:
        yield
        wait_for(lambda: seen.count([]) >= 10 or any(seen), "ten reads")
    finally:
        stop.set()
        reader.join()
    assert [it for it in seen if it] == []

    print(f"{seen.count([])} reads through _synced agreed")


def replay_with_kills(tarnfs, mounted, lines, dump, chance):
    """Sends a stream in random pieces. Now and then it goes back, or kills the mount."""

    # A change of key in PostgreSQL needs its delete in the same drop.
    def is_half(at):
        return b'"op":"d"' in lines[at - 1] and b'"op":"c"' in lines[at]

    sent, kills, took = 0, 0, 1.0
    while sent < len(lines):
        end = min(len(lines), sent + chance.randrange(1, len(lines) // 30))
        end += end < len(lines) and is_half(end)
        killer = threading.Timer(chance.random() * took, mounted.kill)
        if is_killed := chance.random() < 0.3:
            killer.start()
        started = time.monotonic()
        with suppress(*[OSError] * is_killed):
            (mounted / "_inbox/changes.jsonl").write_bytes(b"".join(lines[sent:end]))
            sent, took = end, time.monotonic() - started
        if is_killed:
            killer.join()
            mounted, kills = mount(tarnfs), kills + 1
        elif chance.random() < 0.2:
            sent = chance.randrange(max(0, sent - len(lines) // 16), sent + 1)
            load(mounted, dump)
    assert kills > 0
    return mounted


def test_a_stream_keeps_every_table_equal_to_its_source(tarnfs, source, tmp_path):
    shop, schema, dump, stream = source
    shop.trade(100)
    shop.add_kinds(20)
    shop.database.run("""
        ALTER TABLE shop.customers ADD COLUMN email varchar(40);
        UPDATE shop.customers SET email = concat(id, '@example.invalid') WHERE id < 6;
        CREATE TABLE shop.refunds (id int PRIMARY KEY, amount decimal(7,2), day date);
        INSERT INTO shop.refunds VALUES (1, 2.50, '2025-01-15'), (2, NULL, NULL);""")
    retype = "ALTER COLUMN {} TYPE {}" if shop.tools else "MODIFY {} {}"
    shop.database.run(f"""
        ALTER TABLE shop.customers {retype.format("visits", "bigint")};
        UPDATE shop.customers SET visits = visits + 5000000000 WHERE id > 3;
        DROP VIEW shop.large;
        ALTER TABLE shop.orders {retype.format("total", "decimal(12,4)")};
        BEGIN;
        INSERT INTO shop.orders VALUES (99, 0.0001, 1, 'tiny');
        DELETE FROM shop.orders WHERE id = 99;
        COMMIT;""")
    shop.trade(60)
    lines = stream.news()
    shop.database.run(f"""
        ALTER TABLE shop.orders {retype.format("qty", "varchar(10)")};
        UPDATE shop.orders SET qty = '007' WHERE id < 20;""")
    retyped = b"".join(stream.news())

    for table_format in FORMATS:
        create(tarnfs, schema, table_format)
        load(mounted := mount(tarnfs), dump)
        with reading_synced(mounted):
            mounted = replay_with_kills(tarnfs, mounted, lines, dump, random.Random(table_format))

        for rejected in (mounted / "_rejected").iterdir():
            rejected.unlink(missing_ok=True)
        with pytest.raises(OSError) as failure:
            (mounted / "_inbox/text.jsonl").write_bytes(retyped)
        assert failure.value.errno == errno.EINVAL
        (command,) = re.findall("run `(.*?)`", (mounted / "_rejected/text.jsonl.error").read_text())
        tarnfs.sh(f"{command}; mv mnt/_rejected/text.jsonl mnt/_inbox/")
        header = (
            (mounted / "ods/orders/current.csv").read_text(encoding="utf-8-sig").splitlines()[0]
        )
        assert header == "id,total,qty,status,_source_position"

        (mounted / "_inbox/again.jsonl").write_bytes(b"".join(lines[len(lines) // 3 :]))
        load(mounted, dump)
        check(shop, mounted, [*OWN_TABLES, "visits", "refunds"])
        check_diff(mounted / "ods/orders")
        mounted.unmount()
        for name in ("orders", "customers", "visits"):
            tarnfs("verify", f"wh/ods/{name}")
        for directory in ("wh", "state"):
            shutil.rmtree(tmp_path / directory)


def check_diff(orders):
    """One sum explains the change in the total since the first dump, across two changes of type."""
    first, *_, last = (
        json.loads(it)["time"]
        for it in (orders / "history.jsonl").read_text().splitlines()
        if '"sources"' in it
    )
    amount = "CASE WHEN _op IN ('delete', '-U') THEN -total ELSE total END"
    explained, moved = (
        connect()
        .sql(f"""
        SELECT (SELECT sum({amount}) FROM read_csv(
                '{orders}/diff/{first}..{last}.csv', types = {{'total': 'decimal(12,4)'}})),
            (SELECT sum(total) FROM '{orders}/as-of/{last}.parquet')
            - (SELECT sum(total) FROM '{orders}/as-of/{first}.parquet')
        """)
        .fetchone()
    )
    assert explained == moved != 0


@pytest.mark.parametrize("source", ["debezium-postgresql"], indirect=True)
def test_kafka_feeds_the_inbox_and_the_warehouse(tarnfs, source):
    shop, schema, dump, stream = source
    create(tarnfs, schema, "iceberg")
    load(mounted := mount(tarnfs), dump)
    environment = tarnfs.env | {"PYTHONPATH": str(installed("kafka-client"))}
    # The first message makes the topic.
    stream.news()
    with reading_synced(mounted):
        for target in (["mnt/_inbox"], ["wh", "--routes=tarnfs.toml"]):
            command = [
                sys.executable,
                SCRIPT,
                stream.brokers,
                "shop",
                *target,
                "--messages=50",
                "--seconds=0.5",
            ]
            with subprocess.Popen(command, env=environment, cwd=tarnfs.directory) as feed:
                try:
                    shop.trade(60)
                    stream.news()

                    def has_the_mark(feed=feed):
                        assert feed.poll() is None
                        marks = list((mounted / "_synced/ods/marks").glob("*.parquet"))
                        return sum(pq.read_table(it).num_rows for it in marks) == stream.marks

                    wait_for(has_the_mark, "the last transaction", 300)
                finally:
                    feed.terminate()
            check(shop, mounted, [*OWN_TABLES, "visits"])
