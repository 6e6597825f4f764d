"""AWS: credentials and Glue on moto, encryption and vended credentials on MinIO."""

import base64
import datetime
import json
import os
import random
import re
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness.ledger import as_rows
from harness.minio import Minio
from harness.product import wait_for
from harness.readers import read_views, rows
from harness.relay import Reply, Request, relay, s3_error
from harness.tables import Table, csv
from pyiceberg.catalog import load_catalog

from engines import clouds
from engines.orders import Orders

ROWS = [(1, "a", 1, "one"), (2, "b", 1, "two")]
COLUMNS = ["--columns", "id bigint, part string, ts bigint, value string", "--key", "id"]
ROLE = "arn:aws:iam::123456789012:role/"


@pytest.fixture(scope="module")
def moto(tmp_path_factory):
    with clouds.moto(tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


@pytest.fixture
def lake(tarnfs, moto):
    """An empty bucket in moto, which `tarnfs` takes for all of AWS."""
    name = f"b-{uuid.uuid4().hex}"
    clouds.aws_client("s3", moto).create_bucket(Bucket=name)
    tarnfs.env["AWS_ENDPOINT_URL"] = moto
    return f"s3://{name}"


def without_keys(tarnfs, config=""):
    del tarnfs.env["AWS_ACCESS_KEY_ID"], tarnfs.env["AWS_SECRET_ACCESS_KEY"]
    Path(tarnfs.env["AWS_CONFIG_FILE"]).write_text(config)


def policy(*actions, **more):
    statement = {"Effect": "Allow", "Action": list(actions)} | (more or {"Resource": "*"})
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})


@contextmanager
def checking_rights(moto):
    """Has moto check each request's signature, and the policies of whoever made it."""

    def unchecked(count):
        Request("POST", "/moto-api/reset-auth", {"content-type": "text/plain"}, count).send(moto)

    unchecked(b"0")
    try:
        yield
    finally:
        unchecked(b"inf")


def test_a_chain_of_roles_has_rights_that_its_user_lacks(tarnfs, moto, lake):
    iam = clouds.aws_client("iam", moto)
    iam.create_user(UserName="ann")
    iam.put_user_policy(UserName="ann", PolicyName="p", PolicyDocument=policy("sts:AssumeRole"))
    key = iam.create_access_key(UserName="ann")["AccessKey"]
    known = {"Condition": {"StringEquals": {"sts:ExternalId": "shared-word"}}}
    for role, rights, more in [("hop", "sts:AssumeRole", {}), ("lake", "glue:*", known)]:
        trust = policy("sts:AssumeRole", Principal={"AWS": "*"}, **more)
        iam.create_role(RoleName=role, AssumeRolePolicyDocument=trust)
        iam.put_role_policy(RoleName=role, PolicyName="p", PolicyDocument=policy(rights))
    tarnfs("create", "roles.t", "--catalog", "glue://", "--warehouse", lake, *COLUMNS)
    without_keys(
        tarnfs,
        f"[profile hop]\nrole_arn = {ROLE}hop\nsource_profile = ann\n"
        f"[profile lake]\nrole_arn = {ROLE}lake\nsource_profile = hop\nexternal_id = shared-word\n"
        f"[profile wrong]\nrole_arn = {ROLE}lake\nsource_profile = hop\nexternal_id = guess\n",
    )
    Path(tarnfs.env["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        f"[ann]\naws_access_key_id = {key['AccessKeyId']}\n"
        f"aws_secret_access_key = {key['SecretAccessKey']}\n"
    )
    command = ["list", "roles", "--catalog", "glue://"]
    with checking_rights(moto):
        tarnfs.env["AWS_PROFILE"] = "lake"
        assert tarnfs(*command).split() == ["iceberg", "roles.t"]
        tarnfs.env["AWS_PROFILE"] = "ann"
        assert "403" in tarnfs.fails(*command)
        tarnfs.env["AWS_PROFILE"] = "wrong"
        assert re.search(f"assuming {ROLE}lake: .*AccessDenied", tarnfs.fails(*command), re.DOTALL)


@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        ("", "does not exist"),
        (f"role_arn = {ROLE}r\nsource_profile = absent", "absent has no credentials"),
        (f"role_arn = {ROLE}r\nsource_profile = loop", "in a circle"),
        (f"role_arn = {ROLE}r\nsource_profile = loop\nmfa_serial = 1", "mfa_serial"),
        (f"role_arn = {ROLE}r\ncredential_source = Ec2InstanceMetadata", "METADATA_DISABLED"),
        ("credential_process = false", "credential process failed"),
    ],
)
def test_a_profile_that_fails_is_not_passed_over(tarnfs, lake, tmp_path, profile, reason):
    loop = f"[profile loop]\nrole_arn = {ROLE}r\nsource_profile = mine\n"
    without_keys(tarnfs, f"{loop}[profile mine]\n{profile}\n")
    # This identity would work.
    (tmp_path / "token").write_text("a-token")
    tarnfs.env |= {"AWS_WEB_IDENTITY_TOKEN_FILE": f"{tmp_path}/token", "AWS_ROLE_ARN": f"{ROLE}r"}
    tarnfs("list", lake)
    tarnfs.env["AWS_PROFILE"] = "mine"
    assert reason in tarnfs.fails("list", lake)


