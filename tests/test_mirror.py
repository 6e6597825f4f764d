"""Routes, `_inbox/` and `_synced`. engines/test_mirror.py has the same against real databases."""

import errno
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.events import canal, debezium, lines, maxwell, wal2json
from harness.product import binary, wait_for

FORMATS = ["iceberg", "hudi", "delta"]
ROUTES = """
[[route]]
from = "shop.audit"
skip = true

[[route]]
from = "shop.orders_*"
to = "ods/orders"

[[route]]
from = "shop.*"
to = "ods/{table}"
create = true
"""
SCHEMA = """
CREATE TABLE `orders` (`id` int(11) NOT NULL, `total` decimal(9,2),
  PRIMARY KEY (`id`)) ENGINE=InnoDB;
CREATE TABLE `customers` (`id` int PRIMARY KEY, `name` varchar(20) NOT NULL);
"""


def mirror(tarnfs, *flags, schema=SCHEMA, warehouse="wh"):
    (tarnfs.directory / "tarnfs.toml").write_text(ROUTES)
    tarnfs("create", f"{warehouse}/ods", "--ddl", "-", *flags, stdin=schema)
    return tarnfs.mount(warehouse, "--config", "tarnfs.toml", "--refresh", "0s")


def table(mount, name):
    found = map(json.loads, (mount / f"ods/{name}/current.jsonl").read_text().splitlines())
    return sorted(tuple(v for k, v in row.items() if k != "_source_position") for row in found)


def commits(mount, name):
    return (mount / f"ods/{name}/history.jsonl").read_text().count('"sources"')


def refusal(inbox, text):
    with pytest.raises(OSError) as failure:
        (inbox / "bad.jsonl").write_text(text)
    assert failure.value.errno == errno.EINVAL
    rejected = inbox.with_name(inbox.name.replace("inbox", "rejected"))
    reason = (rejected / "bad.jsonl.error").read_text()
    for name in os.listdir(rejected):
        (rejected / name).unlink(missing_ok=True)
    return reason


def order(position, key, total, name="orders_00"):
    return debezium(name, position, None, {"id": key, "total": total})


def customer(position, key, name="Ada"):
    return debezium("customers", position, None, {"id": key, "name": name})


@pytest.mark.parametrize("table_format", FORMATS)
def test_each_table_gets_one_commit_and_synced_pins_them_all(tarnfs, table_format):
    mount = mirror(tarnfs, "--format", table_format, "--ordering", "source-position")
    assert sorted(os.listdir(mount.path)) == [".tarnfs", "_inbox", "_synced", "ods"]
    assert os.listdir(mount / "_synced") == os.listdir(mount / "_inbox") == []
    first = [
        order(1, 1, 1.5),
        customer(2, 1),
        order(3, 2, 2.5, "orders_15"),
        order(4, 9, 9, "audit"),
    ]
    (mount / "_inbox/1.jsonl").write_text(lines(*first))
    pinned = (mount / "_synced").resolve()
    (mount / "_inbox/2.jsonl").write_text(lines(debezium("customers", 5, {"id": 1}, None)))
    assert (table(mount, "orders"), table(mount, "customers")) == ([(1, 1.5), (2, 2.5)], [])
    assert (commits(mount, "orders"), commits(mount, "customers")) == (1, 2)
    assert "Ada" in (mount / f"{(pinned / 'ods/customers').resolve()}.csv").read_text()
    assert (mount / "_synced/ods/customers").resolve() == (
        mount / "ods/customers/refs/main"
    ).resolve()
    assert json.loads((mount / "_receipts/1.jsonl.json").read_text())["inserted"] == 3

    # Neither a replay nor a dump brings the customer back, and a later insert does.
    (mount / "_inbox/1.jsonl").write_text(lines(*first))
    (mount / "ods/customers/inbox/dump/customers.txt").write_text("1\tAda\n2\t\\N\n")
    assert table(mount, "customers") == [(2, None)]
    (mount / "_inbox/3.jsonl").write_text(lines(customer(6, 1, "Back"), customer(7, 2)))
    assert table(mount, "customers") == [(1, "Back"), (2, "Ada")]


