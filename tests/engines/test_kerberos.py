"""HDFS and Hive's metastore behind a real KDC."""

import os
import random
import shutil
import subprocess
import time
from contextlib import ExitStack

import pytest
from harness.product import binary, wait_for
from harness.readers import read_views, rows

from engines import kerberos, metastores, servers
from engines.orders import Orders, meanwhile
from engines.servers import write_site

AES = {"dfs.encrypt.data.transfer.cipher.suites": "AES/CTR/NoPadding"}
ENCRYPTED = {"dfs.encrypt.data.transfer": "true"}


@pytest.fixture(scope="module")
def kdc(tmp_path_factory):
    with kerberos.kdc(tmp_path_factory.mktemp("kdc")) as kdc:
        yield kdc


@pytest.fixture
def alice(tarnfs, kdc, tmp_path):
    """Gives tarnfs a ticket, and a directory for its configuration."""
    (conf := tmp_path / "conf").mkdir()
    tarnfs.env |= kdc.env | kdc.kinit("alice", tmp_path / "tickets")
    tarnfs.env |= {"HADOOP_CONF_DIR": str(conf), "HIVE_CONF_DIR": str(conf)}
    return conf


def as_admin(kdc, cluster, main, *arguments):
    """Runs one of Hadoop's commands as HDFS's superuser."""
    ticket = kdc.kinit("hdfs/localhost", cluster.home / "tickets")
    command = cluster.command(kdc.jvm_flag, f"org.apache.hadoop.{main}", *arguments)
    return subprocess.check_output(command, env=os.environ | ticket, text=True)


def secure_hdfs(kdc, home, protection, site):

    site = kdc.core_site(protection) | kdc.hdfs_site() | site
    return servers.hdfs(home, site, [kdc.jvm_flag])


def use(cluster, conf):
    for name in ("core-site.xml", "hdfs-site.xml"):
        shutil.copy(cluster.home / name, conf)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def check_a_table_works(tarnfs, table, *flags):
    """With a value that spans many packets and frames."""
    value = random.Random(1).randbytes(400_000).hex()
    tarnfs("create", table, *flags, "--columns", "id int, v string", "--key", "id")
    tarnfs("put", table, *flags, "-", stdin=f"id,v\n1,{value}\n")
    assert tarnfs("cat", table, *flags, "--format=csv").split() == ["id,v", f"1,{value}"]


@pytest.fixture(scope="class")
def cluster(kdc, tmp_path_factory):
    with ExitStack() as stack:
        keys = stack.enter_context(kerberos.key_server(kdc, tmp_path_factory.mktemp("kms")))
        site = ENCRYPTED | AES | {"hadoop.security.key.provider.path": keys}
        yield stack.enter_context(
            secure_hdfs(kdc, tmp_path_factory.mktemp("hdfs"), "privacy", site)
        )


@pytest.fixture(scope="class")
def metastore(kdc, cluster, tmp_path_factory):
    use(cluster, home := tmp_path_factory.mktemp("metastore"))
    with metastores.metastore("3.1", home, kdc.hive_site(), [kdc.jvm_flag]) as uri:
        yield uri


@pytest.fixture
def lake(alice, kdc, cluster, metastore, tmp_path):
    """An empty warehouse."""
    use(cluster, alice)
    write_site(alice / "hive-site.xml", kdc.hive_site() | {"hive.metastore.uris": metastore})
    return f"hdfs://lake/{tmp_path.name}"


@pytest.fixture(params=["hdfs", "metastore"])
def contact(request, lake):
    """A command that authenticates to one server, and fails in any case."""
    return [
        "history",
        *{"hdfs": [f"{lake}/t"], "metastore": ["a.t", "--catalog=thrift://"]}[request.param],
    ]


