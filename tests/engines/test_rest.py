"""Tables in Iceberg's reference REST catalog, beside PyIceberg as another client."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from harness.product import wait_for
from harness.readers import read_views, rows
from pyiceberg.catalog.rest import RestCatalog

from engines import servers
from engines.orders import Orders
from engines.proxy import lossy


@pytest.fixture
def catalog(rest, rest_warehouse):
    """The address, the warehouse, and bytes that only a commit's request holds."""
    return rest, rest_warehouse, b"add-snapshot"


class TestCatalog:
    """What a metastore must do too."""

    def test_every_command_works_through_the_catalog(self, tarnfs, catalog):
        uri, warehouse, _ = catalog
        target = ["commands.orders", "--catalog", uri, "--warehouse", warehouse]
        orders = Orders(tarnfs, *target, create=["--set=tarnfs.grace=0s", "--sort-by=amount"])
        assert "already exists" in tarnfs.fails("create", *target, "--columns", "id int")
        orders.churn(300)
        tarnfs("tag", *target, "before")
        before = dict(orders.model)
        table = tarnfs.mount(warehouse, "--catalog", uri, "--refresh", "0s") / "commands/orders"
        orders.upsert(range(250, 400), table / "inbox")
        assert rows(read_views(table / "current")) == orders.rows()

        tarnfs("rollback", *target, "before")
        tarnfs("tag", *target, "before", "--delete")
        tarnfs("alter", *target, "drop-column", "region")
        tarnfs("alter", *target, "add-column", "extra", "int")
        tarnfs("alter", *target, "partition-by", "dt,bucket(2,id)")
        # A table's directory in a mount leads a command to the same catalog.
        tarnfs("compact", table)
        tarnfs("expire", *target, "--older-than", "0s", "--retain-last", "1")
        tarnfs("verify", *target)
        assert len(os.listdir(table / "snapshots")) == 1
        kept = [{k: v for k, v in row.items() if k != "region"} for row in before.values()]
        assert rows(read_views(table / "current")) == rows(row | {"extra": None} for row in kept)

    def test_racing_writers_lose_nothing(self, tarnfs, catalog):
        uri, warehouse, _ = catalog
        orders = Orders(tarnfs, "race.orders", "--catalog", uri, "--warehouse", warehouse)
        mounts = [tarnfs.mount(warehouse, "--catalog", uri, "--refresh", "0s") for _ in range(2)]
        inboxes = [*(mount / "race/orders/inbox" for mount in mounts), None]

        def write(writer):
            for step in range(8):
                orders.upsert([step, 100 * (writer + 1) + step], inboxes[writer])

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(3)))
        found = read_views(mounts[0] / "race/orders/current")
        assert sorted(found["id"].to_pylist()) == sorted(orders.model)
        assert (mounts[0] / "race/orders/history.jsonl").read_text().count('"sha256"') == 24

    def test_a_commit_whose_reply_is_lost_lands_once(self, tarnfs, catalog):
        uri, warehouse, commit = catalog
        with lossy(uri) as proxy:
            target = ["lossy.t", "--catalog", proxy.uri, "--warehouse", warehouse]
            # With no key, a repeated commit would show as a second row.
            tarnfs("create", *target, "--columns", "n int")
            proxy.lose_reply_to(commit)
            tarnfs("put", *target, "-", stdin="n\n1\n")
            assert proxy.lost == 1
            tarnfs("put", *target, "-", stdin="n\n2\n")
            assert sorted(tarnfs("cat", *target, "--format", "csv").split()) == ["1", "2", "n"]

    def test_a_local_table_outside_the_warehouse_needs_allow_path(self, tarnfs, catalog, tmp_path):
        uri, warehouse, _ = catalog
        target = ["outside.t", "--catalog", uri, "--warehouse", warehouse]
        tarnfs("create", *target, "--columns", "n int")
        tarnfs("put", *target, "-", stdin="n\n1\n")
        (tmp_path / "other").mkdir()
        confined = tarnfs.mount(tmp_path / "other", "--catalog", uri)
        with pytest.raises(OSError):
            os.listdir(confined / "outside/t/current")
        assert "--allow-path" in confined.errors()
        allowed = tarnfs.mount(tmp_path / "other", "--catalog", uri, "--allow-path", warehouse)
        assert read_views(allowed / "outside/t/current").to_pylist() == [{"n": 1}]

    def test_list_rename_and_drop(self, tarnfs, catalog):
        uri, warehouse, _ = catalog
        flags = ["--catalog", uri, "--warehouse", warehouse]
        orders = Orders(tarnfs, "before.orders", *flags)
        orders.churn(100)
        tarnfs("create", "before.taken", *flags, "--columns", "n int")
        assert "already exists" in tarnfs.fails("rename", "before.orders", "taken", *flags)
        mount = tarnfs.mount(warehouse, "--catalog", uri, "--refresh", "0s", "--no-maintenance")
        (staged := mount / "before/orders/inbox/a.tmp").write_text("id\n1\n")
        assert "holds 1 file" in tarnfs.fails("rename", "before.orders", "after.sales", *flags)
        staged.unlink()
        tarnfs("rename", "before.orders", "after.sales", *flags)
        names = set(tarnfs("list", *flags).split())
        assert {"before.taken", "after.sales"} <= names and "before.orders" not in names
        orders.upsert(range(5), mount / "after/sales/inbox")
        assert rows(read_views(mount / "after/sales/current")) == orders.rows()

        # A rename moves no file, and this REST server gives a new table of the old name the old
        # one's directory. In a metastore, tarnfs chooses another.
        twin = Orders(tarnfs, "before.orders", *flags)
        twin.churn(50)
        purged = json.loads(tarnfs("drop", "before.orders", *flags, "--purge", "--yes", "--json"))
        assert bool(purged["left"]) == uri.startswith("http")
        tarnfs("verify", "after.sales", *flags)
        kept = json.loads(tarnfs("drop", mount / "after/sales", "--json"))["location"]
        assert tarnfs("list", "after", *flags) == ""
        assert rows(read_views(tarnfs.mount(kept) / "current")) == orders.rows()
        purged = json.loads(tarnfs("drop", "before.taken", *flags, "--purge", "--yes", "--json"))
        assert not os.path.exists(purged["location"])

    def test_a_catalog_that_is_not_there_fails_the_command(self, tarnfs, catalog):
        scheme = catalog[0].split(":")[0]
        message = tarnfs.fails("history", "a.b", "--catalog", f"{scheme}://127.0.0.1:9")
        assert "127.0.0.1:9" in message and "refused" in message


