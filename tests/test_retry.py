"""`tarnfs retry` and `put --dry-run`."""

import json
import subprocess

import pytest
from harness.events import lines, wal2json
from harness.exchange import FORMATS, Exchange, exchange, settings

every_format = pytest.mark.parametrize("table_format", FORMATS)
ROUTE = '[[route]]\nfrom = "shop.*"\nto = "{table}"\n'


@every_format
def test_retry_keeps_the_order_of_arrival_through_edits_failures_and_a_restart(
    tarnfs, table_format
):
    table = exchange(tarnfs, "--format", table_format)
    assert not table.send("z.csv", "id,name,note\n1,first,x\n2,Bo,x\n")
    assert not table.send("m.csv", "id,name,balance\n1,second,ten\n")
    assert not table.send("delete/a.csv", "id,note\n2,x\n")
    assert "stopped at rejected/z.csv" in tarnfs.fails("retry", table.path)
    tarnfs("alter", table.path, "add-column", "note", "string")
    done = tarnfs.run("retry", table.path, "--json")
    assert json.loads(done.stdout) == {"committed": ["z.csv"], "left": ["m.csv", "a.csv"]}
    assert done.returncode == 1 and '"ten"' in done.stderr
    assert table.lines() == ["1,first,,,x", "2,Bo,,,x"]

    subprocess.run(["sed", "-i~", "s/ten/10/", table.path / "rejected/m.csv"], check=True)
    table.mount.unmount()
    table = Exchange(tarnfs.mount("wh", at=table.mount.path))
    said = tarnfs("retry", table.path / "rejected").splitlines()
    assert said == ["m.csv: committed", "a.csv: committed", "2 drops committed, 0 left"]
    assert table.lines() == ["1,second,10.00,,x"]
    assert [path.name for path in (table.path / "rejected").iterdir()] == ["m.csv~"]


def test_retry_does_not_vouch_for_a_file_whose_writer_was_killed(tarnfs):
    table = exchange(tarnfs)
    script = "(printf 'id,balance\\n1,10'; kill -9 $BASHPID) > cut.csv"
    subprocess.run(["bash", "-c", script], cwd=table.path / "inbox", check=False)
    assert table.lines() == []
    assert "may be incomplete" in tarnfs.fails("retry", table.path)
    assert table.lines() == []


def test_retry_stops_at_a_drop_that_must_wait_for_its_marker(tarnfs):
    table = exchange(tarnfs, *settings("inbox.core", commit_on="marker"))
    assert table.send("core/a.csv", "id,note\n1,old\n")
    assert not table.send("core/a.csv.done", "rows=1\n")
    assert not table.send("b.csv", "id,note\n1,new\n")
    tarnfs("alter", table.path, "add-column", "note", "string")
    assert "waits for its marker" in tarnfs.fails("retry", table.path)
    assert table.send("core/a.csv.done", "rows=1\n")
    tarnfs("retry", table.path)
    assert table.lines() == ["1,,,,new"]
    assert "not a table's directory" in tarnfs.fails("retry", "wh/t")


@every_format
def test_a_dry_run_gives_the_counts_and_faults_and_leaves_nothing(tarnfs, tmp_path, table_format):
    shape = ["--columns", "id bigint, ts bigint, v int", "--key", "id", "--ordering", "ts"]
    guards = settings("inbox", duplicates="skip", max_bad_rows=1, max_deletes=1)
    tarnfs("create", "wh/t", *shape, *guards, "--format", table_format)
    first, second = "id,ts,v\n1,5,1\n2,5,1\n3,5,1\n", "id,ts,v\n1,6,2\n2,4,2\n4,1,2\n5,1,x\n"
    tarnfs("put", "wh/t", "-", stdin=first)

    def files():
        return {
            path for path in tmp_path.rglob("*") if path.is_file() and "cache" not in path.parts
        }

    before, dry_run = files(), ["put", "wh/t", "-", "--dry-run"]
    done = tarnfs.run(*dry_run, stdin=second)
    assert done.stdout == "would commit: 1 inserted, 1 updated, 0 deleted, 1 stale\n"
    assert "line 5, column v" in done.stderr and "1 bad row" in done.stderr
    assert "would be skipped" in tarnfs(*dry_run, stdin=first)
    assert "max-deletes" in tarnfs.fails(*dry_run, "--replace", stdin="id,ts\n1,9\n")
    assert "line 3" in tarnfs.fails(*dry_run, stdin="id,ts,v\n1,6,x\n2,6,y\n")
    planned = json.loads(tarnfs(*dry_run, "--json", stdin=second))
    assert files() == before
    real = json.loads(tarnfs("put", "wh/t", "-", "--json", stdin=second))
    assert planned == real | {"snapshot": None, "dry_run": True}


@every_format
def test_a_routed_dry_run_makes_widens_and_commits_nothing(tarnfs, warehouse, table_format):
    shape = ["--columns", "id int, qty int", "--key", "id", "--format", table_format]
    tarnfs("create", "wh/orders", *shape, "--set", "tarnfs.schema.auto-add=true")
    tarnfs("put", "wh/orders", "-", stdin="id,qty\n1,1\n")
    (tarnfs.directory / "lake.toml").write_text(ROUTE + "create = true\n")
    orders = [wal2json("orders", n, id=("bigint", n), qty=("numeric(14,2)", 0.5)) for n in [1, 2]]
    stream = lines(*orders, wal2json("items", 3, id=("integer", 1)))
    put = ["put", "wh", "-", "--config", "lake.toml", "--json"]
    files = lambda: {path for path in warehouse.rglob("*") if path.is_file()}  # noqa: E731
    before = files()
    dry = json.loads(tarnfs(*put, "--dry-run", stdin=stream))
    assert files() == before and dry["new_tables"] == ["items"]
    real = json.loads(tarnfs(*put, stdin=stream))
    assert dry["tables"]["orders"] == real["tables"]["orders"] | {"snapshot": None}
    assert (dry["inserted"], dry["updated"]) == (1, 1)
    assert json.loads(tarnfs(*put, "--dry-run", stdin=stream))["duplicate"]


def test_retry_takes_a_mirror_s_drops(tarnfs):
    tarnfs("create", "wh/orders", "--columns", "id int", "--key", "id")
    (tarnfs.directory / "lake.toml").write_text(ROUTE)
    mount = tarnfs.mount("wh", "--config", "lake.toml")
    with pytest.raises(OSError):
        (mount / "_inbox/a.jsonl").write_text(lines(wal2json("items", 1, id=("integer", 1))))
    assert "no such table" in tarnfs.fails("retry", mount.path)
    tarnfs("create", "wh/items", "--columns", "id int", "--key", "id")
    assert "1 drop committed" in tarnfs("retry", mount / "_rejected")
    assert tarnfs("cat", "wh/items") == "id\n1\n"


def test_retry_does_not_pass_bad_rows_off_as_committed(tarnfs):
    table = exchange(tarnfs, *settings("inbox", max_bad_rows=1))
    assert table.send("a.csv", "id\n1\ntwo\n")
    for _ in range(2):
        done = tarnfs.run("retry", table.path, "--json")
        [kept] = table.path.glob("rejected/*.bad")
        assert done.returncode == 1 and kept.name in done.stderr
        assert json.loads(done.stdout)["left"] == [kept.name]
    kept.write_text("id\n2\n")
    assert json.loads(tarnfs("retry", table.path, "--json"))["left"] == []
    assert table.lines() == ["1,,,", "2,,,"]
