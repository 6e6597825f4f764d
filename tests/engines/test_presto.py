"""Presto reads the mount through its Hive connector, as Trino does."""

import pytest

from engines.coordinator import coordinator
from engines.test_trino import TestHiveConnector

__all__ = ["TestHiveConnector"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, metastore):
    with coordinator("presto", tmp_path_factory.mktemp("presto"), metastore) as node:
        yield node