def test_an_older_server_expires_several_snapshots_in_one_commit(tarnfs, warehouse, tmp_path):
    with servers.rest_catalog(tmp_path / "server", warehouse, "older-rest") as uri:
        target = ["old.t", "--catalog", uri, "--warehouse", warehouse]
        tarnfs("create", *target, "--columns", "n int", "--set=tarnfs.grace=0s")
        for n in range(4):
            tarnfs("put", *target, "-", stdin=f"n\n{n}\n")
        tarnfs("expire", *target, "--older-than", "0s", "--retain-last", "1")
        table = RestCatalog("other", uri=uri).load_table("old.t")
        assert len(table.snapshots()) == 1
        assert sorted(table.scan().to_arrow()["n"].to_pylist()) == [0, 1, 2, 3]


def test_another_clients_namespaces_and_commits_appear(tarnfs, rest, rest_warehouse):
    mount = tarnfs.mount(rest_warehouse, "--catalog", rest)
    other = RestCatalog("other", uri=rest)
    other.create_namespace("eu")
    other.create_namespace(("eu", "north"))
    contents = pa.table({"n": [1, 2]})
    theirs = other.create_table(("eu", "north", "a+b 北京"), contents.schema)
    theirs.append(contents)

    assert "eu" in os.listdir(mount.path)
    assert os.listdir(mount / "eu") == ["north"]
    assert os.listdir(mount / "eu/north") == ["a+b 北京"]
    assert not (mount / "eu/south").exists()
    table = mount / "eu/north/a+b 北京"
    (table / "inbox/more.csv").write_text("n\n3\n")
    assert sorted(theirs.refresh().scan().to_arrow()["n"].to_pylist()) == [1, 2, 3]

    theirs.delete("n = 1")
    wait_for(lambda: len(read_views(table / "current")) == 2, "the other client's delete")
    other.drop_table(theirs.name())
    wait_for(lambda: os.listdir(mount / "eu/north") == [], "the table to go")
    wait_for(lambda: tarnfs.run("ddl", table, "--dialect=trino").returncode, "reads to fail")


def test_oauth_credentials_are_exchanged_and_never_shown(tarnfs, rest, rest_warehouse):
    tarnfs.env["TARNFS_CATALOG_CREDENTIAL"] = "client:hunter2-secret"
    with lossy(rest) as proxy:
        # Only a request that carries the token which this server grants can lose its reply.
        proxy.lose_reply_to(b"Bearer client-credentials-token:sub=client")
        tarnfs("create", "oauth.t", "--catalog", proxy.uri, "--columns", "n int")
        assert proxy.lost == 1
        mount = tarnfs.mount(rest_warehouse, "--catalog", proxy.uri)
        (mount / "oauth/t/inbox/a.csv").write_text("n\n1\n")
        shown = [*(mount / ".tarnfs").iterdir(), mount / "oauth/t/table.json"]
        assert not any("hunter2" in file.read_text() for file in shown)
