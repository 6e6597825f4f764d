"""What a mount asks of an object store, and what its cache saves."""

import concurrent.futures
import os
import random
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import lineitem, readers
from harness.ledger import as_rows
from harness.minio import Minio
from harness.relay import Reply, relay, s3_error
from harness.steps import objects
from harness.stores import check_conformance, write_stores
from harness.tables import Table, csv

ROWS = [(1, "a", 1, "one"), (2, "b", 1, "two")]


@pytest.fixture
def table(tarnfs, bucket, tmp_path):
    """A table on S3 with a hundredth of its rows deleted, and its rows' fingerprint."""
    source = lineitem.generate(tmp_path, 0.05)
    sql = readers.connect()
    sql.execute(f"COPY (FROM '{source}' WHERE l_partkey % 100 = 0) TO '{tmp_path}/gone.parquet'")
    tarnfs("create", f"{bucket}/t", "--like", source, "--key", lineitem.KEY)
    tarnfs("put", f"{bucket}/t", source)
    tarnfs("put", f"{bucket}/t", "gone.parquet", "--delete")
    return sql.sql(lineitem.fingerprint(f"'{source}' WHERE l_partkey % 100 <> 0")).fetchall()


def mount_with(tarnfs, bucket, *flags):
    return tarnfs.mount(bucket, "--cache-dir", "blocks", "--no-maintenance", *flags)


def scan(mount):
    views = f"'{mount.path}/t/current/*.parquet'"
    return readers.connect().sql(lineitem.fingerprint(views)).fetchall()


def stored_bytes(tarnfs, minio, bucket):
    entries = readers.pyiceberg_table(f"{bucket}/t", minio).inspect.data_files().to_pylist()
    return sum(entry["file_size_in_bytes"] for entry in entries)


def test_s3_passes_the_conformance_suite(tarnfs, bucket):
    check_conformance(tarnfs, bucket)


def test_listing_reads_no_page_and_one_column_reads_one_column(tarnfs, minio, bucket, table):
    mount = mount_with(tarnfs, bucket)
    [view] = (mount / "t/current").iterdir()
    assert view.stat().st_size > 0
    assert mount.metric("store_read_bytes_total") < 64 << 10
    assert len(pq.read_table(view, columns=["l_quantity"])) == table[0][0]
    assert mount.metric("store_read_bytes_total") < stored_bytes(tarnfs, minio, bucket) / 4


def test_many_readers_fetch_once_and_a_restart_fetches_nothing(tarnfs, minio, bucket, table):
    mount = mount_with(tarnfs, bucket)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(scan, [mount] * 8)) == [table] * 8
    assert mount.metric("store_read_bytes_total") < 1.05 * stored_bytes(tarnfs, minio, bucket)
    mount.unmount()
    mount = mount_with(tarnfs, bucket)
    assert scan(mount) == table
    assert mount.metric("store_read_bytes_total") < 64 << 10


@pytest.mark.parametrize("views", ["lazy", "compact"])
def test_damaged_cache_files_are_rebuilt(tarnfs, bucket, table, views):
    mount = mount_with(tarnfs, bucket, "--views", views)
    assert scan(mount) == table
    mount.unmount()
    for number, entry in enumerate((tarnfs.directory / "blocks/entries").iterdir()):
        data = entry.read_bytes()
        half = len(data) // 2
        flipped = data[:half] + bytes([data[half] ^ 1]) + data[half + 1 :]
        entry.write_bytes(data[:half] if number % 2 else flipped)
    assert scan(mount_with(tarnfs, bucket, "--views", views)) == table


def test_a_table_larger_than_the_cache_reads_inside_it(tarnfs, minio, bucket, table):
    assert stored_bytes(tarnfs, minio, bucket) > 2 * (2 << 20)
    assert scan(mount_with(tarnfs, bucket, "--cache-size", "2MiB")) == table
    kept = (tarnfs.directory / "blocks/entries").iterdir()
    assert 0 < sum(entry.stat().st_size for entry in kept) <= 2 << 20


def test_an_idle_table_costs_no_requests_and_sees_other_writers(tarnfs, bucket, table):
    mount = mount_with(tarnfs, bucket, "--refresh", "200ms")
    assert len(os.listdir(mount / "t/snapshots")) == 2
    before = mount.metric("store_requests_total")
    tarnfs("put", f"{bucket}/t", "gone.parquet")
    time.sleep(1.5)
    assert mount.metric("store_requests_total") == before
    assert len(os.listdir(mount / "t/snapshots")) == 3