def test_a_file_is_checked_whole_before_anything_changes(tarnfs):
    mount = mirror(tarnfs)
    good = [order(1, 1, 1), wal2json("fresh", 2, id=("integer", 1))]
    elsewhere = wal2json("t", 3, id=("integer", 1)) | {"schema": "other"}
    for bad, reason in [
        (elsewhere, 'line 3: no route matches "other.t"'),
        (customer(3, "one"), "ods/customers: bad.jsonl: line 3: column id"),
        (wal2json("../up", 3, id=("integer", 1)), "cannot name a directory"),
        (debezium("keyless", 3, None, {"id": 1}), "do not name a primary key"),
        ({"id": 1}, "line 3: this is not an event"),
        ({"action": "T", "schema": "shop", "table": "orders"}, "truncate"),
        ({"source": {"db": "shop", "table": "orders"}, "ddl": "TRUNCATE orders"}, "truncate"),
        (canal("orders", "MERGE", {"id": "int"}, [{"id": "1"}]), "is not INSERT"),
        (customer(3, "007"), "retype-column id string"),
        (wal2json("customers", 3, "U", id=("integer", 7)), "no row to take it from"),
    ]:
        assert reason in refusal(mount / "_inbox", lines(*good, bad))
    assert sorted(os.listdir(mount / "ods")) == ["customers", "orders"]
    assert commits(mount, "orders") == 0


def test_a_hudi_table_whose_creation_was_killed_is_finished(tarnfs):
    mount = mirror(tarnfs)
    tarnfs("create", "whole", "--columns=id int", "--key=id", "--format=hudi")
    (decisions := tarnfs.directory / "wh/ods/fees/.hoodie/_tarnfs").mkdir(parents=True)
    shutil.copy(tarnfs.directory / "whole/.hoodie/_tarnfs/1.json", decisions)
    (tarnfs.directory / "tarnfs.toml").write_text(f'{ROUTES}format = "hudi"\n')
    stream = lines(wal2json("fees", 1, id=("integer", 7)))
    tarnfs("put", "wh", "-", "--config=tarnfs.toml", stdin=stream)
    assert table(mount, "fees") == [(7,)]


def test_a_schema_that_repeats_changes_nothing(tarnfs):
    def wrapped(event, extra=""):
        schema = {"type": "struct", "fields": [], "name": event["source"]["table"]}
        text = json.dumps({"schema": schema, "payload": event}, separators=(",", ":"))
        return f"{text[:-1]}{extra}}}\n"

    mount = mirror(tarnfs)
    stream = "".join(map(wrapped, [order(1, 1, 1), customer(2, 1), order(3, 2, 2), customer(4, 2)]))
    assert "line 5" in refusal(mount / "_inbox", stream + wrapped(customer(5, 3), ",oops"))
    (mount / "_inbox/a.jsonl").write_text(stream)
    assert table(mount, "orders") == [(1, 1), (2, 2)]
    assert table(mount, "customers") == [(1, "Ada"), (2, "Ada")]


def test_only_a_route_that_names_its_table_merges_source_tables(tarnfs):
    mount = mirror(tarnfs, schema="CREATE TABLE public.customers (id int PRIMARY KEY, name text)")
    events = [customer(1, 1), debezium("customers", 2, {"id": 1}, None)]
    for event, schema in zip(events, ["public", "archive"], strict=True):
        event["source"]["schema"] = schema
    (mount / "_inbox/a.jsonl").write_text(lines(events[0]))
    assert "archive.customers" in refusal(mount / "_inbox", lines(events[1]))
    assert table(mount, "customers") == [(1, "Ada")]


def test_a_skipped_table_may_be_truncated_and_sent_again_once_it_has_a_route(tarnfs):
    mount = mirror(tarnfs, schema=SCHEMA + "CREATE TABLE audit (id int PRIMARY KEY, total int)")
    (mount / "_inbox/a.jsonl").write_text(
        lines({"action": "T", "schema": "shop", "table": "audit"})
    )
    (mount / "_inbox/b.jsonl").write_text(stream := lines(order(1, 1, 1, "audit"), customer(2, 1)))
    (tarnfs.directory / "all.toml").write_text('[[route]]\nfrom = "*"\nto = "ods/{table}"')
    tarnfs("put", "wh", "-", "--config=all.toml", stdin=stream)
    assert table(mount, "audit") == [(1, 1)]


