"""Azure Storage on Azurite, Microsoft's emulator of its blob interface."""

import datetime
import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from harness.ledger import as_rows
from harness.readers import connect, read_views, rows
from harness.relay import Reply, relay
from harness.stores import check_conformance, write_stores
from harness.tables import Table, csv

from engines import clouds
from engines.clouds import AZURE_ACCOUNTS

ROWS = [(1, "a", 1, "one"), (2, "b", 1, "two")]


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    with clouds.azurite(tmp_path_factory.mktemp("azurite")) as endpoint:
        yield endpoint


def connection_string(azurite, account):
    key = AZURE_ACCOUNTS[account]
    return f"AccountName={account};AccountKey={key};BlobEndpoint={azurite}/{account};"


def new_container(azurite, account, name):
    blob = clouds.library("azure-client", "azure.storage.blob")
    service = blob.BlobServiceClient.from_connection_string(connection_string(azurite, account))
    return service.create_container(name)


@pytest.fixture
def container(tarnfs, azurite):
    """An empty container of the account `hot`, which `tarnfs` has a connection string for."""

    tarnfs.env["AZURE_STORAGE_CONNECTION_STRING"] = connection_string(azurite, "hot")
    return new_container(azurite, "hot", uuid.uuid4().hex)


@pytest.fixture
def store(container):
    return f"abfss://{container.container_name}@hot.dfs.core.windows.net"


class TestStore:
    """What every cloud's store must do."""

    def test_it_passes_the_conformance_suite(self, tarnfs, store):
        check_conformance(tarnfs, store)

    @pytest.mark.parametrize("format", ["iceberg", "hudi", "delta"])
    def test_racing_mounts_lose_nothing_and_upkeep_works(self, tarnfs, store, format):
        table = Table(tarnfs, f"{store}/wh/t", "--format", format, tarnfs__grace="0s")
        table.put(ROWS)
        mounts = [tarnfs.mount(f"{store}/wh", "--refresh=0s", "--no-maintenance") for _ in range(2)]
        dropped = [[(10 * side + n, "a", 1, "new") for n in range(3)] for side in (1, 2)]

        def drop(mount, new):
            for row in new:
                (mount / f"t/inbox/{row[0]}.csv").write_text(csv([row, (1, "a", row[0], "later")]))

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(drop, mounts, dropped))
        expected = as_rows([(1, "a", 22, "later"), ROWS[1], *dropped[0], *dropped[1]])
        assert rows(read_views(mounts[0] / "t/current")) == expected

        table("compact")
        assert table("expire", "--older-than", "0s", "--retain-last", "1")["files"]
        table("verify")
        assert rows(read_views(mounts[1] / "t/current")) == expected
        assert table("drop", "--purge", "--yes")["left"] == []
        assert tarnfs("list", store) == ""


def test_hudis_storage_lock_is_taken_and_released(tarnfs, store):
    table = Table(tarnfs, f"{store}/t", "--format", "hudi")
    table("adopt", "--lock", "storage")
    for row in ROWS:
        table.put([row])
    assert table.rows() == ROWS
    planned = table("drop", "--purge", "--dry-run")["deleted"]
    assert f"{store}/t/.hoodie/.locks/table_lock.json" in planned


def test_every_form_of_url_names_the_same_table(tarnfs, container, store, tmp_path):
    Table(tarnfs, f"{store}/t")
    name = container.container_name
    forms = [f"{it}://{name}@hot.blob.core.windows.net" for it in ["wasbs", "wasb", "az"]]
    forms += [f"abfs://{name}@hot.dfs.core.windows.net"]
    expected = [(key, "a", 1, form) for key, form in enumerate(forms)]
    for row in expected:
        (tarnfs.mount(row[3]) / "t/inbox/a.csv").write_text(csv([row]))
    assert rows(read_views(tarnfs.mount(f"az://{name}") / "t/current")) == as_rows(expected)

    # Arrow cannot read such URLs, so DuckDB reads a copy that Azure's own client makes.
    for blob in container.list_blob_names():
        (tmp_path / blob).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / blob).write_bytes(container.download_blob(blob).readall())
    scan = f"FROM iceberg_scan('{tmp_path}/t', allow_moved_paths = true)"
    theirs = connect("avro", "iceberg").sql(scan).to_arrow_table()
    assert rows(theirs) == as_rows(expected)
    snapshots = json.loads((tmp_path / "t/metadata/v5.metadata.json").read_text())["snapshots"]
    assert all(snapshot["manifest-list"].startswith(f"{store}/t/") for snapshot in snapshots)