@pytest.mark.parametrize(
    ("location", "setting", "message"),
    [
        ("s3://b/t", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "must be an http"),
        ("s3://b/t", {"AWS_ENDPOINT_URL": '"http://127.0.0.1:9"'}, "no quotes"),
        ("s3://b/t", {"AWS_SESSION_TOKEN": "dummy\r"}, "AWS_SESSION_TOKEN holds"),
        ("s3://b b/t", {}, "not a bucket's"),
        ("s3://b/t", {"AWS_ENDPOINT_URL_S3": "127.0.0.1:9"}, "AWS_ENDPOINT_URL_S3 must be an http"),
        (
            "s3://b/t",
            {"AWS_SSE_KMS_KEY_ID": "lake"},
            "only with AWS_SERVER_SIDE_ENCRYPTION=aws:kms",
        ),
        ("s3://b/t", {"AWS_SERVER_SIDE_ENCRYPTION": "kms"}, "must be AES256"),
        ("oss://b/t", {"OSS_ENDPOINT": "http://127.0.0.1:9"}, "OSS_ACCESS_KEY_ID is not set"),
        ("cosn://b/t", {}, "set COS_REGION or COS_ENDPOINT"),
        ("oss://b.localhost/t", {}, "not a host of OSS"),
        (
            "abfss://c@a.dfs.localhost/t",
            {"AZURE_STORAGE_CONNECTION_STRING": "AccountKey=a2V5"},
            "no Azure cloud",
        ),
        ("az://c/t", {"AZURE_STORAGE_CONNECTION_STRING": "hunter2"}, "must be NAME=VALUE"),
    ],
)
def test_a_mistaken_setting_is_named(tarnfs, location, setting, message):
    tarnfs.env |= setting
    assert message in tarnfs.fails("history", location)


def test_two_stores_in_one_mount_have_their_own_endpoints_and_keys(tarnfs, minio, bucket, tmp_path):
    other = Minio(tmp_path / "other", key="other-key", secret="other-secret")
    try:
        cold = other.bucket()
        write_stores(tarnfs, {cold.replace("s3:", "s3a:"): other.env()})
        # A session token in the environment would be refused by the other store, if it were sent.
        tarnfs.env["AWS_SESSION_TOKEN"] = "stale"
        Table(tarnfs, f"{cold}/t", "--format", "delta").put(ROWS)
        del tarnfs.env["AWS_SESSION_TOKEN"]
        # This table's log is in one store, and names files in the other.
        source, sink = other.filesystem(), minio.filesystem()
        for version in range(2):
            name = f"t/_delta_log/{version:020}.json"
            log = source.open_input_stream(f"{cold[5:]}/{name}").read()
            with sink.open_output_stream(f"{bucket[5:]}/{name}") as copy:
                copy.write(log.replace(b'"path":"', f'"path":"{cold}/t/'.encode()))
        mount = tarnfs.mount(bucket)
        assert readers.rows(readers.read_views(mount / "t/current")) == as_rows(ROWS)
    finally:
        other.stop()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["s3://b"]\nAWS_SERVER_SIDE_ENCRYPTON = "AES256"', "ENCRYPTON is not a variable"),
        ('["s3://b/path"]', "with no path"),
        ('["s3://b"]\n["s3a://b"]', "two sections"),
        ('["s3://b"]\nAWS_SECRET_ACCESS_KEY = hunter2-secret', "line 2"),
        (None, "No such file"),
    ],
)
def test_a_mistake_in_the_stores_file_is_named(tarnfs, tmp_path, text, message):
    tarnfs.env["TARNFS_STORES"] = str(tmp_path / "stores.toml")
    if text:
        (tmp_path / "stores.toml").write_text(text)
    said = tarnfs.fails("history", "s3://b/t")
    assert message in said and "TARNFS_STORES" in said and "hunter2" not in said


def test_the_endpoint_for_s3_alone_comes_first(tarnfs, minio, bucket):
    tarnfs.env |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ENDPOINT_URL_S3": minio.endpoint}
    Table(tarnfs, f"{bucket}/t").put(ROWS)
    assert readers.rows(readers.read_with_pyiceberg(f"{bucket}/t", minio)) == as_rows(ROWS)


def test_a_profile_gives_keys_and_an_endpoint(tarnfs, minio, bucket):
    for name in minio.env():
        del tarnfs.env[name]
    Path(tarnfs.env["AWS_CONFIG_FILE"]).write_text(
        f"[default]\nendpoint_url = http://127.0.0.1:9\n"
        f"[profile lake]\nendpoint_url = {minio.endpoint}\n"
        f"aws_access_key_id = {minio.key}\naws_secret_access_key = {minio.secret}\n"
    )
    assert "no AWS credentials were found" in tarnfs.fails("list", bucket)
    tarnfs.env["AWS_PROFILE"] = "lake"
    Table(tarnfs, f"{bucket}/t").put(ROWS)
    assert readers.rows(readers.read_with_pyiceberg(f"{bucket}/t", minio)) == as_rows(ROWS)