@pytest.mark.parametrize("table_format", FORMATS)
def test_a_new_dump_mends_a_gap_in_the_stream(tarnfs, table_format):
    flags = ["--ordering=source-position", "--set=tarnfs.schema.auto-add=true"]
    mount = mirror(tarnfs, f"--format={table_format}", *flags)
    moved = debezium("customers", 2, None, {"id": 2, "city": "Oslo"})
    (mount / "_inbox/a.jsonl").write_text(old := lines(customer(1, 1), moved))
    reload = ["put", "wh/ods/customers", "-", "--inbox=dump", "--replace"]
    assert "lacks city" in tarnfs.fails(*reload, stdin="2\tRome\n")
    schema = "CREATE TABLE `customers` (id int PRIMARY KEY, city text, age int)"
    assert "now takes dumps" in tarnfs("create", "wh/ods", "--ddl=-", stdin=schema)
    tarnfs(*reload, stdin="2\tRome\t7\n")
    assert "older than the dump" in refusal(mount / "_inbox", old)
    (mount / "_inbox/b.jsonl").write_text(lines(customer(9, 3)))
    assert table(mount, "customers") == [(2, None, "Rome", 7), (3, "Ada", None, None)]


def test_routes_place_the_tables_of_a_schema(tarnfs, warehouse):
    (tarnfs.directory / "tarnfs.toml").write_text(ROUTES)
    command = ["create", warehouse, "--ddl=-", "--config=tarnfs.toml"]
    schema = "-- MySQL dump 10.13\n--\n-- Host: localhost    Database: shop\n" + "".join(
        f"CREATE TABLE `{name}` (id int PRIMARY KEY, mask bit(16));\n"
        for name in ("orders_00", "orders_01", "audit", "customers")
    )
    odd = "CREATE TABLE orders_02 (id int PRIMARY KEY)"
    assert "their columns or keys differ" in tarnfs.fails(*command, stdin=schema + odd)
    tarnfs(*command, stdin=schema)
    assert sorted(os.listdir(warehouse / "ods")) == ["customers", "orders"]
    mount = tarnfs.mount(warehouse)
    (mount / "ods/orders/inbox/dump/a.txt").write_bytes(b"1\t\\n\n2\t\\N\n3\t\n\t\n")
    assert table(mount, "orders") == [(1, "5c6e"), (2, None), (3, "0a09")]


def test_a_new_table_takes_updates_and_outlasts_a_replay(tarnfs):
    mount = mirror(tarnfs)
    moods = [
        wal2json("moods", at, action, id=("integer", 1), mood=("shop.mood", mood))
        for at, action, mood in [(1, "I", "sad"), (2, "U", "ok")]
    ]
    at = {"position": "log.000001:4", "primary_key_columns": ["id"]}
    (mount / "_inbox/a.jsonl").write_text(
        lines(*moods, maxwell("read", "bootstrap-insert", {"id": 1}, **at))
    )
    assert table(mount, "moods") == [(1, "ok")]
    assert json.loads((mount / "ods/read/table.json").read_text())["ordering"] == "_source_position"


def test_a_table_that_appears_upstream_is_made_with_its_types_and_key(tarnfs):
    mount = mirror(tarnfs)
    values = dict(code=("character varying(9)", "007"), due=("numeric(7,2)", None))
    values |= dict(tags=("text[]", '{a,"b c",NULL}'), day=("date", "infinity"))
    (mount / "_inbox/a.jsonl").write_text(lines(wal2json("fees", 1, **values)))
    described = json.loads((mount / "ods/fees/table.json").read_text())
    assert (described["key"], described["ordering"]) == (["code"], "_source_position")
    assert described["columns"][1]["type"].replace(" ", "") == "decimal(7,2)"
    assert table(mount, "fees") == [("007", None, ["a", "b c", None], "9999-12-31")]


def test_a_table_s_own_inbox_refuses_another_table_s_events(tarnfs, warehouse):
    tarnfs("create", warehouse / "t", "--columns", "id int, total double", "--key", "id")
    inbox = tarnfs.mount(warehouse, "--refresh", "0s") / "t/inbox"
    stray = debezium("customers", 2, {"id": 1}, None)
    assert "_inbox" in refusal(inbox, lines(order(1, 1, 1), stray))
    (inbox / "a.jsonl").write_text(lines(order(1, 1, 1)))
    assert "tarnfs.source-tables" in refusal(inbox, lines(stray))
    assert "shop.orders_01" in refusal(inbox, lines(order(3, 2, 2, "orders_01")))
    tarnfs("alter", warehouse / "t", "set", "tarnfs.source-tables=shop.orders_*")
    (inbox / "b.jsonl").write_text(lines(order(3, 2, 2, "orders_01")))
    assert len(tarnfs("cat", warehouse / "t", "--format", "jsonl").splitlines()) == 2


