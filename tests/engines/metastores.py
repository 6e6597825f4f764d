"""The metastore of each Hive release, and a client for it that Thrift generated from Hive's IDL."""

import importlib
import subprocess
import sys
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from engines.databases import postgresql
from engines.install import installed
from engines.process import SOURCES, free_port, java, listening, require_loopback_only, running
from engines.servers import write_site

RECIPES = {"2.1": "hive-2.1", "2.3": "hive-2", "3.1": "hive-3", "4.0": "metastore-4"}


@contextmanager
def metastore(
    release: str,
    home: Path,
    site: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    is_on_derby: bool = False,
) -> Iterator[str]:
    """Gives its address. `site` adds to its hive-site.xml, and `flags` are for its JVM.

    Hive 4 deadlocks on Derby when clients race for a lock, so by default it runs on PostgreSQL.
    The others always run on Derby.
    """
    require_loopback_only()
    jdk, jars, port = installed("java-8") / "bin", installed(RECIPES[release]), free_port()
    settings = {
        "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:metastore;create=true",
        "datanucleus.schema.autoCreateAll": "true",
        "hive.metastore.schema.verification": "false",
        "hive.metastore.warehouse.dir": f"file:{home}/warehouse",
        "hive.async.log.enabled": "false",
        # A metastore repeats a statement that fails ten times, by default 2 s apart.
        "hive.hmshandler.retry.interval": "20ms",
    }
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if release == "4.0":
            package = "org.apache.hadoop.hive.metastore"
            # The defaults of the last two name classes of the query engine, which is not installed.
            settings |= {
                "datanucleus.schema.autoCreateAll": "false",
                "hive.metastore.warehouse.external.dir": f"file:{home}/external",
                "metastore.task.threads.always": f"{package}.events.EventCleanerTask",
                "metastore.expression.proxy": f"{package}.DefaultPartitionExpressionProxy",
            }
            if is_on_derby:
                (home / "schema.sql").write_text(_schema(jars, "derby"))
                flags = [*flags, f"-Dschema={home}/schema.sql"]
            else:
                database = stack.enter_context(postgresql(home / "postgresql"))
                database.run(_schema(jars, "postgres"))
                url = f"jdbc:postgresql://127.0.0.1:{database.port}/postgres"
                settings |= {
                    "javax.jdo.option.ConnectionURL": url,
                    "javax.jdo.option.ConnectionDriverName": "org.postgresql.Driver",
                    "javax.jdo.option.ConnectionUserName": "postgres",
                }
                flags = [*flags, "-Dschema="]
        write_site(home / "hive-site.xml", settings | dict(site or {}))
        compile_main = [jdk / "javac", "-nowarn", "-proc:none", "-cp", f"{jars}/*", "-d", home]
        subprocess.run([*map(str, compile_main), SOURCES / "AnyMetastore.java"], check=True)
        # Derby takes 20 s by default to notice that a reader and a writer wait for each other.
        main = ["-Xmx1g", "-Dderby.locks.deadlockTimeout=1", *flags, "AnyMetastore", "-p", port]
        command = java([home, jars], *main, program=jdk / "java")
        server = stack.enter_context(running("metastore", command, home))
        server.wait_until(lambda: listening(port))
        yield f"thrift://localhost:{port}"


def _schema(jars: Path, database: str) -> str:
    """The script that makes Hive 4's tables."""
    with tarfile.open(next(jars.glob("*.tar.gz"))) as archive:
        name = next(it for it in archive.getnames() if it.endswith(f"schema-4.0.0.{database}.sql"))
        script = archive.extractfile(name)
        assert script is not None
        return script.read().decode()


class HiveClient:
    """`call` has the metastore's methods, and `types` its structs."""

    def __init__(self, uri: str) -> None:
        sys.path.append(str(installed("thrift")))
        module = importlib.import_module
        socket = module("thrift.transport.TSocket").TSocket("127.0.0.1", urlsplit(uri).port)
        self.transport = module("thrift.transport.TTransport").TBufferedTransport(socket)
        self.transport.open()
        protocol = module("thrift.protocol.TBinaryProtocol").TBinaryProtocol(self.transport)
        self.call = module("hive_metastore.ThriftHiveMetastore").Client(protocol)
        self.types = module("hive_metastore.ttypes")
        self.unknown_method = module("thrift.Thrift").TApplicationException

    def table(self, database: str, name: str) -> Any:
        try:
            return self.call.get_table_req(self.types.GetTableRequest(database, name)).table
        except self.unknown_method:
            return self.call.get_table(database, name)

    def tables(self, database: str) -> list[str]:
        return sorted(self.call.get_all_tables(database))

    def partitions(self, database: str, name: str) -> list[str]:
        return sorted(self.call.get_partition_names(database, name, -1))
