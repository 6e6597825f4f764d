"""Declared dialects, a nightly full extract, and outboxes, each beside tarnfs's own plain case."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from harness.exchange import settings
from harness.readers import quoted

from bench.rig import Figure, Rig, check_same, medians, run, stored, timed_alone


def loaded(rig: Rig, file: Path, *flags: str) -> tuple[float, object]:
    rig.create(table := rig.new_path(), *flags)
    with rig.mount(table) as mount:
        seconds = timed_alone(run, "cp", file, mount / "inbox")
    return seconds, rig.fingerprint(stored(table))


def load_dialect(rig: Rig) -> Iterator[Figure]:
    source = f"FROM {quoted(rig.source())}"
    plain, other = rig.copy_to(source, ".csv"), rig.new_path(".dat")
    layout = "FORMAT csv, HEADER false, DELIMITER '\x01', DATEFORMAT '%Y%m%d'"
    rig.sql.execute(f"COPY ({source}) TO {quoted(other)} ({layout})")
    columns = ",".join(column[0] for column in rig.sql.sql(f"DESCRIBE {source}").fetchall())
    flags = settings("inbox", encoding="gbk", delimiter=r"\x01", null=r"\N", date_format="%Y%m%d")
    flags += settings("inbox", header="false", columns=columns)
    runs: list[tuple[float, ...]] = []
    for _ in range(rig.runs):
        (ours, rows), (theirs, expected) = loaded(rig, other, *flags), loaded(rig, plain)
        check_same(rows, expected)
        runs.append((ours, theirs))
    ours, theirs = medians(runs)
    yield Figure(r"First load from GBK with `\x01` and a date pattern", ours, "CSV", theirs, 1.2)


def replace(rig: Rig) -> Iterator[Figure]:
    """One row in a hundred differs, and one in a thousand is gone."""
    source, chance = f"FROM {quoted(rig.source())}", "hash(l_orderkey, l_linenumber) % 1000"
    comment = f"if({chance} < 10, 'changed', l_comment) AS l_comment"
    first = rig.copy_to(source, ".csv")
    second = rig.copy_to(f"SELECT * REPLACE ({comment}) {source} WHERE {chance} <> 10", ".csv")
    counts = f"SELECT count(*) FILTER ({chance} < 10), count(*) FILTER ({chance} = 10) {source}"
    runs: list[tuple[float, ...]] = []
    for _ in range(rig.runs):
        rig.create(table := rig.new_path(), *settings("inbox.full", mode="replace"))
        with rig.mount(table) as mount:
            load = timed_alone(run, "cp", first, mount / "inbox")
            runs.append((timed_alone(run, "cp", second, mount / "inbox/full"), load))
            changes = quoted(mount / "changes/main.parquet")
            found = rig.sql.sql(f"SELECT _op, count(*) FROM {changes} GROUP BY 1 ORDER BY 1 DESC")
            [(updates, deletes)] = rig.sql.sql(counts).fetchall()
            check_same(found.fetchall(), [("update", updates), ("delete", deletes)])
    ours, theirs = medians(runs)
    yield Figure("Replace by a CSV that differs in 1% of rows", ours, "first load", theirs, 1.0)


def outbox(rig: Rig) -> Iterator[Figure]:
    def fetch(directory: Path) -> None:
        [file] = directory.iterdir()
        run("mv", file, rig.new_path())

    def seconds(scale: float) -> tuple[float, float, float]:
        rig.create(table := rig.new_path(), *settings("outbox.o", format="csv"))
        with rig.mount(table) as mount:
            run("cp", rig.source(scale), mount / "inbox")
            whole, runs = timed_alone(fetch, mount / "outbox/o"), []
            for _ in range(rig.runs):
                comment = f"'{rig.new_path().name}' AS l_comment"
                newest = f"FROM {quoted(rig.source(scale))} ORDER BY l_orderkey DESC LIMIT 1000"
                run("cp", rig.copy_to(f"SELECT * REPLACE ({comment}) {newest}"), mount / "inbox")
                runs.append(timed_alone(fetch, mount / "outbox/o"))
            run("cp", rig.changed_rows(1000, scale), mount / "inbox")
            scattered = timed_alone(fetch, mount / "outbox/o")
        return whole, statistics.median(runs), scattered

    (whole, recent, scattered), (_, small, _) = seconds(rig.scale), seconds(rig.scale / 10)
    work = "An outbox's file of 1,000 updates"
    yield Figure(f"{work} to the newest rows", recent, "a tenth of the table", small, 2)
    yield Figure(f"{work} to random rows", scattered, "its first file", whole, None)


WORKLOADS = [load_dialect, replace, outbox]
