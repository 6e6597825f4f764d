"""Flink's file sink into an inbox, and tables that its Iceberg sink upserts."""

import json
import os
import subprocess

import pytest
from harness.readers import read_views, rows

from engines.flink import command


@pytest.fixture(scope="module")
def flink(tmp_path_factory):
    """Runs a job to its end."""
    classes = tmp_path_factory.mktemp("classes")
    return lambda *arguments: subprocess.run(command(classes, *arguments), check=True)


def test_the_file_sink_gives_each_row_once_across_a_restart(tarnfs, warehouse, flink):
    # With no key, a part that was committed twice would show.
    tarnfs("create", warehouse / "t", "--columns", "id bigint, attempt int")
    table = tarnfs.mount(warehouse) / "t"
    flink("FlinkFiles", f"file://{table}/inbox", 4000)
    found = read_views(table / "current")
    assert sorted(found["id"].to_pylist()) == list(range(1, 4001))
    assert set(found["attempt"].to_pylist()) == {0, 1}
    assert os.listdir(table / "rejected") == []


def test_a_table_that_the_iceberg_sink_upserts_reads_rightly(tarnfs, warehouse, flink):
    flink(
        "FlinkSql",
        f"""CREATE CATALOG lake WITH (
            'type' = 'iceberg', 'catalog-type' = 'hadoop', 'warehouse' = 'file://{warehouse}')""",
        "CREATE DATABASE lake.db",
        """CREATE TABLE lake.db.t (id INT, k INT, v STRING, PRIMARY KEY (id, k) NOT ENFORCED)
            PARTITIONED BY (k) WITH ('format-version' = '2', 'write.upsert.enabled' = 'true')""",
        "INSERT INTO lake.db.t VALUES (1, 0, 'a'), (2, 0, 'b'), (3, 1, 'c'), (1, 0, 'again')",
        "INSERT INTO lake.db.t VALUES (2, 0, 'later'), (4, 1, 'd'), (3, 0, 'another key')",
    )
    expected = {(1, 0): "again", (2, 0): "later", (3, 1): "c", (4, 1): "d", (3, 0): "another key"}
    table = tarnfs.mount(warehouse) / "db/t"

    def check():
        wanted = rows({"id": key, "k": k, "v": v} for (key, k), v in expected.items())
        assert rows(read_views(table / "current")) == wanted

    check()
    assert json.loads((table / "table.json").read_text())["key"] == ["id", "k"]
    (table / "inbox/ours.csv").write_text("id,k,v\n2,0,ours\n")
    expected[2, 0] = "ours"
    check()
    tarnfs("compact", warehouse / "db/t")
    tarnfs("verify", warehouse / "db/t")
    assert len(tarnfs("cat", warehouse / "db/t", "--format", "jsonl").splitlines()) == 5
