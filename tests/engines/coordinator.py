"""Trino and Presto: one node that is its own coordinator, and a client for both."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.install import installed
from engines.process import free_port, java, require_loopback_only, running, write_properties

MAIN = {"trino": "io.trino.server.TrinoServer", "presto": "com.facebook.presto.server.PrestoServer"}


class QueryError(Exception):
    pass


@dataclass
class Coordinator:
    engine: str
    url: str

    def query(self, sql: str, session: str = "") -> list[tuple[Any, ...]]:
        """Runs one statement in the catalog `hive`."""
        settings = {"User": "test", "Catalog": "hive", "Time-Zone": "UTC", "Session": session}
        headers = {f"X-{self.engine.title()}-{k}": v for k, v in settings.items() if v}
        headers["X-Trino-Client-Capabilities"] = "PARAMETRIC_DATETIME"
        request = urllib.request.Request(f"{self.url}/v1/statement", sql.encode(), headers)
        rows: list[tuple[Any, ...]] = []
        while True:
            with urllib.request.urlopen(request, timeout=300) as response:
                page = json.load(response)
            if "error" in page:
                raise QueryError(f"{page['error']['message']}\nin: {sql}")
            rows += map(tuple, page.get("data", []))
            if "nextUri" not in page:
                return rows
            request = urllib.request.Request(page["nextUri"], headers=headers)

    def has_worker(self) -> bool:
        try:
            return bool(self.query("SELECT * FROM system.runtime.nodes"))
        except (OSError, QueryError):
            return False


def catalogs(engine: str, metastore: str) -> dict[str, dict[str, str]]:
    """Each catalog's settings. A connector's name is also its plugin's directory."""
    shared = {"hive.metastore.uri": metastore}
    if engine == "presto":
        by_name = {"hive.parquet.use-column-names": "true", "hive.allow-drop-table": "true"}
        return {"hive": {"connector.name": "hive-hadoop2", **shared, **by_name}}
    return {
        "hive": {"connector.name": "hive", "hive.security": "allow-all", **shared},
        "iceberg": {"connector.name": "iceberg", **shared},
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
