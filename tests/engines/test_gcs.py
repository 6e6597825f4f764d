"""Google Cloud Storage on fake-gcs-server, which checks no credentials."""

import json
import uuid

import pytest
from harness.relay import Request, relay
from harness.tables import Table

from engines import clouds
from engines.test_azure import (
    ROWS,
    TestStore,
    test_hudis_storage_lock_is_taken_and_released,
    vending,
)

__all__ = ["TestStore", "test_hudis_storage_lock_is_taken_and_released"]


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    with clouds.gcs(tmp_path_factory.mktemp("gcs")) as endpoint:
        yield endpoint


@pytest.fixture
def store(tarnfs, gcs):
    name = f"b-{uuid.uuid4().hex}"
    created = Request("POST", "/storage/v1/b", {}, json.dumps({"name": name}).encode()).send(gcs)
    assert created.status == 200
    tarnfs.env["GOOGLE_BASE_URL"] = gcs
    return f"gs://{name}"


def test_a_catalogs_token_goes_with_every_request(tarnfs, gcs, store):
    Table(tarnfs, f"{store}/t").put(ROWS)
    file, tokens = f"{store}/t/metadata/v2.metadata.json", set()
    metadata = Request("GET", file.removeprefix("gs:/")).send(gcs).body

    def answer(request):
        tokens.add(request.headers.get("authorization"))
        return request.send(gcs)

    tarnfs.env["TARNFS_CATALOG_VENDED_CREDENTIALS"] = "true"
    with relay(answer) as endpoint:
        config = {"gcs.oauth2.token": "vended", "gcs.service.host": endpoint}
        with vending(file, metadata, config) as uri:
            assert "two" in tarnfs("cat", "db.t", "--catalog", uri)
    assert tokens == {"Bearer vended"}