class ShortLives:
    """Stands before a store, and refuses each key once it is `SECONDS` old. Neither moto nor MinIO
    lets a key expire so soon."""

    SECONDS = 6

    def __init__(self, store):
        self.store = store
        self.expiries = {}
        self.refused = []

    def issue(self, key):
        self.expiries[key] = int(time.time()) + self.SECONDS
        return datetime.datetime.fromtimestamp(self.expiries[key], datetime.UTC)

    def __call__(self, request):
        if self.expiries.get(request.key_id(), 0) > time.time():
            return request.send(self.store)
        self.refused.append(request.target)
        return s3_error(400, "ExpiredToken")

    def outlive_keys(self, table):
        """Drops and reads through a mount until the first keys are long gone."""
        expected, end = [], time.time() + 2 * self.SECONDS
        while time.time() < end:
            expected.append((len(expected), "a", 1, "x"))
            (table / f"inbox/{len(expected)}.csv").write_text(csv(expected[-1:]))
            assert rows(read_views(table / "current")) == as_rows(expected)
            time.sleep(0.5)
        assert self.refused == [] and len(self.expiries) >= 3


@pytest.mark.parametrize("source", ["role", "web identity", "process", "container"])
def test_a_mount_outlives_its_temporary_keys(tarnfs, moto, lake, tmp_path, source):
    Table(tarnfs, f"{lake}/t")
    store, asked = ShortLives(moto), []

    def issue(request):
        asked.append(request)
        if source in ("process", "container"):
            key = uuid.uuid4().hex
            keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Token": "t"}
            return Reply(
                200, json.dumps(keys | {"Expiration": store.issue(key).isoformat()}).encode()
            )
        # The platform replaces the token's file from time to time.
        (tmp_path / "token").write_text(f"token-{len(asked)}")
        reply = request.send(moto)
        expiry = store.issue(re.search(rb"<AccessKeyId>(\w+)", reply.body)[1].decode()).isoformat()
        reply.body = re.sub(rb"(?<=<Expiration>)[^<]+", expiry.encode(), reply.body)
        return reply

    with relay(issue) as issuer, relay(store) as endpoint:
        (tmp_path / "token").write_text("token-0")
        profiles = {
            "role": f"role_arn = {ROLE}r\nsource_profile = default\n"
            "aws_access_key_id = own\naws_secret_access_key = own-secret",
            "process": f"credential_process = curl --silent {issuer}",
        }
        without_keys(tarnfs, f"[default]\n{profiles.get(source, '')}")
        tarnfs.env |= {"AWS_ENDPOINT_URL_STS": issuer, "AWS_ENDPOINT_URL_S3": endpoint}
        tarnfs.env |= {
            "web identity": {
                "AWS_WEB_IDENTITY_TOKEN_FILE": f"{tmp_path}/token",
                "AWS_ROLE_ARN": f"{ROLE}r",
            },
            "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": issuer},
        }.get(source, {})
        store.outlive_keys(tarnfs.mount(lake) / "t")
    assert source != "web identity" or b"WebIdentityToken=token-2" in asked[2].body