class TestCluster:
    """RPC privacy, AES between client and DataNode, a key server, and Hive 3.1 at privacy."""

    @pytest.mark.parametrize("form", ["iceberg", "hudi", "delta"])
    def test_a_mount_reads_and_writes_as_its_principal(self, tarnfs, kdc, cluster, lake, form):
        tarnfs.env["HADOOP_USER_NAME"] = "ignored"
        flags = ["--catalog", "thrift://", "--warehouse", lake]
        shape = ["--columns=id int, v string", "--key=id", f"--format={form}"]
        tarnfs("create", f"{form}.t", *flags, *shape)
        table = tarnfs.mount(lake, "--catalog", "thrift://") / f"{form}/t"
        (table / "inbox/a.csv").write_text("id,v\n1,a\n2,b\n")
        (table / "inbox/b.csv").write_text("id,v\n2,c\n")
        tarnfs("compact", table)
        assert rows(read_views(table / "current")) == rows(
            [{"id": 1, "v": "a"}, {"id": 2, "v": "c"}]
        )
        listed = as_admin(kdc, cluster, "fs.FsShell", "-ls", "-R", lake).splitlines()
        assert {line.split()[2] for line in listed} == {"alice"}

    def test_hudis_metastore_lock_authenticates(self, tarnfs, kdc, lake, metastore, warehouse):
        lock = {"uris": metastore, "database": "default", "table": "t"}
        lock = [f"--set=hoodie.write.lock.hivemetastore.{k}={v}" for k, v in lock.items()]
        tarnfs("create", warehouse / "t", "--format=hudi", "--columns=id int", "--key=id")
        tarnfs("adopt", warehouse / "t", "--lock=metastore", *lock)
        tarnfs("put", warehouse / "t", "-", stdin="id\n1\n")
        tarnfs.env |= kdc.env
        assert "no Kerberos ticket" in tarnfs.fails("put", warehouse / "t", "-", stdin="id\n2\n")

    def test_another_principal_is_refused_a_write(self, tarnfs, kdc, lake):
        check_a_table_works(tarnfs, f"{lake}/t")
        bob = ["--keytab", kdc.keytab("bob")]
        assert "Permission denied: user=bob" in tarnfs.fails(
            "put", f"{lake}/t", *bob, "-", stdin="id,v\n2,b\n"
        )

    def test_an_encryption_zone_is_written_and_read(self, tarnfs, kdc, cluster, lake):
        zone = lake.removeprefix("hdfs://lake")
        as_admin(kdc, cluster, "crypto.key.KeyShell", "create", "finance")
        as_admin(kdc, cluster, "fs.FsShell", "-Dfs.permissions.umask-mode=000", "-mkdir", zone)
        as_admin(
            kdc,
            cluster,
            "hdfs.tools.CryptoAdmin",
            "-createZone",
            "-keyName",
            "finance",
            "-path",
            zone,
        )
        tarnfs.env |= kdc.env | {"KRB5_CLIENT_KTNAME": str(kdc.keytab("alice"))}
        check_a_table_works(tarnfs, f"{lake}/t")

        first = f"{zone}/t/metadata/v1.metadata.json"
        assert "format-version" in as_admin(kdc, cluster, "fs.FsShell", "-cat", first)
        blocks = [path for path in cluster.home.rglob("blk_*") if path.suffix != ".meta"]
        assert blocks and not any(f"{zone}/t".encode() in path.read_bytes() for path in blocks)

    def test_mounts_outlive_their_two_minute_tickets(self, tarnfs, kdc, cluster, lake, tmp_path):
        """Takes three minutes. Each commit authenticates to the metastore afresh, and a restart of
        the NameNodes makes HDFS's client do so."""
        for name, renewable in [("keyed", "0"), ("cached", "1h"), ("lapsed", "0")]:
            kdc.keytab(name, "-maxlife", "2min", "-maxrenewlife", renewable)
        logins = {
            "keyed": {"KRB5_CLIENT_KTNAME": str(kdc.keytab("keyed"))},
            "cached": kdc.kinit("cached", tmp_path / "cached", "-r", "1h"),
            "lapsed": kdc.kinit("lapsed", tmp_path / "lapsed"),
        }
        orders, tables, mounts, plain = {}, {}, {}, tarnfs.env | kdc.env
        for name, login in logins.items():
            tarnfs.env = plain | login
            flags = ["--catalog", "thrift://"]
            orders[name] = Orders(tarnfs, f"{name}.t", *flags, "--warehouse", f"{lake}-{name}")
            mounts[name] = tarnfs.mount(f"{lake}-{name}", *flags)
            tables[name] = mounts[name] / f"{name}/t"
            orders[name].upsert(range(10), tables[name] / "inbox")
        end = time.monotonic() + 140

        def load(name):
            def step(number):
                orders[name].upsert(
                    range(number % 50 * 7, number % 50 * 7 + 20), tables[name] / "inbox"
                )
                assert rows(read_views(tables[name] / "current")) == orders[name].rows()

            return meanwhile(step)

        with load("keyed") as keyed, load("cached") as cached:
            time.sleep(end - time.monotonic())
            assert min(len(keyed), len(cached)) > 10
        cluster.restart_name_nodes()
        with load("keyed"), load("cached"):
            time.sleep(5)
        # Each mount also tries to tend the catalog's other tables, which are not its principal's.
        for name in ("keyed", "cached"):
            errors = mounts[name].errors().splitlines()
            assert [
                it for it in errors if "Permission denied" not in it or f" {name}/t" in it
            ] == []

        # A ticket that cannot be renewed shows that these do expire. A new one needs no restart.
        with pytest.raises(OSError):
            orders["lapsed"].upsert(range(5), tables["lapsed"] / "inbox")
        assert "Kerberos ticket has expired" in mounts["lapsed"].errors()
        kdc.kinit("lapsed", tmp_path / "lapsed")
        wait_for(lambda: os.access(tables["lapsed"] / "current.csv", os.R_OK), "the table")
        orders["lapsed"].upsert(range(5, 20), tables["lapsed"] / "inbox")
        orders["lapsed"].upsert(range(5), tables["lapsed"] / "inbox")
        assert rows(read_views(tables["lapsed"] / "current")) == orders["lapsed"].rows()

    def test_with_a_ticket_only_the_table_is_missing(self, tarnfs, contact):
        assert "there is no Iceberg, Hudi or Delta table" in tarnfs.fails(*contact)

    def test_a_missing_ticket_is_named(self, tarnfs, kdc, contact):
        tarnfs.env |= kdc.env
        message = tarnfs.fails(*contact)
        assert "no Kerberos ticket" in message and "kinit" in message

    def test_a_wrong_principal_of_ours_is_named(self, tarnfs, kdc, contact, tmp_path):
        assert "no Kerberos ticket for bob" in tarnfs.fails(*contact, "--principal", "bob")
        message = tarnfs.fails(*contact, "--keytab", kdc.keytab("alice"), "--principal", "bob")
        assert "no Kerberos key that works for bob" in message
        stale = shutil.copy(kdc.keytab("rekeyed"), tmp_path)
        kdc.run("kadmin.local", "cpw", "-randkey", "rekeyed")
        assert "no Kerberos key that works" in tarnfs.fails(*contact, "--keytab", stale)
        assert "keytab absent: No such file" in tarnfs.fails(*contact, "--keytab", "absent")

    def test_a_wrong_principal_of_the_servers_is_named(self, tarnfs, alice, contact):
        def ask_for(before, service):
            edit(alice / "hdfs-site.xml", f">{before or 'hdfs'}/_HOST", f">{service}/_HOST")
            edit(alice / "hive-site.xml", f">{before or 'hive'}/_HOST", f">{service}/_HOST")
            message = tarnfs.fails(*contact)
            assert ".kerberos.principal" in message
            return message

        unknown = ask_for(None, "nobody")
        assert "principal is wrong" in unknown and "nobody/localhost" in unknown
        assert "names the wrong principal" in ask_for("nobody", "HTTP")

    @pytest.mark.parametrize("offset", ["+10m", "-10m"])
    def test_clock_skew_is_named(self, tarnfs, kdc, contact, offset):
        for login in ([], ["--keytab", kdc.keytab("alice")]):
            assert "found clock skew" in skewed(tarnfs, offset, *contact, *login).stderr
        # Once the cache has the server's ticket, the KDC is not asked, and the server refuses.
        tarnfs.fails(*contact)
        assert "clock skew" in skewed(tarnfs, offset, *contact).stderr

    def test_a_client_that_is_not_set_up_is_told_so(self, tarnfs, alice, lake, metastore):
        edit(alice / "core-site.xml", ">kerberos<", ">simple<")
        assert "HDFS needs Kerberos" in tarnfs.fails("mount", lake, "mnt", "--catalog=thrift://")
        (alice / "hive-site.xml").unlink()
        assert "hive.metastore.sasl.enabled" in tarnfs.fails(
            "history", "a.t", "--catalog", metastore
        )

    def test_a_mount_with_no_ticket_does_not_start(self, tarnfs, kdc, lake, warehouse):
        tarnfs.env |= kdc.env
        assert "no Kerberos ticket" in tarnfs.fails("mount", lake, "mnt")
        assert "no Kerberos ticket" in tarnfs.fails(
            "mount", warehouse, "mnt", "--hive-sync=thrift://"
        )

    def test_doctor_finds_each_fault(self, tarnfs, kdc, lake, tmp_path):
        doctor = ["doctor", lake, "--catalog", "thrift://"]
        report = tarnfs(*doctor)
        assert f"alice@{kerberos.REALM}" in report and "skip" not in report
        kdc.kinit("alice", tmp_path / "tickets")
        assert "FAIL  clock" in skewed(tarnfs, "+10m", *doctor).stdout
        tarnfs.env |= kdc.env
        assert "FAIL  credentials  there is no Kerberos ticket" in tarnfs.run(*doctor).stdout


