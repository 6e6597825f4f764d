"""Installs each engine on first use, into a directory of its own outside the checkout.

`python -m engines.install NAME...` installs what the tests of those names need.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("TARNFS_TOOLS") or CACHE / "tarnfs-dev")

ICEBERG = "1.10.1"
# The last release whose REST server takes only one snapshot in a `remove-snapshots` update.
OLDER_ICEBERG = "1.8.1"
HADOOP = "3.4.1"
FLINK = "1.20.1"
KAFKA = "4.1.1"
DEBEZIUM = "3.4.1.Final"
HADOOP_CLIENT = [
    f"org.apache.hadoop:hadoop-client-api:{HADOOP}",
    f"org.apache.hadoop:hadoop-client-runtime:{HADOOP}",
]
LOGGING = "org.slf4j:slf4j-simple:2.0.17"
LOGGING_API = "org.slf4j:slf4j-api:2.0.17"


def program(name: str, remedy: str) -> str:
    found = shutil.which(name)
    if found is None:
        raise RuntimeError(f"this test needs {name}: {remedy}")
    return found


def conda(home: Path, packages: list[str]) -> None:
    micromamba = program("micromamba", "see the Mamba project's installation guide")
    create = [micromamba, "create", "--quiet", "--yes", "--prefix", str(home)]
    subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)


def pip(home: Path, packages: list[str]) -> None:
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, "--target", str(home), *packages], check=True)


def go(home: Path, packages: list[str]) -> None:
    # An emulator needs no optimising, which would double the time that it takes to build.
    install = [program("go", "install Go, version 1.26 or later"), "install", "-gcflags=all=-N -l"]
    subprocess.run([*install, *packages], check=True, env=dict(os.environ, GOBIN=str(home)))


def npm(home: Path, packages: list[str]) -> None:
    install = [program("npm", "install Node.js, version 20 or later"), "install", "--silent"]
    subprocess.run([*install, "--ignore-scripts", "--prefix", str(home), *packages], check=True)


def maven(home: Path, artifacts: list[str]) -> None:
    """Copies `group:artifact:version[:classifier[:type]]` and all that they need at run time.

    An entry `-group:artifact` leaves that library out, and its artifact may be `*`.
    """
    tags = ("groupId", "artifactId", "version", "classifier", "type")

    def fields(artifact: str) -> str:
        pairs = zip(tags, artifact.split(":"), strict=False)
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in pairs)

    home.mkdir()
    unwanted = (one.removeprefix("-") for one in artifacts if one.startswith("-"))
    exclusions = "".join(f"<exclusion>{fields(one)}</exclusion>" for one in unwanted)
    dependencies = "".join(
        f"<dependency>{fields(one)}<exclusions>{exclusions}</exclusions></dependency>"
        for one in artifacts
        if not one.startswith("-")
    )
    (home / "pom.xml").write_text(
        f"<project><modelVersion>4.0.0</modelVersion>{fields(f'tarnfs:{home.name}:1')}"
        f"<dependencies>{dependencies}</dependencies></project>"
    )
    command = [
        program("mvn", "install Maven and a JDK, version 17"),
        "--quiet",
        "--batch-mode",
        f"-Dmaven.repo.local={TOOLS / 'maven'}",
        "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies",
        "-DincludeScope=runtime",
        "-Dmdep.prependGroupId=true",
        f"-DoutputDirectory={home}",
    ]
    quick_start = {"MAVEN_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"}
    subprocess.run(command, check=True, cwd=home, env=quick_start | dict(os.environ))


def rest_server(iceberg: str) -> list[str]:
    """The artifacts of Iceberg's reference REST server, at one release of Iceberg."""
    return [
        LOGGING_API,
        LOGGING,
        *HADOOP_CLIENT,
        f"org.apache.iceberg:iceberg-core:{iceberg}",
        f"org.apache.iceberg:iceberg-core:{iceberg}:tests",
        "org.eclipse.jetty:jetty-servlet:11.0.26",
        "org.xerial:sqlite-jdbc:3.50.3.0",
    ]