class Glue:
    """Checks the `VersionId` of an update as Glue does, since moto ignores it."""

    def __init__(self, moto):
        self.moto = moto
        self.client = clouds.aws_client("glue", moto)
        self.turn = threading.Lock()
        self.before_update = lambda: None
        self.replies_to_lose = 0

    def __call__(self, request):
        if request.headers["x-amz-target"] != "AWSGlue.UpdateTable":
            return request.send(self.moto)
        self.before_update()
        update = json.loads(request.body)
        with self.turn:
            table = self.record(update["DatabaseName"], update["TableInput"]["Name"])
            if update.get("VersionId", table["VersionId"]) != table["VersionId"]:
                return Reply(400, b'{"__type": "ConcurrentModificationException"}')
            reply = request.send(self.moto)
        self.replies_to_lose -= 1
        return reply if self.replies_to_lose < 0 else None

    def record(self, database, name):
        return self.client.get_table(DatabaseName=database, Name=name)["Table"]

    def pyiceberg(self, more=()):
        settings = {
            "client.region": "us-east-1",
            "glue.endpoint": self.moto,
            "s3.endpoint": self.moto,
        }
        settings |= {"client.access-key-id": "dummy", "client.secret-access-key": "dummy"}
        return load_catalog("other", type="glue", **settings, **dict(more))


@pytest.fixture
def glue(tarnfs, moto, lake):
    glue = Glue(moto)
    with relay(glue) as endpoint:
        tarnfs.env["AWS_ENDPOINT_URL_GLUE"] = endpoint
        yield glue


def test_pyiceberg_and_tarnfs_share_a_table_in_glue(tarnfs, lake, glue):
    target = ["shared.t", "--catalog", "glue://", "--warehouse", lake]
    tarnfs("create", *target, *COLUMNS, "--write-mode", "copy-on-write")
    assert "already exists" in tarnfs.fails("create", *target, *COLUMNS)
    theirs = glue.pyiceberg().load_table("shared.t")
    first = dict(zip(["id", "part", "ts", "value"], ROWS[0], strict=True))
    theirs.append(pa.Table.from_pylist([first], theirs.schema().as_arrow()))
    table = tarnfs.mount(lake, "--catalog", "glue://", "--refresh", "0s") / "shared/t"
    (table / "inbox/a.csv").write_text(csv(ROWS))
    assert rows(theirs.refresh().scan().to_arrow()) == as_rows(ROWS)
    tarnfs("alter", table, "add-column", "extra", "decimal(9,2)")
    columns = glue.record("shared", "t")["StorageDescriptor"]["Columns"]
    assert (columns[-1]["Name"], columns[-1]["Type"]) == ("extra", "decimal(9,2)")


def test_a_race_or_a_lost_reply_in_glue_commits_each_drop_once(tarnfs, lake, glue):
    target = ["race.t", "--catalog", "glue://", "--warehouse", lake]
    # With no key, a repeated commit would show as a second row.
    tarnfs("create", *target, "--columns", "n int")

    def commit_first():
        glue.before_update = lambda: None
        tarnfs("put", *target, "-", stdin="n\n1\n")

    glue.before_update = commit_first
    tarnfs("put", *target, "-", stdin="n\n2\n")
    glue.replies_to_lose = 1
    tarnfs("put", *target, "-", stdin="n\n3\n")
    assert glue.replies_to_lose <= 0
    found = glue.pyiceberg().load_table("race.t").scan().to_arrow()
    assert sorted(found["n"].to_pylist()) == [1, 2, 3]

    # A commit that lands while the table is renamed must not be left behind.
    glue.before_update = commit_first
    assert "ConcurrentModification" in tarnfs.fails("rename", *target, "moved")
    tarnfs("rename", *target, "moved")
    assert len(glue.pyiceberg().load_table("race.moved").scan().to_arrow()) == 4
    assert glue.pyiceberg().list_tables("race") == [("race", "moved")]