@pytest.mark.parametrize("table_format", FORMATS)
def test_a_streamed_delete_beats_a_tie_unless_that_is_a_create(tarnfs, table_format):
    columns = ["--columns", "id int, ts int", "--key", "id", "--ordering", "ts"]
    tarnfs("create", "t", *columns, "--format", table_format)

    def put(text, *flags):
        tarnfs("put", "t", "-", *flags, stdin=text)
        return sorted(
            json.loads(it)["id"] for it in tarnfs("cat", "t", "--format=jsonl").splitlines()
        )

    assert put("_op,id,ts\nc,1,5\nd,1,5\nu,1,5\nd,2,5\nd,3,5\nd,4,5\nc,4,5\n") == [4]
    put("id,ts\n5,5\n", "--delete")
    assert put("id,ts\n1,5\n2,6\n5,5\n") == [2, 4, 5]
    assert put("_op,id,ts\ninsert,3,5\ninsert,1,4\n") == [2, 3, 4, 5]


KINDS = """CREATE TABLE `kinds` (id int PRIMARY KEY, price decimal(9,3), raw blob, day date,
    days set('a','b'), bits bit(9))"""


def test_canal_s_messages(tarnfs):
    mount = mirror(tarnfs, "--ordering", "source-position", schema=KINDS)
    types = dict(
        id="int", price="decimal(9,3)", raw="blob", day="date", days="set('a','b')", bits="bit(9)"
    )
    row = dict(id="1", price="1.234", raw="\0ÿ", day="0000-00-00", days="3", bits="257")
    server = "3e11fa47-71ca-11e1-9e33-c80aa9429562"
    stream = lines(
        canal("kinds", "INSERT", types, [row, row | {"id": "2"}], gtid=f"{server}:1-9"),
        canal("kinds", "ALTER", None, None, isDdl=True, sql="ALTER TABLE kinds COMMENT 'x'"),
        canal(
            "kinds", "UPDATE", types, [row | {"id": "3"}], old=[{"id": "1"}], gtid=f"{server}:1-10"
        ),
        canal(
            "kinds", "DELETE", types, [row | {"id": "2"}], gtid=f"{server}:1-10,{server[:-1]}3:1"
        ),
    )
    for text in (stream, stream.splitlines()[0]):
        (mount / "_inbox/a.json").write_text(text)
        assert table(mount, "kinds") == [(3, 1.234, "00ff", None, "a,b", "0101")]
    assert "gtidon" in refusal(mount / "_inbox", lines(canal("kinds", "INSERT", types, [row])))
    types, rows = dict(id="int", state="enum('New','it''s, (paid)')"), [dict(id="1", state="2")]
    (mount / "_inbox/b.json").write_text(lines(canal("states", "INIT", types, rows)))
    assert table(mount, "states") == [(1, "it's, (paid)")]


@pytest.mark.parametrize("table_format", FORMATS)
def test_maxwell_s_records(tarnfs, table_format):
    mount = mirror(tarnfs, "--ordering=source-position", f"--format={table_format}", schema=KINDS)
    row = dict(id=1, price=1.234, raw="AP8=", day="0000-00-00", days=["a", "b"], bits=257)
    stream = lines(
        maxwell("kinds", "bootstrap-start", {}),
        maxwell("kinds", "bootstrap-insert", row | {"id": 2}),
        maxwell("kinds", "insert", row, position="master.000009:900"),
        maxwell("kinds", "update", row | {"id": 3}, old={"id": 1}, position="master.000010:4"),
        maxwell("kinds", "delete", row | {"id": 2}, position="master.000010:90"),
    )
    for text in (stream, "".join(stream.splitlines()[:3])):
        (mount / "ods/kinds/inbox/a.json").write_text(text)
        assert table(mount, "kinds") == [(3, 1.234, "00ff", None, "a,b", "0101")]
    # With output_nulls=false, a value that has become null is only among the old ones.
    cleared = maxwell("kinds", "update", {"id": 3}, old={"price": 1.234}, position="m.000011:4")
    (mount / "ods/kinds/inbox/b.json").write_text(lines(cleared))
    assert table(mount, "kinds")[0][:2] == (3, None)


def test_rows_that_only_look_like_events_stay_rows(tarnfs):
    columns = "database string, table string, type string, data string, action string"
    tarnfs("create", "t", "--columns", columns)
    looks = [{"database": "d", "table": "t", "type": "insert", "data": {"a": 1}}, {"action": "B"}]
    assert "2 inserted" in tarnfs("put", "t", "-", stdin=lines(*looks))


