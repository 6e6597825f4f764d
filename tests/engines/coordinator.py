"""Trino and Presto: one node that is its own coordinator, and a client for both."""

import base64
import json
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
from harness.product import wait_for
from harness.readers import rows

from engines.install import installed
from engines.orders import statements
from engines.process import free_port, java, require_loopback_only, running, write_properties

MAIN = {"trino": "io.trino.server.TrinoServer", "presto": "com.facebook.presto.server.PrestoServer"}


class QueryError(Exception):
    pass


class NoWorkerError(QueryError):
    """The statement did not start, because the scheduler knows of no node with its catalog."""


@dataclass
class Coordinator:
    engine: str
    url: str
    # How many rows the last statement took from its tables.
    rows_read: int = 0

    def query(self, sql: str, session: str = "") -> list[tuple[Any, ...]]:
        """Runs one statement in the catalog `hive`.

        The scheduler learns of its own node some seconds after the server has started, and can lose
        sight of it again on a busy machine.
        """

        def attempt() -> list[list[tuple[Any, ...]]]:
            with suppress(NoWorkerError):
                return [self._send(sql, session)]
            return []

        return wait_for(attempt, f"{self.engine} to have a worker", seconds=120)[0]

    def _send(self, sql: str, session: str) -> list[tuple[Any, ...]]:
        settings = {"User": "test", "Catalog": "hive", "Time-Zone": "UTC", "Session": session}
        headers = {f"X-{self.engine.title()}-{k}": v for k, v in settings.items() if v}
        headers["X-Trino-Client-Capabilities"] = "PARAMETRIC_DATETIME"
        request = urllib.request.Request(f"{self.url}/v1/statement", sql.encode(), headers)
        found: list[tuple[Any, ...]] = []
        while True:
            with urllib.request.urlopen(request, timeout=300) as response:
                page = json.load(response)
            if "error" in page:
                has_none = page["error"]["errorName"] == "NO_NODES_AVAILABLE"
                failure = NoWorkerError if has_none else QueryError
                raise failure(f"{page['error']['message']}\nin: {sql}")
            found += map(tuple, page.get("data", []))
            if "nextUri" not in page:
                self.rows_read = page["stats"]["processedRows"]
                return found
            request = urllib.request.Request(page["nextUri"], headers=headers)

    def run(self, script: str) -> None:
        for statement in statements(script):
            self.query(statement)

    def read(self, table: str, schema: pa.Schema) -> Counter[Any]:
        """The columns of `schema`, as the values that Arrow would give."""
        columns = ", ".join('"' + name.replace('"', '""') + '"' for name in schema.names)
        exact = "hive.timestamp_precision=MICROSECONDS" if self.engine == "trino" else ""
        found = self.query(f"SELECT {columns} FROM {table}", exact)
        return rows(decode(row, pa.struct(schema)) for row in found)

    def has_worker(self) -> bool:
        try:
            return bool(self.query("SELECT * FROM system.runtime.nodes"))
        except (OSError, QueryError):
            return False


def decode(value: Any, of: pa.DataType) -> Any:
    """A value from the client protocol's JSON."""
    if value is None:
        return None
    if pa.types.is_nested(of) and isinstance(value, str):
        value = json.loads(value)
    if pa.types.is_struct(of):
        items = value.values() if isinstance(value, dict) else value
        return {f.name: decode(item, f.type) for f, item in zip(of, items, strict=True)}
    if pa.types.is_map(of):
        return {decode(k, of.key_type): decode(v, of.item_type) for k, v in value.items()}
    if pa.types.is_nested(of):
        return [decode(item, of.value_type) for item in value]
    if pa.types.is_binary(of) or pa.types.is_fixed_size_binary(of):
        return base64.b64decode(value)
    if pa.types.is_timestamp(of):
        return datetime.fromisoformat(value.removesuffix(" UTC"))
    return pa.scalar(value).cast(of).as_py()


def catalogs(engine: str, metastore: str) -> dict[str, dict[str, str]]:
    """Each catalog's settings. A connector's name is also its plugin's directory."""
    shared = {"hive.metastore.uri": metastore}
    if engine == "presto":
        by_name = {"hive.parquet.use-column-names": "true", "hive.allow-drop-table": "true"}
        return {"hive": {"connector.name": "hive-hadoop2", **shared, **by_name}}
    return {
        "hive": {"connector.name": "hive", "hive.security": "allow-all", **shared},
        "iceberg": {"connector.name": "iceberg", **shared},
        "hudi": {"connector.name": "hudi", **shared},
    }


@contextmanager
def coordinator(engine: str, home: Path, metastore: str) -> Iterator[Coordinator]:
    require_loopback_only()
    prefix = installed(engine)
    package = prefix / f"opt/{engine}-server"
    port = free_port()
    node = Coordinator(engine, f"http://127.0.0.1:{port}")
    (home / "plugin").mkdir(parents=True)
    for name, settings in catalogs(engine, metastore).items():
        write_properties(home / f"etc/catalog/{name}.properties", settings)
        plugin = f"plugin/{settings['connector.name']}"
        (home / plugin).symlink_to(package / plugin)
    configuration = {
        "coordinator": "true",
        "node-scheduler.include-coordinator": "true",
        "node.environment": "test",
        "node.id": "only",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "http-server.http.port": port,
        "discovery.uri": node.url,
        "plugin.dir": home / "plugin",
        "task.concurrency": 2,
        **({"discovery-server.enabled": "true"} if engine == "presto" else {}),
    }
    flags = [
        "-Xmx3g",
        "-XX:ReservedCodeCacheSize=256m",
        "-Duser.timezone=UTC",
        "-Djdk.attach.allowAttachSelf=true",
        f"-Dconfig={write_properties(home / 'etc/config.properties', configuration)}",
    ]
    command = java([package / "lib"], *flags, MAIN[engine], program=prefix / "bin/java")
    with running(engine, command, home) as server:
        server.wait_until(lambda: "SERVER STARTED" in server.log.read_text() and node.has_worker())
        yield node
