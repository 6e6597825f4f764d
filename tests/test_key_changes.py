"""Debezium's events from PostgreSQL, which leave out the large values that a change left alone.

`scripts/test-engines kafka` gets the same events from the real systems.
"""

import itertools
import json
import random

import pytest
from harness.readers import read_views, read_with_pyiceberg, rows

PLACEHOLDER = "__debezium_unavailable_value"
LARGE = ("body", "notes")


class Source:
    """A PostgreSQL table with its default replica identity, and the events of its changes."""

    def __init__(self):
        self.rows, self.events, self.positions = {}, [], itertools.count(1)

    def log(self, *events):
        source = {"connector": "postgresql", "lsn": next(self.positions)}
        self.events += [{"source": source, "before": None, "after": None} | it for it in events]

    def insert(self, key):
        version = next(self.positions)
        self.rows[key] = {"id": key, "v": version} | {name: f"{name}{version}" for name in LARGE}
        self.log({"op": "c", "after": self.rows[key]})

    def update(self, key, **changed):
        row = self.rows.pop(key) | changed | {"v": next(self.positions)}
        self.rows[row["id"]] = row
        after = row | {name: PLACEHOLDER for name in LARGE if name not in changed}
        if row["id"] == key:
            self.log({"op": "u", "after": after})
        else:
            self.log(self.deletion(key), {"op": "c", "after": after})

    def delete(self, key):
        del self.rows[key]
        self.log(self.deletion(key))

    def deletion(self, key):
        return {"op": "d", "before": {"id": key, "v": 1, "body": "", "notes": None}}

    def take(self):
        events, self.events = self.events, []
        return events


def lines(events):
    return "".join(f"{json.dumps(event)}\n" for event in events)


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def table(tarnfs, warehouse, source):
    """A table that holds the source's rows 1 to 3."""
    columns = "id int, v int, body string not null, notes string"
    tarnfs("create", warehouse / "t", "--columns", columns, "--key=id", "--ordering=v")
    for key in (1, 2, 3):
        source.insert(key)
    tarnfs("put", warehouse / "t", "-", stdin=lines(source.take()))
    return warehouse / "t"


def test_a_mounted_table_follows_any_changes_in_any_partitions(tarnfs, warehouse, table, source):
    mounted = tarnfs.mount(warehouse, "--refresh=0s") / "t"
    chance = random.Random(7)
    for _ in range(8):
        for step in range(30):
            key, other = chance.sample(range(10), 2)
            changed = {name: f"{name}-{step}" for name in LARGE if chance.random() < 0.2}
            if key not in source.rows:
                source.insert(key)
            elif chance.random() < 0.3:
                source.delete(key)
            else:
                source.update(key, id=key if other in source.rows else other, **changed)
        # A topic keeps the order of each key's events, and no other.
        events = sorted(source.take(), key=lambda it: (it["after"] or it["before"])["id"] % 3)
        (mounted / "inbox/changes.jsonl").write_text(lines(events))
        assert rows(read_views(mounted / "current")) == rows(source.rows.values())


@pytest.mark.parametrize(
    "moves",
    [[(1, 4)], [(1, 4), (4, 5)], [(3, 4), (2, 3), (1, 2)], [(1, 4), (4, 1)], [(1, 1), (1, 4)]],
    ids=str,
)
def test_key_changes_that_come_twice_change_nothing_more(tarnfs, table, source, moves):
    for old, new in moves:
        source.update(old, id=new)
    if 1 not in source.rows:
        source.insert(1)
    for _ in range(2):
        tarnfs("put", table, "-", stdin=lines(source.events))
        assert rows(read_with_pyiceberg(table)) == rows(source.rows.values())


def test_random_batches_that_come_twice_change_nothing_more(tarnfs, table, source):
    chance = random.Random(11)
    for _ in range(60):
        for step in range(chance.randint(1, 5)):
            key, other = chance.sample(range(1, 5), 2)
            if key not in source.rows:
                source.insert(key)
            elif other not in source.rows:
                source.update(key, id=other)
            elif chance.random() < 0.6:
                source.delete(key)
            else:
                source.update(key, body=f"body-{step}")
        events = lines(source.take())
        for _ in range(2):
            tarnfs("put", table, "-", stdin=events)
            found = tarnfs("cat", table, "--format=jsonl").splitlines()
            assert rows(map(json.loads, found)) == rows(source.rows.values()), events


def test_without_an_ordering_column_rows_that_take_each_others_keys_are_refused(
    tarnfs, table, source
):
    tarnfs("alter", table, "unset", "tarnfs.ordering")
    source.delete(2)
    source.update(1, id=2)
    source.insert(1)
    assert "only an ordering column" in tarnfs.fails("put", table, "-", stdin=lines(source.take()))


def test_a_delete_that_comes_twice_still_gives_its_values(tarnfs, table, source):
    source.log(source.deletion(1))
    source.update(1, id=4)
    tarnfs("put", table, "-", stdin=lines(source.take()))
    assert rows(read_with_pyiceberg(table)) == rows(source.rows.values())


def test_a_value_that_is_nowhere_to_be_found_refuses_the_file(tarnfs, table, source):
    source.update(1, id=4)
    source.update(4)
    source.delete(2)
    delete, create, update, unrelated = source.take()
    tarnfs("put", table, "-", stdin=lines([delete]))
    before = rows(read_with_pyiceberg(table))
    for events in ([unrelated, create], [unrelated, update], [delete, create, update]):
        message = tarnfs.fails("put", table, "-", stdin=lines(events))
        assert "line 2: the event leaves out an unchanged value" in message
    assert rows(read_with_pyiceberg(table)) == before
