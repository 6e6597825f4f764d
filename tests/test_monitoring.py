"""`status --check`, the metrics of each table, and the alert rules that are shipped for them."""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from harness.exchange import FORMATS, exchange, settings
from harness.product import wait_for
from harness.tables import Table

every_format = pytest.mark.parametrize("table_format", FORMATS)
RULES = Path(__file__).parents[1] / "prometheus/alerts.yml"


@pytest.fixture(scope="session")
def promtool():
    unpacked = Path(os.environ.get("TARNFS_TOOLS", ""), "prometheus/usr/bin")
    found = shutil.which("promtool") or shutil.which("promtool", path=unpacked)
    if not found:
        pytest.skip("promtool is not on the PATH; scripts/test installs it")
    return found


@pytest.fixture
def firing(promtool, tmp_path):
    """Has promtool check which alerts fire on a mount's metrics, now or some seconds later."""

    def check(mount, *expected, later=0):
        series = []
        for line in (mount / ".tarnfs/metrics").read_text().splitlines():
            name, _, value = line.rpartition(" ")
            if not line.startswith("#"):
                # A test's clock starts at 0, and the rules are evaluated at 3,600.
                shift = time.time() + later - 3600 if "_timestamp_" in name else 0
                series.append({"series": name, "values": f"{float(value) - shift:f}+0x60"})
        samples = [{"labels": f'{{alertname="Tarnfs{name}"}}', "value": 1} for name in expected]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        asked = [{"expr": query, "eval_time": "1h", "exp_samples": samples}]
        test = {"interval": "1m", "input_series": series, "promql_expr_test": asked}
        (tmp_path / "test.yml").write_text(
            json.dumps({"rule_files": [str(RULES)], "tests": [test]})
        )
        command = [promtool, "test", "rules", tmp_path / "test.yml"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    return check


def problems(mount, *flags):
    done = mount.tarnfs.run("status", mount.path, "--check", *flags)
    assert done.returncode == (1 if done.stdout else 0), done.stderr
    return done.stdout.splitlines()


def series_of(text, table):
    return dict(re.findall(rf'^tarnfs_(\w+){{.*table="{table}".*}} (.*)$', text, re.MULTILINE))


def age(tarnfs, pattern, seconds):
    for path in (tarnfs.directory / "state").rglob(pattern):
        os.utime(path, (time.time() - seconds,) * 2)


def test_the_rules_are_valid_and_name_only_metrics_that_exist(tarnfs, promtool):
    subprocess.run([promtool, "check", "rules", RULES], check=True)
    table = exchange(tarnfs, "--set", "tarnfs.max-idle=1h", *settings("outbox.o", format="csv"))
    given = set(re.findall(r"^tarnfs_\w+", (table.mount / ".tarnfs/metrics").read_text(), re.M))
    assert set(re.findall(r"tarnfs_\w+", RULES.read_text())) - given == set()


@every_format
def test_a_table_that_nobody_has_opened_has_its_series(tarnfs, warehouse, table_format):
    outbox = settings("outbox.o", format="csv")
    table = Table(tarnfs, warehouse / "db/t", "--format", table_format, *outbox)
    table.put([(n, "a", 1, "x") for n in range(9)])
    table.put([(0, "a", 2, "y")])
    mount = tarnfs.mount(warehouse, "--no-maintenance")
    assert problems(mount) == []
    found = series_of((mount / ".tarnfs/metrics").read_text(), "db/t")
    assert float(found["table_last_commit_timestamp_seconds"]) == pytest.approx(time.time(), abs=60)
    assert float(found["table_dead_row_share"]) == 0.1
    assert found["table_rejected_drops"] == found["table_waiting_drops"] == "0"
    assert int(found["outbox_lag_commits"]) >= 2
    assert mount.status()["tables"] == []
    shutil.rmtree(table.location)
    time.sleep(1)
    assert problems(mount) == [] and "db/t" not in (mount / ".tarnfs/metrics").read_text()


@every_format
def test_a_rejected_drop_is_caught_until_it_is_dealt_with(tarnfs, firing, table_format):
    table = exchange(tarnfs, "--format", table_format)
    firing(table.mount)
    assert not table.send("a.csv", "id\none\n")
    assert problems(table.mount) == ["t: 1 drop in rejected/"]
    assert json.loads(problems(table.mount, "--json")[0]) == {"problems": problems(table.mount)}
    firing(table.mount, "DropRejected")
    (table.path / "rejected/a.csv").unlink()
    assert problems(table.mount) == []
    firing(table.mount)


@every_format
def test_a_stopped_feed_is_caught_and_upkeep_is_no_sign_of_life(tarnfs, firing, table_format):
    table = exchange(tarnfs, "--format", table_format)
    for name in ["Ada", "Bo"]:
        assert table.send("a.csv", f"id,name\n1,{name}\n{len(name)},x\n")
    fed = table.mount.metric("table_last_commit_timestamp_seconds")
    assert problems(table.mount, "--max-idle", "1h") == []
    time.sleep(1)
    commits = len(tarnfs("history", table.path).splitlines())
    tarnfs("compact", table.path)
    assert len(tarnfs("history", table.path).splitlines()) > commits
    tarnfs("alter", table.path, "add-column", "note", "string")
    tarnfs("alter", table.path, "set", "tarnfs.max-idle=1s")
    [line] = problems(table.mount, "--max-idle", "1h")
    assert line.startswith("t: no commit has changed a row for")
    assert table.mount.metric("table_last_commit_timestamp_seconds") == fed
    tarnfs("alter", table.path, "set", "tarnfs.max-idle=1h")
    assert problems(table.mount) == []
    firing(table.mount)
    firing(table.mount, "FeedStopped", later=7200)
    tarnfs("create", "wh/never", "--columns", "id int")
    assert problems(table.mount, "--max-idle", "1h") == [
        "never: no retained commit has changed a row"
    ]


def test_a_nearly_full_quota_is_caught(tarnfs, warehouse, firing):
    tarnfs("create", "wh/t", "--columns", "id int")
    mount = tarnfs.mount(warehouse, "--state-size", "1MB")
    (mount / "t/inbox/.first").write_bytes(b"x" * 800_000)
    assert problems(mount) == []
    (mount / "t/inbox/.second").write_bytes(b"x" * 150_000)
    [line] = problems(mount)
    assert "nearly full" in line
    firing(mount, "QuotaNearlyFull")


def test_a_drop_that_waits_and_an_outbox_that_lags_are_caught(tarnfs, firing):
    flags = settings("inbox.core", commit_on="marker") + settings("outbox.o", format="csv")
    table = exchange(tarnfs, *flags)
    assert table.send("a.csv", "id\n1\n") and table.send("core/b.csv", "id\n2\n")
    assert problems(table.mount) == [] and table.mount.metric("table_waiting_drops") == 1
    age(tarnfs, "*b.csv", 7200)
    assert problems(table.mount) == ["t: a drop has waited 2h"]
    firing(table.mount, "DropWaiting")
    time.sleep(1)
    assert "the outbox o is" in problems(table.mount, "--max-wait", "0s")[1]
    assert table.send("core/b.csv.done", "rows=1") and table.take("o")
    assert problems(table.mount, "--max-wait", "0s") == []


def test_failing_maintenance_and_an_unreadable_table_are_caught(tarnfs, warehouse, firing):
    table = Table(tarnfs, warehouse / "t", tarnfs__compaction__min_files=2)
    for number in range(3):
        table.put([(number, "a", 1, "x")])
    next((warehouse / "t").rglob("*.parquet")).write_bytes(b"damaged")
    (warehouse / "broken/metadata").mkdir(parents=True)
    (warehouse / "broken/metadata/v1.metadata.json").write_text("{")
    mount = tarnfs.mount(warehouse)
    os.listdir(mount / "t/snapshots")
    wait_for(lambda: mount.metric("table_maintenance_failing"), "a compaction to fail")
    found = [line.split(": ")[:2] for line in problems(mount)]
    assert found == [["broken", "unreadable"], ["t", "maintenance failed"]]
    firing(mount, "MaintenanceFailing", "TableUnreadable")


def test_the_metrics_answer_while_the_store_stalls(tarnfs, bucket, gate):
    tarnfs("create", f"{bucket}/t", "--columns", "id int")
    mount = tarnfs.mount(bucket)
    gate.stall(rb"GET \S+metadata")
    assert mount.metric("cache_capacity_bytes") and gate.met.is_set()
    gate.open()
    assert problems(mount) == []


def test_the_metrics_are_served_over_http(tarnfs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        tarnfs("create", "wh/t", "--columns", "id int")
        assert "--metrics-listen" in tarnfs.fails("mount", "wh", "m", "--metrics-listen", address)
    tarnfs.mount("wh", "--metrics-listen", address)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics") as answer:
        assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        assert series_of(answer.read().decode(), "t")["table_dead_row_share"] == "0"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        direct.open(f"http://{address}/status.json")


@pytest.mark.parametrize("table_format", ["iceberg", "hudi", "delta"])
def test_a_purge_does_not_look_like_a_stopped_feed(tarnfs, table_format):
    flags = ["--key=id", "--set=tarnfs.max-idle=2h", f"--format={table_format}"]
    tarnfs("create", "wh/t", "--columns=id int", *flags)
    tarnfs("put", "wh/t", "-", stdin="id\n1\n2\n")
    assert "no current file" in tarnfs("purge", "wh/t", "-", "--dry-run", stdin="id\n9\n")
    assert "no current file" not in tarnfs("purge", "wh/t", "-", "--yes", stdin="id\n1\n")
    tarnfs("status", tarnfs.mount("wh").path, "--check")


def test_a_misspelt_hidden_column_fails_the_check(tarnfs):
    tarnfs("create", "wh/t", "--columns=id int, tax string")
    (tarnfs.directory / "lake.toml").write_text('[table.t]\nhide-columns = ["taxx"]\n')
    mount = tarnfs.mount("wh", "--config=lake.toml")
    tarnfs.fails("status", mount.path, "--check")
    assert 'tarnfs_table_unreadable{table="t"} 1' in (mount / ".tarnfs/metrics").read_text()
