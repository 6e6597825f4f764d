"""Catalogs and stores: a Hive Metastore, an Iceberg REST catalog and HDFS."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engines.databases import Database
from engines.install import installed
from engines.process import (
    SOURCES,
    Server,
    free_port,
    java,
    listening,
    require_loopback_only,
    running,
    system_properties,
)


@contextmanager
def metastore(home: Path, mysql: Database | None = None) -> Iterator[str]:
    """Hive's metastore from Spark's jars. Gives its `thrift://` address.

    It runs on Derby, or else on MySQL, in Latin-1 as Hive's own schema is and with no lock tables.
    """
    require_loopback_only()
    port = free_port()
    settings = {
        "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:metastore;create=true",
        "datanucleus.schema.autoCreateAll": "true",
        "datanucleus.connectionPoolingType": "HikariCP",
        "hive.async.log.enabled": "false",
        "hive.metastore.schema.verification": "false",
        "hive.metastore.warehouse.dir": f"file:{home}/warehouse",
    }
    jars, main = [installed("pyspark") / "pyspark/jars"], str(SOURCES / "Metastore.java")
    if mysql:
        mysql.run("CREATE DATABASE metastore CHARACTER SET latin1 COLLATE latin1_bin")
        settings |= {
            "javax.jdo.option.ConnectionURL": f"jdbc:mysql://127.0.0.1:{mysql.port}/metastore"
            "?useSSL=false&allowPublicKeyRetrieval=true&characterEncoding=UTF-8",
            "javax.jdo.option.ConnectionDriverName": "com.mysql.jdbc.Driver",
            "javax.jdo.option.ConnectionUserName": "root",
            "javax.jdo.option.ConnectionPassword": "hive",
        }
        mysql.run("ALTER USER root@localhost IDENTIFIED BY 'hive'")
        # A table that is created at its first use waits for the transaction that asked for it.
        models = "MDatabase MTable MPartition MTablePrivilege MTableColumnPrivilege MConstraint"
        models += " MPartitionPrivilege MPartitionColumnPrivilege MIndex MFunction"
        models += " MTableColumnStatistics MPartitionColumnStatistics"
        names = ",".join(f"org.apache.hadoop.hive.metastore.model.{it}" for it in models.split())
        at_start = {
            "datanucleus.autoStartMechanism": "Classes",
            "datanucleus.autoStartClassNames": names,
        }
        home.mkdir()
        write_site(home / "hive-site.xml", at_start)
        jars += [home, installed("mysql-jdbc")]
        main = "org.apache.hadoop.hive.metastore.HiveMetaStore"
    command = java(jars, *system_properties(settings), main, "-p", port)
    with running("metastore", command, home) as server:
        server.wait_until(lambda: listening(port))
        yield f"thrift://127.0.0.1:{port}"


@contextmanager
def rest_catalog(home: Path, warehouse: Path, release: str = "rest") -> Iterator[str]:
    """Iceberg's reference REST server, from the recipe `release`. Gives its address."""
    port = free_port()
    arguments = [SOURCES / "RestCatalog.java", port, home / "catalog.db", f"file:{warehouse}"]
    with running("rest", java([installed(release)], *arguments), home) as server:
        server.wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"


FAILOVER = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"


@dataclass
class Hdfs:
    """A highly available name service, `hdfs://lake`. `home` holds its configuration."""

    server: Server
    home: Path
    ports: list[int]
    jars: list[Path]

    def activate(self, name_node: int) -> None:
        active = self.home / "active"
        active.unlink(missing_ok=True)
        self.server.tell(str(name_node))
        self.server.wait_until(lambda: active.exists() and active.read_text() == str(name_node))

    def restart_name_nodes(self) -> None:
        self.server.tell("restart")
        self.activate(1)

    def command(self, *arguments: object) -> list[str]:
        """Runs one of Hadoop's classes as a client."""
        return java([self.home, *self.jars], *arguments)

    def shell(self, *arguments: object) -> list[str]:
        """The command `hadoop fs ARGUMENTS`."""
        return self.command("org.apache.hadoop.fs.FsShell", *arguments)


@contextmanager
def hdfs(
    home: Path, site: Mapping[str, str] | None = None, flags: Sequence[str] = ()
) -> Iterator[Hdfs]:
    """`site` adds to the settings of the cluster and its clients, and `flags` are for its JVM."""
    # The second NameNode has Hadoop's default port, which is free only in a network of our own.
    require_loopback_only()
    ports, site = [free_port(), 8020], dict(site or {})
    core = {name: site.pop(name) for name in list(site) if name.startswith("hadoop.")}
    (home / "server").mkdir(parents=True)
    write_site(home / "server/core-site.xml", core)
    write_site(home / "server/hdfs-site.xml", site)
    write_site(home / "core-site.xml", core | {"fs.defaultFS": "hdfs://lake"})
    write_site(
        home / "hdfs-site.xml",
        {
            "dfs.nameservices": "lake",
            "dfs.ha.namenodes.lake": "nn0,nn1",
            "dfs.namenode.rpc-address.lake.nn0": f"127.0.0.1:{ports[0]}",
            "dfs.namenode.rpc-address.lake.nn1": f"127.0.0.1:{ports[1]}",
            "dfs.client.failover.proxy.provider.lake": FAILOVER,
            "dfs.replication": "1",
            **site,
        },
    )
    jars = [installed("hdfs")]
    if "hadoop.security.key.provider.path" in core:
        jars.append(installed("bouncy-castle"))
    command = java([home / "server", *jars], *flags, SOURCES / "Hdfs.java", home, *ports)
    with running("hdfs", command, home) as server:
        cluster = Hdfs(server, home, ports, jars)
        # Clients try nn0 first, so each of them has to pass over a standby.
        cluster.activate(1)
        yield cluster


def write_site(path: Path, settings: Mapping[str, str]) -> None:
    entries = (
        f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items()
    )
    path.write_text(f"<configuration>{''.join(entries)}</configuration>")