@pytest.mark.parametrize("format", ["iceberg", "hudi", "delta"])
@pytest.mark.parametrize("fault", ["ignored", "not implemented"])
def test_no_commit_is_made_where_create_if_absent_fails(tarnfs, minio, bucket, format, fault):
    table = Table(tarnfs, f"{bucket}/t", "--format", format)
    table.put(ROWS)

    def answer(request):
        if "if-none-match" in request.headers and fault == "not implemented":
            return s3_error(400, "NotImplemented")
        reply = request.send(minio.endpoint)
        return Reply(200, headers={"etag": '"0"'}) if reply.status == 412 else reply

    with relay(answer) as endpoint:
        tarnfs.env |= minio.env(endpoint)
        refusal = tarnfs.fails("put", table.location, "-", stdin=csv([(7, "a", 1, "x")]))
        assert "does not honour conditional writes" in refusal
        create = ["create", f"{bucket}/new", "--format", format, "--columns", "id int", "--key=id"]
        assert "does not honour conditional writes" in tarnfs.fails(*create)
        assert table.rows() == ROWS


def test_the_probe_is_deleted_though_the_first_try_fails(tarnfs, minio, bucket):
    failed = []

    def answer(request):
        is_deletion = request.method == "DELETE" or "?delete" in request.target
        if is_deletion and not failed:
            failed.append(request)
            return s3_error(400, "IncompleteBody")
        return request.send(minio.endpoint)

    with relay(answer) as endpoint:
        tarnfs.env |= minio.env(endpoint)
        Table(tarnfs, f"{bucket}/t")
    assert failed and not [key for key in objects(minio, bucket) if ".probe-" in key]


def test_a_buckets_name_cannot_choose_the_host_that_gets_the_keys(tarnfs, warehouse):
    requests = []

    def answer(request):
        requests.append(request)
        return s3_error(403, "AccessDenied")

    with relay(answer) as endpoint:
        tarnfs.env |= {"OSS_ACCESS_KEY_ID": "dummy-id", "OSS_ACCESS_KEY_SECRET": "dummy-secret"}
        tarnfs.env["OSS_ENDPOINT"] = endpoint.replace("127.0.0.1", "localhost")
        # The number is another spelling of 127.0.0.1.
        table = Table(tarnfs, warehouse / "t", write__data__path="oss://2130706433:1/data")
        assert "not a bucket's name" in tarnfs.fails("put", table.location, "-", stdin=csv(ROWS))
    assert requests == []


def test_a_password_in_an_endpoint_is_refused_and_not_repeated(tarnfs, minio, bucket):
    tarnfs.env |= minio.env(minio.endpoint.replace("//", "//user:hunter2@"))
    refusal = tarnfs.fails("list", bucket)
    assert "must not hold a password" in refusal and "hunter2" not in refusal


def test_an_azure_signature_is_kept_to_its_account(tarnfs):
    """The host is in no cloud, so no request is made even if this check fails."""
    del tarnfs.env["AZURE_STORAGE_CONNECTION_STRING"]
    tarnfs.env |= {"AZURE_STORAGE_ACCOUNT_NAME": "mine", "AZURE_STORAGE_SAS_KEY": "sig=dummy"}
    assert "for the Azure account mine" in tarnfs.fails("list", "abfss://c@other.dfs.localhost/wh")


@pytest.mark.parametrize("part", [1, 2])
def test_an_upload_whose_part_fails_is_aborted(tarnfs, minio, bucket, tmp_path, part):
    tarnfs("create", f"{bucket}/t", "--columns", "noise binary")
    noise = random.Random(0)
    pq.write_table(
        pa.table({"noise": [noise.randbytes(10_000) for _ in range(1000)]}), tmp_path / "a.parquet"
    )
    statuses = []

    def answer(request):
        if f"partNumber={part}&" in request.target:
            return s3_error(403, "AccessDenied")
        reply = request.send(minio.endpoint)
        if request.method == "DELETE" and "uploadId" in request.target:
            statuses.append(reply.status)
        return reply

    with relay(answer) as endpoint:
        tarnfs.env |= minio.env(endpoint)
        assert "AccessDenied" in tarnfs.fails("put", f"{bucket}/t", "a.parquet")
    assert statuses == [204]


def test_a_lock_whose_reply_is_reset_is_taken_all_the_same(tarnfs, minio, bucket):
    table = Table(tarnfs, f"{bucket}/t", "--format", "hudi")
    table("adopt", "--lock", "storage")
    writes = []

    def answer(request):
        reply = request.send(minio.endpoint)
        if request.method == "PUT" and "table_lock.json" in request.target:
            writes.append(reply.status)
            return reply if len(writes) > 1 else None
        return reply

    with relay(answer) as endpoint:
        tarnfs.env |= minio.env(endpoint)
        table.put(ROWS)
        assert table.rows() == ROWS
    # The repeat met the first write, and was not taken for another writer's.
    assert writes[:2] == [200, 412]
