"""What tarnfs cannot use in Hadoop's and Hive's configuration is refused by name, at the start.

tests/engines has what it can use, against real servers.
"""

import pytest

XI = 'xmlns:xi="http://www.w3.org/2001/XInclude"'
HDFS = ["mount", "hdfs://127.0.0.1:9/wh", "mnt"]
METASTORE = ["history", "a.b", "--catalog", "thrift://127.0.0.1:9"]


def setting(name, value):
    return f"<property><name>{name}</name><value>{value}</value></property>"


@pytest.fixture
def configure(tarnfs, tmp_path):
    (conf := tmp_path / "conf").mkdir()
    tarnfs.env |= {"HADOOP_CONF_DIR": str(conf), "HIVE_CONF_DIR": str(conf)}
    return lambda file, body: (conf / file).write_text(
        f"<configuration {XI}>{body}</configuration>"
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<property>", "core-site.xml: expected 'property' tag"),
        ('<xi:include href="absent.xml"/>', "xi:include of absent.xml names no file"),
        ('<xi:include href="core-site.xml"/>', "includes itself"),
        ('<xi:include href="http://127.0.0.1:9/a.xml"/>', "only local files"),
        (setting("fs.defaultFS", "hdfs://${cluster}"), "fs.defaultFS uses ${cluster}"),
        (setting("fs.defaultFS", "${fs.defaultFS}/"), "names itself"),
        (setting("hadoop.security.authentication", "token"), "authentication is token"),
        (setting("fs.permissions.umask-mode", "rwx"), "fs.permissions.umask-mode"),
    ],
)
def test_hadoops_faults(tarnfs, configure, body, message):
    configure("core-site.xml", body)
    assert message in tarnfs.fails(*HDFS)


def test_a_name_node_with_no_address(tarnfs, configure):
    first = setting("dfs.namenode.rpc-address.localhost.a", "127.0.0.1:9")
    configure("hdfs-site.xml", setting("dfs.ha.namenodes.localhost", "a, b") + first)
    message = tarnfs.fails("mount", "hdfs://localhost/wh", "mnt")
    assert "dfs.namenode.rpc-address.localhost.b is not set" in message


def test_a_name_node_that_is_down(tarnfs, configure):
    configure("hdfs-site.xml", setting("dfs.client.failover.max.attempts", "0"))
    message = tarnfs.fails(*HDFS)
    assert "127.0.0.1:9" in message and "Connection refused" in message


def test_a_directory_that_is_not_there(tarnfs):
    tarnfs.env["HADOOP_CONF_DIR"] = "absent"
    assert "HADOOP_CONF_DIR is absent, which is not a directory" in tarnfs.fails(*HDFS)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (setting("hive.metastore.thrift.framed.transport.enabled", "TRUE"), "framed.transport"),
        (setting("metastore.client.transport.mode", "http"), "transport.mode is http"),
        (setting("hive.metastore.sasl.enabled", "true"), "kerberos.principal is not set"),
        (
            setting("hive.metastore.use.SSL", "true")
            + setting("hive.metastore.truststore.path", "/dev/null"),
            "no certificate in JKS or PEM form",
        ),
    ],
)
def test_hives_faults(tarnfs, configure, body, message):
    configure("hive-site.xml", body)
    assert message in tarnfs.fails(*METASTORE)


def test_only_kerberos_needs_the_kerberos_library(tarnfs, configure, tmp_path):
    # The loader stops at the first file of this name, and cannot load an empty one.
    (tmp_path / "libgssapi_krb5.so.2").touch()
    tarnfs.env["LD_LIBRARY_PATH"] = str(tmp_path)
    tarnfs("create", "wh/t", "--columns", "id int")
    configure("core-site.xml", setting("hadoop.security.authentication", "Kerberos"))
    assert "install the package libgssapi-krb5-2" in tarnfs.fails(*HDFS)
