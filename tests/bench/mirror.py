"""A change stream of 20 tables, beside Flink's Iceberg upsert sink."""

import json
import random
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engines import flink
from harness.product import wait_for
from harness.readers import metadata_file

from bench.rig import Figure, Rig, check_same, run, timed, timed_alone, views

TABLES = [f"orders{number}" for number in range(20)]
COLUMNS = "id bigint, customer int, amount decimal(12,2), status varchar(9), note varchar(60)"
PEER = "Flink's Iceberg sink"
DECIMAL = {
    "type": "bytes",
    "name": "org.apache.kafka.connect.data.Decimal",
    "parameters": {"scale": "2", "connect.decimal.precision": "12"},
}
ROW = {"id": "int64", "customer": "int32", "amount": DECIMAL, "status": "string", "note": "string"}
SOURCE = {
    **dict.fromkeys(["version", "connector", "name", "snapshot", "db", "table", "file"], "string"),
    **dict.fromkeys(["ts_ms", "server_id", "pos", "row"], "int64"),
}


def struct(name: str, members: dict[str, Any]) -> dict[str, Any]:
    types = (of if isinstance(of, dict) else {"type": of} for of in members.values())
    fields = [of | {"optional": True, "field": it} for it, of in zip(members, types, strict=True)]
    return {"type": "struct", "fields": fields, "optional": True, "name": name}


class Stream:
    """Debezium's events for MySQL, with their schemas. Flink cannot read decimals in base64, so
    they are numbers. Six events in ten insert, three update and one deletes."""

    def __init__(self) -> None:
        self.chance, self.position = random.Random(18), 0
        self.live: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
        self.schemas = {name: json.dumps(self._schema(name)) for name in TABLES}

    def _schema(self, table: str) -> dict[str, Any]:
        row, source = struct(f"db.shop.{table}.Value", ROW), struct("Source", SOURCE)
        members = {"before": row, "after": row, "source": source, "op": "string", "ts_ms": "int64"}
        return struct(f"db.shop.{table}.Envelope", members)

    def event(self, table: str) -> str:
        live, draw = self.live[table], self.chance.random()
        self.position += 1
        before = after = None
        if live and draw < 0.4:
            place = self.chance.randrange(len(live))
            before, live[place] = live[place], live[-1]
            live.pop()
        if not before or draw < 0.3:
            after = {
                "id": before["id"] if before else self.position,
                "customer": self.chance.randrange(100_000),
                "amount": self.chance.randrange(10**7) / 100,
                "status": self.chance.choice(["new", "paid", "shipped"]),
                "note": self.chance.randbytes(20).hex(),
            }
            live.append(after)
        now = 1_736_937_000_000 + self.position
        source = {"version": "3.4.1.Final", "connector": "mysql", "name": "db", "snapshot": "false"}
        source |= {"db": "shop", "table": table, "file": "binlog.000001"}
        place_in_log = {"ts_ms": now, "server_id": 1, "pos": self.position * 300, "row": 0}
        operation = "u" if before and after else "c" if after else "d"
        payload = {"before": before, "after": after, "source": source | place_in_log}
        text = json.dumps(payload | {"op": operation, "ts_ms": now})
        return f'{{"schema":{self.schemas[table]},"payload":{text}}}\n'

    def write(self, events: int, whole: Path, by_table: Path) -> None:
        """Flink gets a file for each table, which spares it the routing."""
        parts = {name: (by_table / name / f".{self.position}") for name in TABLES}
        for part in parts.values():
            part.parent.mkdir(parents=True, exist_ok=True)
        files = {name: part.open("w") for name, part in parts.items()}
        with whole.open("w") as everything:
            for number in range(events):
                table = TABLES[number % len(TABLES)]
                everything.write(event := self.event(table))
                files[table].write(event)
        for name, part in parts.items():
            files[name].close()
            part.rename(part.with_name(f"{part.name[1:]}.json"))


def flink_job(warehouse: Path, files: Path, name: str, source_options: str = "") -> list[str]:
    """The last statement is the job itself."""
    keyed = f"({COLUMNS}, PRIMARY KEY (id) NOT ENFORCED)"
    statements = [
        f"CREATE CATALOG {name} WITH ('type' = 'iceberg', 'catalog-type' = 'hadoop',"
        f" 'warehouse' = 'file://{warehouse}')",
        f"CREATE DATABASE {name}.ods",
    ]
    for table in TABLES:
        statements += [
            f"CREATE TABLE {name}_{table} {keyed} WITH ('connector' = 'filesystem',"
            f" 'path' = 'file://{files / table}', 'format' = 'debezium-json',"
            f" 'debezium-json.schema-include' = 'true'{source_options})",
            f"CREATE TABLE {name}.ods.{table} {keyed}"
            " WITH ('format-version' = '2', 'write.upsert.enabled' = 'true')",
        ]
    inserts = "".join(f"INSERT INTO {name}.ods.{it} SELECT * FROM {name}_{it};" for it in TABLES)
    return [*statements, f"EXECUTE STATEMENT SET BEGIN {inserts} END"]


