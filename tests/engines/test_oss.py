"""OSS and COS, which have no emulator. moto stands in, behind a relay that follows the vendors'
rules for hosts and overwrites. That shows what tarnfs sends, not what the real stores do."""

import threading
import uuid
from urllib.parse import urlsplit

import pytest
from harness.relay import relay, s3_error
from harness.tables import Table

from engines import clouds
from engines.test_azure import ROWS, TestStore

__all__ = ["TestStore"]

VARIABLES = {
    "oss": ("OSS", "OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET"),
    "cosn": ("COS", "TENCENTCLOUD_SECRET_ID", "TENCENTCLOUD_SECRET_KEY"),
}


class Vendor:
    """tarnfs reaches it as a proxy, so the host that it asks for need not exist."""

    def __init__(self, moto, prefix):
        self.moto = moto
        self.header = f"x-{prefix.lower()}-forbid-overwrite"
        self.has_versioning = False
        # moto's conditional writes are not atomic.
        self.turn = threading.Lock()

    def __call__(self, request):
        url = urlsplit(request.target)
        bucket, _, host = url.netloc.partition(".")
        if host != "vendor.test" or not clouds.is_signed(
            request, url.netloc, "s3", "vendor-secret"
        ):
            return s3_error(403, "AccessDenied")
        if request.method == "PUT" and {"if-match", "if-none-match"} & set(request.headers):
            return s3_error(400, "NotImplemented")
        if request.headers.get(self.header) == "true" and not self.has_versioning:
            assert self.header in request.headers["authorization"]
            request.headers["if-none-match"] = "*"
        request.target = f"/{bucket}{url.path}?{url.query}"
        del request.headers["host"]
        with self.turn:
            reply = request.send(self.moto)
        return s3_error(409, "FileAlreadyExists") if reply.status == 412 else reply


@pytest.fixture(scope="module")
def moto(tmp_path_factory):
    with clouds.moto(tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


@pytest.fixture(params=VARIABLES)
def scheme(request):
    return request.param


@pytest.fixture
def vendor(tarnfs, moto, scheme):
    prefix, key, secret = VARIABLES[scheme]
    vendor = Vendor(moto, prefix)
    with relay(vendor) as proxy:
        tarnfs.env |= {key: "vendor-key", secret: "vendor-secret", f"{prefix}_PROXY_URL": proxy}
        tarnfs.env[f"{prefix}_ENDPOINT"] = "http://vendor.test"
        yield vendor


@pytest.fixture
def store(moto, scheme, vendor):
    name = f"b-{uuid.uuid4().hex}"
    clouds.aws_client("s3", moto).create_bucket(Bucket=name)
    return f"{scheme}://{name}"


def test_a_bucket_with_versioning_takes_no_commit_by_path(tarnfs, store, vendor):
    table = Table(tarnfs, f"{store}/t")
    table.put(ROWS)
    vendor.has_versioning = True
    assert "versioning" in table.fails("tag", "mine")
    assert table.rows() == ROWS


def test_hudis_storage_lock_is_refused(tarnfs, store):
    table = Table(tarnfs, f"{store}/t", "--format", "hudi")
    assert "cannot replace a file conditionally" in table.fails("adopt", "--lock", "storage")
    table.put(ROWS)