def test_a_new_table_in_glue_keeps_out_of_a_renamed_one_s_directory(tarnfs, lake, glue):
    catalog = ["--catalog", "glue://", "--warehouse", lake]
    tarnfs("create", "reuse.t", *catalog, "--columns", "n int")
    tarnfs("put", "reuse.t", *catalog, "-", stdin="n\n1\n")
    tarnfs("rename", "reuse.t", "old", *catalog)
    tarnfs("create", "reuse.t", *catalog, "--columns", "n int")
    old, new = (glue.pyiceberg().load_table(f"reuse.{name}") for name in ("old", "t"))
    assert new.location() != old.location()
    tarnfs("drop", "reuse.t", *catalog, "--purge", "--yes")
    assert old.refresh().scan().to_arrow()["n"].to_pylist() == [1]


def test_glue_shows_each_format_and_drops_keep_or_purge(tarnfs, moto, lake, glue):
    catalog = ["--catalog", "glue://123456789012", "--warehouse", lake]
    orders = Orders(tarnfs, "all.orders", *catalog)
    orders.churn(100)
    tarnfs("compact", *orders.target)
    for format in ["hudi", "delta", "csv"]:
        if format != "csv":
            Table(tarnfs, f"{lake}/{format}", "--format", format)
        record = {"Name": format, "StorageDescriptor": {"Location": f"{lake}/{format}"}}
        record["Parameters"] = {"spark.sql.sources.provider": format}
        glue.client.create_table(DatabaseName="all", TableInput=record)
    mount = tarnfs.mount(lake, *catalog[:2], "--no-maintenance")
    assert os.listdir(mount / "all") == ["delta", "hudi", "orders"]
    assert rows(read_views(mount / "all/orders/current")) == orders.rows()
    for format in ["hudi", "delta"]:
        (mount / f"all/{format}/inbox/a.csv").write_text(csv(ROWS))
        assert rows(read_views(mount / f"all/{format}/current")) == as_rows(ROWS)

    tarnfs("rename", "all.delta", "other.delta", *catalog)
    tarnfs("drop", "other.delta", *catalog)
    tarnfs("drop", "all.hudi", *catalog, "--purge", "--yes")
    tarnfs("drop", mount / "all/orders", "--purge", "--yes")
    assert "no Iceberg, Hudi or Delta table" in tarnfs.fails("drop", "all.csv", *catalog)
    assert tarnfs("list", "all", *catalog) == ""
    left = clouds.aws_client("s3", moto).list_objects_v2(Bucket=lake[5:])["Contents"]
    assert {file["Key"].split("/")[0] for file in left} == {"delta"}
    assert "two" in tarnfs("cat", f"{lake}/delta")


def test_upkeep_runs_through_a_catalog_on_a_store_with_no_conditions(tarnfs, moto, lake, glue):
    def answer(request):
        is_conditional = request.method == "PUT" and "if-none-match" in request.headers
        return s3_error(400, "NotImplemented") if is_conditional else request.send(moto)

    with relay(answer) as endpoint:
        tarnfs.env["AWS_ENDPOINT_URL_S3"] = endpoint
        target = ["plain.t", "--catalog", "glue://", "--warehouse", lake]
        tarnfs("create", *target, *COLUMNS, "--set", "tarnfs.compaction.min-files=2")
        table = tarnfs.mount(lake, "--catalog", "glue://") / "plain/t"
        for row in ROWS:
            (table / f"inbox/{row[0]}.csv").write_text(csv([row]))
        wait_for(lambda: len(os.listdir(table / "current")) == 1, "a compaction", seconds=120)
        assert rows(read_views(table / "current")) == as_rows(ROWS)


