"""Servers that several engines' tests use. Each starts once for a file."""

import pytest

from engines import servers


@pytest.fixture(scope="module")
def metastore(tmp_path_factory):
    with servers.metastore(tmp_path_factory.mktemp("metastore")) as uri:
        yield uri


@pytest.fixture(scope="module")
def rest_warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("warehouse")


@pytest.fixture(scope="module")
def rest(tmp_path_factory, rest_warehouse):
    with servers.rest_catalog(tmp_path_factory.mktemp("rest"), rest_warehouse) as uri:
        yield uri