def new_mirror(rig: Rig) -> tuple[Path, Path]:
    """A warehouse of empty tables, and a configuration that routes to them."""
    warehouse, config = rig.new_path(), rig.new_path(".toml")
    config.write_text('[[route]]\nfrom = "shop.*"\nto = "ods/{table}"\n')
    schema = "".join(f"CREATE TABLE `{it}` ({COLUMNS}, PRIMARY KEY (id));" for it in TABLES)
    flags = ["--ordering=source-position", "--set=tarnfs.schema.auto-add=true"]
    rig.tarnfs("create", warehouse / "ods", "--ddl=-", *flags, stdin=schema)
    return warehouse, config


def totals(rig: Rig, warehouse: Path) -> list[object]:
    row = "id, customer, amount, status, note"
    with rig.mount(warehouse) as mount:
        tables = (views(mount / f"ods/{it}/current") for it in TABLES)
        return [
            rig.sql.sql(f"SELECT count(*), sum(hash({row})) FROM {it}").fetchone() for it in tables
        ]


def mirror_rate(rig: Rig) -> Iterator[Figure]:
    """Flink's first job warms its JVM, and is not timed."""
    events, whole, by_table = int(500_000 * rig.scale), rig.new_path(".json"), rig.new_path()
    Stream().write(events, whole, by_table)
    theirs = [rig.new_path() for _ in range(2)]
    jobs = (it for n, lake in enumerate(theirs) for it in flink_job(lake, by_table, f"lake{n}"))
    settings = ["execution.checkpointing.interval=30s", "table.exec.sink.upsert-materialize=NONE"]
    output = subprocess.check_output(
        flink.command(rig.new_path(), "FlinkSql", *settings, *jobs, is_tuned=True), text=True
    )
    # At scale 10 these files take 12 GB, and the mount needs as much again for its spool.
    shutil.rmtree(by_table)
    their_seconds, seconds = int(re.findall(r"took (\d+) ms", output)[-1]) / 1000, []
    for _ in range(rig.runs):
        warehouse, config = new_mirror(rig)
        with rig.mount(warehouse, "--config", config) as mount:
            seconds.append(timed_alone(run, "cp", whole, mount / "_inbox"))
    check_same(totals(rig, warehouse), totals(rig, theirs[-1]))
    ours = statistics.median(seconds)
    work = f"{events:,} Debezium events into 20 tables: {events / ours:,.0f} a second"
    yield Figure(work, ours, f"{PEER}: {events / their_seconds:,.0f}", their_seconds, 0.33)


def mirror_delay(rig: Rig) -> Iterator[Figure]:
    """From a file with an event for each table until all 20 are committed. Flink looks for files
    ten times a second, and takes a checkpoint every second."""
    stream, by_table, lake = Stream(), rig.new_path(), rig.new_path()
    stream.write(len(TABLES), first := rig.new_path(".json"), by_table)
    job = flink_job(lake, by_table, "lake", ", 'source.monitor-interval' = '100ms'")
    settings = ["execution.checkpointing.interval=1s", "table.exec.sink.upsert-materialize=NONE"]
    files, theirs = [first], []

    def has_commits(count: int) -> bool:
        def commits(table: Path) -> int:
            snapshots = json.loads(Path(metadata_file(table)).read_text())["snapshots"]
            return sum("added-files-size" in it["summary"] for it in snapshots)

        tables = [lake / "ods" / it for it in TABLES]
        return all(
            (it / "metadata/version-hint.text").exists() and commits(it) >= count for it in tables
        )

    command = flink.command(rig.new_path(), "FlinkSql", *settings, *job, is_tuned=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
        try:
            for count in range(1, 4 * rig.runs + 1):
                theirs.append(timed(wait_for, lambda n=count: has_commits(n), "Flink", 600))
                time.sleep(stream.chance.random())
                files.append(rig.new_path(".json"))
                stream.write(len(TABLES), files[-1], by_table)
            wait_for(lambda: has_commits(len(files)), "Flink", 600)
        finally:
            running.kill()
    warehouse, config = new_mirror(rig)
    with rig.mount(warehouse, "--config", config) as mount:
        seconds = [timed(run, "cp", file, mount / "_inbox") for file in files]
    check_same(totals(rig, warehouse), totals(rig, lake))
    ours, their_seconds = (statistics.median(it[rig.runs :]) for it in (seconds, theirs))
    yield Figure(
        "From an event in each of 20 tables to their rows", ours, PEER, their_seconds, None
    )


WORKLOADS = [mirror_rate, mirror_delay]