@pytest.mark.parametrize("home", ["wh//t", "wh/t/", "wh//t/"])
def test_keys_with_a_doubled_slash_are_read_updated_and_deleted(tarnfs, moto, lake, glue, home):
    """Iceberg 0.13 added `/data` and `/metadata` to a location without looking at its end."""
    s3, name, top = clouds.aws_client("s3", moto), uuid.uuid4().hex, f"{lake}/{home}"
    catalog = glue.pyiceberg({"py-io-impl": "engines.literal_keys.LiteralKeys"})
    catalog.create_namespace(name)
    contents = pa.table({"id": [1, 2], "value": ["one", "two"]})
    schema = contents.schema.set(0, pa.field("id", pa.int64(), nullable=False))

    folders = {f"write.{it}.path": f"{top}/{it}" for it in ["data", "metadata"]}
    theirs = catalog.create_table(f"{name}.t", schema, location=top, properties=folders)
    theirs.append(contents.cast(schema))
    with theirs.transaction() as change:
        with change.update_schema() as update:
            update.set_identifier_fields("id")
        change.remove_properties(*folders)

    def keys():
        return [it["Key"] for it in s3.list_objects_v2(Bucket=lake[5:]).get("Contents", [])]

    assert sum("//" in key for key in keys()) >= 5
    by_path = tarnfs.mount(lake)
    assert os.listdir(by_path / "wh") == ["t"]
    assert rows(read_views(by_path / "wh/t/current")) == rows(contents)

    target = [f"{name}.t", "--catalog", "glue://"]
    tarnfs("put", *target, "-", stdin="id,value\n2,new\n")
    expected = rows([{"id": 1, "value": "one"}, {"id": 2, "value": "new"}])
    assert rows(theirs.refresh().scan().to_arrow()) == expected
    tarnfs("verify", *target)
    tarnfs("drop", *target, "--purge", "--yes")
    assert keys() == []


def test_a_rest_catalog_gets_requests_that_botocore_would_sign_alike(tarnfs, rest, rest_warehouse):
    seen = []

    def gateway(request):
        seen.append(request)
        if not clouds.is_signed(request, request.headers["host"], "s3tables", "dummy-secret-key"):
            message = "Wrong. The Canonical String was " + request.headers["x-amz-security-token"]
            return Reply(403, json.dumps({"message": message}).encode())
        return request.send(rest)

    with relay(gateway) as uri:
        tarnfs.env |= {"TARNFS_CATALOG_SIGV4": "s3tables", "AWS_SESSION_TOKEN": "hunter2-token"}
        tarnfs.env["TARNFS_CATALOG_TOKEN"] = "bearer-too"
        catalog = ["--catalog", uri, "--warehouse", rest_warehouse]
        tarnfs("create", "signed/a b/t+1", *catalog, *COLUMNS)
        tarnfs("put", "signed/a b/t+1", *catalog, "-", stdin=csv(ROWS))
        assert tarnfs("list", "signed", *catalog) == "iceberg  signed.a b.t+1\n"
        tarnfs("drop", "signed/a b/t+1", *catalog)
        assert {it.method for it in seen} == {"GET", "POST", "DELETE"}
        assert {it.headers["original-authorization"] for it in seen} == {"Bearer bearer-too"}
        tarnfs.env["AWS_SECRET_ACCESS_KEY"] = "another-secret"
        refusal = tarnfs.fails("list", *catalog)
        assert "403" in refusal and "Wrong." in refusal and "hunter2" not in refusal