def hive(version: str, hadoop: str) -> list[str]:
    """Hive's query engine and metastore, with enough of Hadoop to run jobs in one process."""
    return [
        f"org.apache.hive:hive-exec:{version}",
        f"org.apache.hive:hive-metastore:{version}",
        f"org.apache.hadoop:hadoop-client:{hadoop}",
        # This one is not in Maven Central, and serves only to design materialized views.
        "-org.pentaho:*",
        # These serve HBase, YARN's servers and web pages.
        "-org.apache.hbase:*",
        "-co.cask.tephra:*",
        "-org.apache.hadoop:hadoop-yarn-server-resourcemanager",
        "-org.apache.hadoop:hadoop-yarn-registry",
        "-org.eclipse.jetty.aggregate:*",
    ]


RECIPES: dict[str, tuple[Callable[[Path, list[str]], None], list[str]]] = {
    "trino": (conda, ["trino-server=434"]),
    "presto": (conda, ["presto-server=0.284"]),
    # Hive 2 and 3 start on no later Java.
    "java-8": (conda, ["openjdk=8"]),
    "hive-2.1": (maven, hive("2.1.1", hadoop="2.7.7")),
    "hive-2": (maven, hive("2.3.9", hadoop="2.7.7")),
    "hive-3": (maven, hive("3.1.3", hadoop="3.1.0")),
    "metastore-4": (
        maven,
        [
            "org.apache.hive:hive-standalone-metastore-server:4.0.1",
            # Only the archive has the script that makes the metastore's tables.
            "org.apache.hive:hive-standalone-metastore-server:4.0.1:bin:tar.gz",
            "org.apache.hadoop:hadoop-client:3.3.6",
            "org.apache.hadoop:hadoop-hdfs:3.3.6",
            "org.postgresql:postgresql:42.7.4",
        ],
    ),
    "thrift": (pip, ["thrift==0.22.0"]),
    "kms": (maven, [f"org.apache.hadoop:hadoop-kms:{HADOOP}"]),
    # Hadoop's client of the KMS needs this, and its shaded jars leave it out.
    "bouncy-castle": (maven, ["org.bouncycastle:bcprov-jdk18on:1.78.1"]),
    "mysql": (conda, ["mysql-server=8", "mysql-client=8"]),
    "postgresql": (conda, ["postgresql=18"]),
    "pyspark": (pip, ["pyspark==3.5.7"]),
    # The last Spark that Hudi 0.12 was built for.
    "older-pyspark": (pip, ["pyspark==3.3.4"]),
    "hudi-0.12": (maven, ["org.apache.hudi:hudi-spark3.3-bundle_2.12:0.12.2"]),
    "zookeeper": (
        maven,
        [
            LOGGING_API,
            LOGGING,
            "org.apache.zookeeper:zookeeper:3.9.3",
            "io.dropwizard.metrics:metrics-core:4.1.12.1",
            "org.xerial.snappy:snappy-java:1.1.10.5",
            "-ch.qos.logback:*",
        ],
    ),
    "kafka-client": (pip, ["confluent-kafka==2.*"]),
    "moto": (pip, ["moto[s3,glue,sts,iam]==5.2.5", "flask", "flask-cors"]),
    "azurite": (npm, ["azurite@3.35.0"]),
    "fake-gcs-server": (go, ["github.com/fsouza/fake-gcs-server@v1.56.1"]),
    "azure-client": (pip, ["azure-storage-blob==12.*"]),
    # The metastore cannot create its tables through a later driver.
    "mysql-jdbc": (maven, ["mysql:mysql-connector-java:5.1.49"]),
    "spark-iceberg": (maven, [f"org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:{ICEBERG}"]),
    "iceberg-aws": (maven, [f"org.apache.iceberg:iceberg-aws-bundle:{ICEBERG}"]),
    "hudi-0": (maven, ["org.apache.hudi:hudi-spark3.5-bundle_2.12:0.15.0"]),
    "hudi-1": (maven, ["org.apache.hudi:hudi-spark3.5-bundle_2.12:1.1.1"]),
    "spark-delta": (maven, ["io.delta:delta-spark_2.12:3.3.2"]),
    "hdfs": (
        maven,
        [
            *HADOOP_CLIENT,
            f"org.apache.hadoop:hadoop-client-minicluster:{HADOOP}",
            "junit:junit:4.13.2",
            "org.mockito:mockito-core:4.11.0",
            "org.slf4j:slf4j-reload4j:1.7.36",
        ],
    ),
    "rest": (maven, rest_server(ICEBERG)),
    "older-rest": (maven, rest_server(OLDER_ICEBERG)),
    "flink": (
        maven,
        [
            LOGGING_API,
            LOGGING,
            *HADOOP_CLIENT,
            f"org.apache.iceberg:iceberg-flink-runtime-1.20:{ICEBERG}",
            *(
                f"org.apache.flink:flink-{module}:{FLINK}"
                for module in (
                    "clients",
                    "connector-base",
                    "connector-datagen",
                    "connector-files",
                    "json",
                    "metrics-dropwizard",
                    "table-api-java-bridge",
                    "table-planner-loader",
                    "table-runtime",
                )
            ),
        ],
    ),
    "kafka": (
        maven,
        [
            LOGGING_API,
            LOGGING,
            f"org.apache.kafka:kafka_2.13:{KAFKA}",
            f"org.apache.kafka:connect-runtime:{KAFKA}",
            f"io.debezium:debezium-connector-mysql:{DEBEZIUM}",
            f"io.debezium:debezium-connector-postgres:{DEBEZIUM}",
        ],
    ),
}


