"""Tables that Spark writes with Hudi 0.15 and 1.1 read through a mount as they do in Spark."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from harness.readers import read_views, rows

from engines.hudi_tables import SCRIPTS


@pytest.fixture(scope="module", params=["hudi-0", "hudi-1"])
def written(request, tmp_path_factory):
    """Each release runs in a process of its own, which can start only one Spark."""
    home = tmp_path_factory.mktemp(request.param)
    script = [sys.executable, "-m", "engines.hudi_tables", request.param]
    subprocess.run(
        [*script, home / "wh", home / "answers"], cwd=Path(__file__).parents[1], check=True
    )
    return home


@pytest.mark.parametrize("views", ["lazy", "compact"])
def test_every_snapshot_has_the_rows_that_spark_read(tarnfs, written, views):
    mount = tarnfs.mount(written / "wh", "--views", views)
    tables = sorted((written / "answers").iterdir())
    assert len(tables) >= len(SCRIPTS) - 1
    for table in tables:
        compared = 0
        for answer in sorted(table.iterdir()):
            name = f"snapshots/{answer.name}" if answer.name.isdigit() else answer.name
            directory = mount / table.name / name
            if table.name == "archived" and answer.name.isdigit() and not directory.exists():
                continue
            expected = rows(pq.read_table(answer))
            assert rows(read_views(Path(f"{directory}.flat"))) == expected, directory
            compared += 1
        assert compared > 2, table.name
    assert mount.errors() == ""


def test_archived_commits_are_no_longer_snapshots(tarnfs, written):
    first = min(answer.name for answer in (written / "answers/archived").iterdir())
    assert not (tarnfs.mount(written / "wh") / f"archived/snapshots/{first}").exists()