@pytest.mark.parametrize("form", ["config", "storage-credentials"])
def test_a_mount_outlives_the_keys_that_a_catalog_vends(tarnfs, rest, rest_warehouse, minio, form):
    bucket, store = minio.bucket(), ShortLives(minio.endpoint)
    sts = clouds.aws_client("sts", minio.endpoint, minio.key, minio.secret)
    other = load_catalog("other", type="rest", uri=rest)
    other.create_namespace(form)
    for name in "ab":
        # The server has no client for S3, so its own files stay on disk.
        properties = {"write.metadata.path": f"file:{rest_warehouse}/{form}/{name}"}
        schema = pa.schema(
            {"id": pa.int64(), "part": pa.string(), "ts": pa.int64(), "value": pa.string()}
        )
        other.create_table((form, name), schema, f"{bucket}/{name}", properties=properties)

    def vend(request):
        reply = request.send(rest)
        is_asked = request.headers.get("x-iceberg-access-delegation") == "vended-credentials"
        if is_asked and reply.status == 200 and b'"metadata-location"' in reply.body:
            table = json.loads(reply.body)
            # These keys reach this one table.
            places = [
                f"arn:aws:s3:::{it[5:]}" for it in [bucket, table["metadata"]["location"] + "/*"]
            ]
            rights = policy("s3:*", Resource=places)
            keys = sts.assume_role(RoleArn=f"{ROLE}r", RoleSessionName="test", Policy=rights)[
                "Credentials"
            ]
            expiry = store.issue(keys["AccessKeyId"])
            config = {
                "s3.access-key-id": keys["AccessKeyId"],
                "s3.secret-access-key": keys["SecretAccessKey"],
                "s3.session-token": keys["SessionToken"],
                "s3.session-token-expires-at-ms": f"{expiry.timestamp():.0f}000",
            }
            table[form] = config if form == "config" else [{"prefix": "s3", "config": config}]
            table["config"] = table.get("config", {}) | {"s3.endpoint": endpoint}
            reply.body = json.dumps(table).encode()
        return reply

    with relay(store) as endpoint, relay(vend) as uri:
        without_keys(tarnfs)
        put = ["put", f"{form}.b", "--catalog", uri, "-"]
        assert "no AWS credentials" in tarnfs.fails(*put, stdin=csv(ROWS))
        tarnfs.env["TARNFS_CATALOG_VENDED_CREDENTIALS"] = "true"
        tarnfs(*put, stdin=csv(ROWS))
        mount = tarnfs.mount(rest_warehouse, "--catalog", uri)
        assert os.listdir(mount / f"{form}/b/current")
        store.outlive_keys(mount / f"{form}/a")
        # This table has been idle for longer than its keys lived.
        assert rows(read_views(mount / f"{form}/b/current")) == as_rows(ROWS)
        assert store.refused == []


@pytest.fixture(scope="module")
def encrypting(tmp_path_factory):
    """A MinIO with the KMS key `lake`, and the TLS that customers' keys need."""
    home = tmp_path_factory.mktemp("encrypting")
    (home / "certs").mkdir()
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=minio"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    command += ["-keyout", "private.key", "-out", "public.crt"]
    subprocess.run(command, cwd=home / "certs", check=True, capture_output=True)
    server = Minio(home, MINIO_KMS_SECRET_KEY=f"lake:{base64.b64encode(bytes(32)).decode()}")
    yield server
    server.stop()


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize("kind", ["AES256", "aws:kms", "sse-c"])
def test_every_file_is_encrypted_as_asked(tarnfs, encrypting, tmp_path, kind):
    s3 = clouds.aws_client("s3", encrypting.endpoint, encrypting.key, encrypting.secret)
    s3.create_bucket(Bucket=(name := uuid.uuid4().hex))
    own_key = b"k" * 32
    tarnfs.env |= encrypting.env() | {"AWS_SERVER_SIDE_ENCRYPTION": kind}
    tarnfs.env["SSL_CERT_FILE"] = str(encrypting.directory / "certs/public.crt")
    tarnfs.env |= {
        "aws:kms": {"AWS_SSE_KMS_KEY_ID": "lake"},
        "sse-c": {"AWS_SSE_CUSTOMER_KEY_BASE64": base64.b64encode(own_key).decode()},
    }.get(kind, {})
    # Enough for an upload in parts.
    generator = random.Random(0)
    noise = pa.table({"noise": [generator.randbytes(10_000) for _ in range(1000)]})
    pq.write_table(noise, tmp_path / "a.parquet")
    tarnfs("create", f"s3://{name}/t", "--like", "a.parquet")
    tarnfs("put", f"s3://{name}/t", "a.parquet")
    assert rows(read_views(tarnfs.mount(f"s3://{name}") / "t/current")) == rows(noise)

    files = s3.list_objects_v2(Bucket=name)["Contents"]
    assert max(file["Size"] for file in files) > 8 << 20
    for file in files:
        proof = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": own_key}
        head = s3.head_object(Bucket=name, Key=file["Key"], **(proof if kind == "sse-c" else {}))
        assert head.get("ServerSideEncryption", "sse-c") == kind
        assert ("SSECustomerKeyMD5" in head) == (kind == "sse-c")
        assert head.get("SSEKMSKeyId", "").endswith("lake") == (kind == "aws:kms")