def shared_access_signature(container, rights):
    blob = clouds.library("azure-client", "azure.storage.blob")
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    name, key = container.container_name, AZURE_ACCOUNTS["hot"]
    return blob.generate_container_sas("hot", name, key, permission=rights, expiry=expiry)


def test_a_shared_access_signature_is_used_and_never_shown(tarnfs, azurite, container, store):
    def sign(rights):
        signature = shared_access_signature(container, rights)
        text = f"BlobEndpoint={azurite}/hot;SharedAccessSignature={signature}"
        tarnfs.env["AZURE_STORAGE_CONNECTION_STRING"] = text
        return signature

    sign("racwdl")
    table = Table(tarnfs, f"{store}/t")
    table.put(ROWS)
    signature = sign("rl")
    assert table.rows() == ROWS
    refusal = table.fails("tag", "mine", "--log-level", "debug")
    assert "403" in refusal and signature.partition("sig=")[2][:12] not in refusal


def test_another_account_needs_its_own_section(tarnfs, azurite, container):
    # Both accounts have a container of this name.
    theirs = new_container(azurite, "cold", container.container_name)
    cold = f"{container.container_name}@cold.%s.core.chinacloudapi.cn"
    assert "TARNFS_STORES" in tarnfs.fails("list", f"abfss://{cold % 'dfs'}")
    section = {"AZURE_STORAGE_CONNECTION_STRING": connection_string(azurite, "cold")}
    write_stores(tarnfs, {f"abfss://{cold % 'dfs'}": section})
    Table(tarnfs, f"wasbs://{cold % 'blob'}/t").put(ROWS)
    assert list(theirs.list_blob_names()) and not list(container.list_blob_names())


def test_a_blob_with_a_doubled_slash_is_read(tarnfs, container, store):
    table = Table(tarnfs, f"{store}/t", "--format", "delta")
    table.put(ROWS)
    for name in list(container.list_blob_names()):
        container.upload_blob(name.replace("/", "//", 1), container.download_blob(name).readall())
        container.delete_blob(name)
    mount = tarnfs.mount(store)
    assert "t" in os.listdir(mount.path)
    assert rows(read_views(mount / "t/current")) == as_rows(ROWS)


def test_a_table_names_files_under_another_scheme(tarnfs, container, store):
    table = Table(tarnfs, f"{store}/t", "--format", "delta")
    table.put(ROWS)
    commit = f"t/_delta_log/{1:020}.json"
    older = f'"path":"wasbs://{container.container_name}@hot.blob.core.windows.net/t/'
    log = container.download_blob(commit).readall().replace(b'"path":"', older.encode())
    container.upload_blob(commit, log, overwrite=True)
    assert table.rows() == ROWS


def test_a_container_that_is_not_there_is_named(tarnfs, container):
    assert "no such bucket" in tarnfs.fails("create", "az://absent/t", "--columns", "id int")


@contextmanager
def vending(metadata_file, metadata, config):
    """A catalog whose one table, `db.t`, comes with credentials."""
    table = {"metadata-location": metadata_file, "metadata": json.loads(metadata), "config": config}
    with relay(
        lambda it: Reply(200, json.dumps(table if "/t" in it.target else {}).encode())
    ) as uri:
        yield uri


def test_a_catalogs_signature_takes_the_place_of_a_key(tarnfs, azurite, container, store):
    Table(tarnfs, f"{store}/t").put(ROWS)
    signature = shared_access_signature(container, "rl")
    metadata = container.download_blob(file := "t/metadata/v2.metadata.json").readall()
    wrong_key = f"AccountName=hot;AccountKey=a2V5;BlobEndpoint={azurite}/hot"
    tarnfs.env["AZURE_STORAGE_CONNECTION_STRING"] = wrong_key
    config = {"adls.sas-token.hot.dfs.core.windows.net": signature}
    with vending(f"{store}/{file}", metadata, config) as uri:
        assert "403" in tarnfs.fails("cat", "db.t", "--catalog", uri)
        tarnfs.env["TARNFS_CATALOG_VENDED_CREDENTIALS"] = "true"
        assert sorted(tarnfs("cat", "db.t", "--catalog", uri).split()) == sorted(csv(ROWS).split())
