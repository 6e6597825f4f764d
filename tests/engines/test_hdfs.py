"""Tables on a real, highly available HDFS, found through Hadoop's configuration files."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from harness.readers import read_views, rows

from engines import cases, servers
from engines.orders import Orders


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with servers.hdfs(tmp_path_factory.mktemp("hdfs")) as cluster:
        yield cluster


@pytest.fixture
def lake(tarnfs, cluster, tmp_path):
    """The URL of an empty warehouse."""
    tarnfs.env["HADOOP_CONF_DIR"] = str(cluster.home)
    return f"hdfs://lake/{tmp_path.name}"


def hadoop_fs(cluster, *arguments):
    return subprocess.check_output(cluster.shell(*arguments), text=True)


def test_the_store_conforms(cluster):
    done = subprocess.run(
        [os.environ["TARNFS_UNIT_TESTS"], "store::conformance"],
        env={"HADOOP_CONF_DIR": str(cluster.home), "TARNFS_CONFORMANCE_URL": "hdfs://lake/suite"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert "/suite/" in hadoop_fs(cluster, "-ls", "/suite")


def test_all_three_formats_read(tarnfs, cluster, lake, shared):
    tables = list(cases.public_tables(shared, "lineitem", "dv_key_cases", "8i3u1d"))
    assert {path.split("/")[0] for path, _ in tables} == {"iceberg", "hudi", "delta"}
    hadoop_fs(cluster, "-mkdir", lake)
    hadoop_fs(cluster, "-put", "-d", *(shared / "tables" / path for path, _ in tables), lake)
    mount = tarnfs.mount(lake)
    for path, expected in tables:
        found = pq.read_table(mount / Path(path).name / "current.flat")
        assert rows(found) == rows(expected), path


def test_drops_compaction_and_expiry_keep_the_rows(tarnfs, cluster, lake):
    orders = Orders(tarnfs, f"{lake}/orders", create=["--set", "tarnfs.grace=0s"])
    orders.churn(3000)
    table = tarnfs.mount(lake, "--no-maintenance", "--refresh", "0s") / "orders"
    orders.upsert(range(0, 3000, 13), table / "inbox")
    assert rows(read_views(table / "current")) == orders.rows()

    tarnfs("compact", f"{lake}/orders")
    tarnfs("expire", f"{lake}/orders", "--older-than", "0s", "--retain-last", "1")
    tarnfs("verify", f"{lake}/orders")
    assert rows(read_views(table / "current")) == orders.rows()
    stored = hadoop_fs(cluster, "-ls", "-R", f"{lake}/orders/data")
    assert stored.count(".parquet") == len(list((table / "current").rglob("*.parquet"))) == 3


def test_racing_writers_lose_nothing(tarnfs, lake):
    orders = Orders(tarnfs, f"{lake}/orders")
    inboxes = [tarnfs.mount(lake, "--refresh", "0s") / "orders/inbox" for _ in range(2)]

    def write(writer):
        for step in range(5):
            orders.upsert([step, 100 * (writer + 1) + step], [*inboxes, None][writer])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    found = read_views(inboxes[0].parent / "current")
    assert sorted(found["id"].to_pylist()) == sorted(orders.model)
    assert (inboxes[0].parent / "history.jsonl").read_text().count('"sha256"') == 15
    tarnfs("verify", f"{lake}/orders")


def test_a_mount_follows_a_failover(tarnfs, cluster, lake):
    orders = Orders(tarnfs, f"{lake}/orders")
    table = tarnfs.mount(lake) / "orders"
    orders.upsert(range(30), table / "inbox")
    cluster.activate(0)
    orders.upsert(range(20, 50), table / "inbox")
    assert rows(read_views(table / "current")) == orders.rows()


def test_a_table_is_renamed_set_aside_and_purged(tarnfs, cluster, lake):
    for name in ("a", "b"):
        tarnfs("create", f"{lake}/{name}", "--format=delta", "--columns=id int")
        tarnfs("put", f"{lake}/{name}", "-", stdin="id\n7\n")
    assert "already" in tarnfs.fails("rename", f"{lake}/a", f"{lake}/b")
    tarnfs("rename", f"{lake}/a", f"{lake}/new/c")
    assert tarnfs("cat", f"{lake}/new/c", "--format=csv").split() == ["id", "7"]
    tarnfs("drop", f"{lake}/new/c", "--purge", "--yes")
    tarnfs("drop", f"{lake}/b")
    listed = hadoop_fs(cluster, "-ls", "-R", lake).splitlines()
    files = [line.split()[-1] for line in listed if line.startswith("-")]
    assert files and all(file.startswith(f"{lake}/.dropped/b-") for file in files)


def test_a_url_with_no_host_means_the_default_file_system(tarnfs, lake):
    table = lake.replace("//lake", "//") + "/t"
    tarnfs("create", table, "--columns", "id int", "--key", "id")
    tarnfs("put", table, "-", stdin="id\n7\n")
    assert tarnfs("cat", f"{lake}/t", "--format", "csv").split() == ["id", "7"]


def test_hadoop_fs_put_into_an_inbox_is_one_commit(tarnfs, cluster, lake, tmp_path):
    tarnfs("create", f"{lake}/t", "--columns", "id int, v string", "--key", "id")
    table = tarnfs.mount(lake) / "t"
    (tmp_path / "batch.csv").write_text("id,v\n1,a\n2,b\n")
    hadoop_fs(cluster, "-put", f"file://{tmp_path}/batch.csv", f"file://{table}/inbox/")
    assert len((table / "history.jsonl").read_text().splitlines()) == 1
    assert rows(read_views(table / "current")) == rows([{"id": 1, "v": "a"}, {"id": 2, "v": "b"}])
    assert os.listdir(table / "rejected") == []


XI = 'xmlns:xi="http://www.w3.org/2001/XInclude"'


def test_configuration_is_read_as_hadoop_reads_it(tarnfs, cluster, lake, tmp_path):
    """Hadoop's own client must find the same table through the same files."""
    (conf := tmp_path / "conf/parts").mkdir(parents=True)
    conf = conf.parent
    servers.write_site(conf / "parts/names.xml", {"service": "pond", "host.pond": "127.0.0.1"})
    (conf / "parts/mask.xml").write_text(
        "<property><name>fs.permissions.umask-mode</name><value>027</value>"
        "<final>true</final></property>"
    )
    core = f"""<?xml version="1.0"?>
        <!DOCTYPE configuration [<!ENTITY mask SYSTEM "{conf}/parts/mask.xml">]>
        <configuration {XI}>
          <xi:include href="parts/names.xml"/>
          <xi:include href="absent.xml"><xi:fallback/></xi:include>
          &mask;
          <property name="fs.default.name" value="hdfs://${{service}}"/>
          <property><name>hadoop.rpc.protection</name><value>privacy</value></property>
          <property><name>unused</name><value>${{undefined}}</value></property>
        </configuration>"""
    (conf / "core-site.xml").write_text(core)
    site = {
        "dfs.nameservices": "pond",
        "dfs.ha.namenodes.pond": "\n  one, two\n",
        "dfs.namenode.rpc-address.pond.one": "${env.STANDBY_HOST:-localhost}:${env.STANDBY_PORT}",
        " dfs.namenode.rpc-address.pond.two ": " ${host.${service}}:8020 ",
        "dfs.client.failover.proxy.provider.pond": servers.FAILOVER,
        "fs.permissions.umask-mode": "000",
    }
    servers.write_site(conf / "hdfs-site.xml", site)
    tarnfs.env |= {"HADOOP_CONF_DIR": str(conf), "STANDBY_PORT": str(cluster.ports[0])}
    cluster.activate(1)

    path = lake.removeprefix("hdfs://lake")
    tarnfs("create", f"hdfs://{path}/t", "--columns", "id int", "--key", "id")
    tarnfs("put", f"hdfs://pond{path}/t", "-", stdin="id\n7\n")
    for host in ("pond:8020", "localhost", "127.0.0.1:8020"):
        assert tarnfs("cat", f"hdfs://{host}{path}/t", "--format", "csv").split() == ["id", "7"]
    theirs = replace(cluster, home=conf).shell("-ls", "-R", path)
    listed = subprocess.check_output(theirs, env=tarnfs.env, text=True).splitlines()
    assert {line.split()[0] for line in listed} == {"drwxr-x---", "-rw-r-----"}


def test_a_view_file_system_leads_to_its_links(tarnfs, cluster, lake, tmp_path):
    (conf := tmp_path / "conf").mkdir()
    links = {
        "link./sales": lake.replace("//lake", "//localhost"),
        "linkFallback": "hdfs://localhost/",
    }
    servers.write_site(
        conf / "core-site.xml", {f"fs.viewfs.mounttable.all.{k}": v for k, v in links.items()}
    )
    tarnfs.env["HADOOP_CONF_DIR"] = str(conf)
    cluster.activate(1)
    tarnfs("create", "viewfs://all/sales/t", "--columns", "id int")
    tarnfs("put", "viewfs://all/sales/t", "-", stdin="id\n7\n")
    assert tarnfs("cat", "viewfs://all/sales/t", "--format", "csv").split() == ["id", "7"]
    assert ".parquet" in hadoop_fs(cluster, "-ls", "-R", f"{lake}/t/data")