def skewed(tarnfs, offset, *arguments):
    """Runs a command whose clock is wrong, and which must fail."""
    command = ["faketime", "--exclude-monotonic", "-f", offset, binary(), *arguments]
    env = tarnfs.env | {"NO_FAKE_STAT": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done
    return done


def test_doctor_measures_the_clock_against_a_stores(tarnfs, warehouse):
    assert "FAIL  clock        it is 10m" in skewed(tarnfs, "+601", "doctor", warehouse).stdout
    assert "behind the store's" in skewed(tarnfs, "-3m", "doctor", warehouse).stdout


@pytest.mark.parametrize(
    ("protection", "transfer"),
    [
        ("authentication", {"dfs.data.transfer.protection": "authentication"}),
        ("integrity", {"dfs.data.transfer.protection": "integrity"}),
        ("privacy", ENCRYPTED),
    ],
    ids=["authentication", "integrity", "privacy with the default cipher"],
)
def test_hdfs_at_each_protection(tarnfs, kdc, alice, tmp_path, protection, transfer):
    with secure_hdfs(kdc, tmp_path / "hdfs", protection, transfer) as cluster:
        use(cluster, alice)
        check_a_table_works(tarnfs, "hdfs://lake/wh/t")
        if protection != "privacy":
            edit(alice / "core-site.xml", f">{protection}<", ">privacy<")
            assert "hadoop.rpc.protection" in tarnfs.fails("history", "hdfs://lake/wh/t")


def check_a_metastore_works(tarnfs, warehouse, uri):
    """As a catalog, with a call and a reply longer than Java's SASL buffer, and to sync."""
    flags = ["--catalog", uri, "--warehouse", warehouse]
    check_a_table_works(tarnfs, "secured.t", *flags)
    columns = ", ".join(f"{'c' * 100}{n} int" for n in range(700))
    tarnfs("create", "secured.wide", *flags, "--columns", columns)
    assert "c699" in tarnfs("cat", "secured.wide", *flags, "--format=csv")

    tarnfs("create", warehouse / "by_path/t", "--columns", "n int")
    mount = tarnfs.mount(warehouse / "by_path", "--hive-sync", uri)
    databases = tarnfs.mount(warehouse, "--catalog", uri).path
    wait_for(lambda: f"tarnfs_{mount.path.name}" in os.listdir(databases), "the registration")
    assert mount.errors() == ""
    mount.unmount()


@pytest.mark.parametrize(
    ("release", "protection"), [("2.1", "authentication"), ("2.3", "integrity"), ("4.0", "privacy")]
)
def test_a_metastore_at_each_protection(
    tarnfs, kdc, alice, warehouse, tmp_path, release, protection
):
    (home := tmp_path / "metastore").mkdir()
    for directory in (home, alice):
        write_site(directory / "core-site.xml", kdc.core_site(protection))
    write_site(alice / "hive-site.xml", kdc.hive_site())
    with metastores.metastore(release, home, kdc.hive_site(), [kdc.jvm_flag]) as uri:
        check_a_metastore_works(tarnfs, warehouse, uri)
        if protection != "privacy":
            write_site(alice / "core-site.xml", kdc.core_site("privacy"))
            assert "less protection" in tarnfs.fails("history", "secured.t", "--catalog", uri)


@pytest.mark.parametrize(("release", "has_sasl"), [("2.3", False), ("3.1", True)])
def test_a_metastore_over_tls(tarnfs, kdc, alice, warehouse, tmp_path, release, has_sasl):
    (home := tmp_path / "metastore").mkdir()
    site = kerberos.tls_site(home) | (kdc.hive_site() if has_sasl else {})
    if has_sasl:
        write_site(home / "core-site.xml", kdc.core_site("authentication"))
    write_site(alice / "hive-site.xml", site)
    with metastores.metastore(release, home, site, [kdc.jvm_flag]) as uri:
        check_a_metastore_works(tarnfs, warehouse, uri)
        history = ["history", "secured.t", "--catalog"]
        assert "is not trusted" in tarnfs.fails(*history, uri.replace("localhost", "127.0.0.1"))

        def trust(store):
            write_site(alice / "hive-site.xml", site | {"hive.metastore.truststore.path": store})

        trust("")
        assert "is not trusted" in tarnfs.fails(*history, uri)
        trust(home / "trust.pkcs12")
        assert "keytool -list -rfc" in tarnfs.fails(*history, uri)
        listed = kerberos.keytool("-list", "-rfc", "-keystore", home / "trust.pkcs12")
        (home / "trust.pem").write_bytes(listed)
        trust(home / "trust.pem")
        tarnfs(*history, uri)
        write_site(alice / "hive-site.xml", site | {"hive.metastore.use.SSL": "false"})
        assert "hive.metastore.use.SSL" in tarnfs.fails(*history, uri)