def test_synced_waits_for_the_end_of_a_transaction(tarnfs):
    mount = mirror(tarnfs)
    row = dict(id=("integer", 1))
    # Both transactions were written side by side, and the one that began first commits last.
    early, late = ({"action": "B", "lsn": lsn} for lsn in ("0/30", "0/40"))
    first = [early, wal2json("orders_00", 0x20, **row), early | {"action": "C"}]
    (mount / "_inbox/1.jsonl").write_text(lines(*first, late))
    (mount / "_inbox/2.jsonl").write_text(lines(wal2json("customers", 0x10, **row)))
    # The commit of a transaction that is replayed does not end a later one.
    (mount / "_inbox/3.jsonl").write_text(lines(*first))
    assert os.listdir(mount / "_synced") == []
    (mount / "_inbox/4.jsonl").write_text(lines(late | {"action": "C"}))
    assert [len(os.listdir(it)) for it in (mount / "_synced/ods").iterdir()] == [1, 1]


@pytest.mark.parametrize("then", ["the same file", "the next file"])
def test_a_drop_that_was_killed_half_way_is_finished_once(tarnfs, then):
    names = [f"t{number}" for number in range(40)]
    # With no key, a part that was committed twice would show.
    mount = mirror(tarnfs, schema="".join(f"CREATE TABLE {name} (id int);" for name in names))
    command = ["put", "wh", "a.jsonl", "--config", "tarnfs.toml"]

    def counts():
        return [len(table(mount, name)) for name in names]

    for sent in range(1, 50):
        (tarnfs.directory / "a.jsonl").write_text(
            lines(*(debezium(it, 1, None, {"id": sent}) for it in names))
        )
        with subprocess.Popen([binary(), *command], cwd=tarnfs.directory, env=tarnfs.env) as put:
            while put.poll() is None and not list(
                tarnfs.directory.glob(f"wh/ods/t0/metadata/v{sent + 1}.*")
            ):
                pass
            put.kill()
        if counts() != [sent] * len(names):
            break
        (mount / "_inbox/nothing.jsonl").write_text(lines({"action": "C"}))
    assert set(counts()) == {sent - 1, sent}
    if then == "the same file":
        tarnfs(*command)
    else:
        (mount / "_inbox/b.jsonl").write_text(lines({"action": "C"}))
    assert counts() == [sent] * len(names)
    assert all(
        (mount / f"_synced/ods/{it}").resolve() == (mount / f"ods/{it}/refs/main").resolve()
        for it in names
    )
    assert os.listdir(tarnfs.directory / "wh/.tarnfs-mirror/drops") == []


def test_processes_that_share_a_mirror_take_turns(tarnfs, any_warehouse):
    warehouse, _ = any_warehouse
    mount = mirror(
        tarnfs, schema="CREATE TABLE a (id int); CREATE TABLE b (id int)", warehouse=warehouse
    )

    def put(key):
        stream = lines(*(debezium(name, 1, None, {"id": key}) for name in "ab"))
        tarnfs("put", warehouse, "-", "--config", "tarnfs.toml", stdin=stream)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(8)))
    assert table(mount, "a") == table(mount, "b") == [(key,) for key in range(8)]
    wait_for(lambda: len(os.listdir(mount / "_synced/ods/a")) == 8, "the last sync point")


def test_a_route_that_cannot_work_is_refused_at_the_start(tarnfs, warehouse):
    for route, reason in [
        ('from = "a.*"', "give it `to`"),
        ('from = "a.*"\nto = "ods/{tabel}"', "{table}"),
        ('from = "a.*"\nto = "../x"', "cannot name a directory"),
        ('from = "a.*"\nto = "x"\ncraete = true', "craete"),
    ]:
        (tarnfs.directory / "c.toml").write_text(f"[[route]]\n{route}\n")
        assert reason in tarnfs.fails("mount", warehouse, "mnt", "--config", "c.toml")


def test_ddl_can_be_run_again_and_maps_types(tarnfs):
    schema = 'CREATE TABLE public."A" (id serial PRIMARY KEY, Due numeric, fee numeric(5,2));'
    assert "A.due numeric\n" in tarnfs.fails("create", "wh", "--ddl=-", stdin=schema)
    flags = ["--ddl=-", "--map-type=numeric=decimal(38,9)", "--ordering=source-position"]
    assert "A: 3 columns, key id" in tarnfs("create", "wh", *flags, stdin=schema)
    again = tarnfs("create", "wh", *flags, stdin=schema + "CREATE TABLE public.log (line text)")
    assert "A exists" in again and "log: 1 column, warning: it has no primary key" in again
    columns = json.loads((tarnfs.mount("wh") / "A/table.json").read_text())["columns"]
    assert [it["type"].replace(" ", "") for it in columns] == [
        "int",
        "decimal(38,9)",
        "decimal(5,2)",
        "string",
    ]