# What each test needs. They are installed first, because tests then run with no network.
NEEDS = {
    "aws": ["moto", "rest"],
    "azure": ["azurite", "azure-client"],
    "gcs": ["fake-gcs-server"],
    "oss": ["moto"],
    "hdfs": ["hdfs"],
    "rest": ["rest", "older-rest"],
    "hms": ["pyspark", "spark-iceberg", "spark-delta", "hudi-0", "mysql", "mysql-jdbc"],
    "metastores": ["postgresql", "java-8", "hive-2.1", "hive-2", "hive-3", "metastore-4", "thrift"],
    "kerberos": [
        "postgresql",
        "java-8",
        "hive-2.1",
        "hive-2",
        "hive-3",
        "metastore-4",
        "hdfs",
        "kms",
        "bouncy-castle",
    ],
    "hive": ["java-8", "hive-2", "hive-3"],
    "trino": ["pyspark", "trino"],
    "presto": ["pyspark", "presto"],
    "spark": ["pyspark", "spark-iceberg", "rest"],
    "maintenance": ["pyspark", "spark-iceberg"],
    "tier": ["pyspark", "spark-iceberg", "iceberg-aws"],
    "orc_avro": ["pyspark", "spark-iceberg"],
    "repair": ["pyspark", "spark-iceberg", "spark-delta", "hudi-0"],
    "hudi": ["pyspark", "hudi-0", "hudi-1"],
    "hudi_writes": ["pyspark", "older-pyspark", "java-8", "hudi-0.12", "hudi-0", "hudi-1"],
    "hudi_locks": ["pyspark", "hudi-1", "zookeeper", "mysql", "mysql-jdbc"],
    "delta_writes": ["pyspark", "hdfs", "spark-delta"],
    "round_trip": ["pyspark", "hudi-0"],
    "flink": ["flink"],
    "dumps": ["mysql", "postgresql"],
    "kafka": ["kafka", "kafka-client", "mysql", "postgresql"],
    "mirror": ["kafka", "kafka-client", "mysql"],
}


def installed(name: str) -> Path:
    """The directory that holds `name`, installed afresh if its recipe has changed."""
    installer, packages = RECIPES[name]
    home = TOOLS / "engines" / name
    home.parent.mkdir(parents=True, exist_ok=True)
    with open(home.with_name(f"{name}.installed"), "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != repr(packages) or not home.exists():
            print(f"installing {name} in {home}", file=sys.stderr)
            stamp.truncate(0)
            shutil.rmtree(home, ignore_errors=True)
            installer(home, packages)
            stamp.write(repr(packages))
    return home


if __name__ == "__main__":
    for test in sys.argv[1:]:
        for needed in NEEDS.get(test, []):
            installed(needed)
