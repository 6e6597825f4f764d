"""Teams that share a mount: groups for tables, inboxes and outboxes, and the audit log."""

import collections
import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.events import lines, wal2json
from harness.exchange import FORMATS, exchange, settings
from harness.product import wait_for
from harness.users import User, needs_root

pytestmark = needs_root
every_format = pytest.mark.parametrize("table_format", FORMATS)

SALES, HR, LOADERS, CORE, PARTNER, BILLING, STAFF = range(61_001, 61_008)
ANN, HAL, LOU = User(62_001, (SALES,)), User(62_002, (HR,)), User(62_003, (LOADERS,))
CORA, PAT, BILL = User(62_004, (CORE,)), User(62_005, (PARTNER,)), User(62_006, (BILLING,))
NOBODY = User(62_007)

TEAMS = f"""
[table."sales/*"]
read-group = {SALES}
inbox-group = {SALES}
"tarnfs.outbox.feed.where" = "v <> 'sales-secret'"

[table."hr/*"]
read-group = {HR}
inbox-group = {HR}
"tarnfs.outbox.feed.where" = "v <> 'hr-secret'"
"""
DIRECTORIES = f"""
[table.t]
read-group = {SALES}
inbox-group = {LOADERS}
inbox.core.group = {CORE}
inbox.partner.group = {PARTNER}
outbox.billing.group = {BILLING}
"""
READS = ["current.csv", "current/*", "current.flat/*", "current.hive/*", "snapshots/*/*"]
READS += ["refs/main/*", "changes/main.csv", "lookup/id=1.csv", "history.jsonl", "table.json"]
READS += ["files.jsonl", "outbox/feed/*", "receipts/{0}-secret.csv.json", "inbox/held/{0}-secret*"]
READS += ["rejected/{0}-secret.csv", "rejected/{0}-secret.csv.error"]


def mount_with(tarnfs, config, *flags):
    (tarnfs.directory / "lake.toml").write_text(config)
    return tarnfs.mount("wh", "--allow-other", "--config", "lake.toml", *flags)


def send(user, mount, path, text):
    return user.can(mount.path, f"printf %s {shlex.quote(text)} | dd status=none of={path}")


def audited(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def two_teams(tarnfs, table_format, *flags):
    """Each team's table has a row, a rejected drop, a waiting one and an error with its secret."""
    shape = ["--columns", "id int, v string", "--key", "id", "--format", table_format]
    for team in ["sales", "hr"]:
        tarnfs(
            "create",
            f"wh/{team}/{team}-secret",
            *shape,
            *settings("inbox.held", commit_on="rename"),
        )
    mount = mount_with(tarnfs, TEAMS, *flags)
    for user, team in [(ANN, "sales"), (HAL, "hr")]:
        table, secret = f"{team}/{team}-secret", f"{team}-secret"
        assert send(user, mount, f"{table}/inbox/a.csv", f"id,v\n1,{secret}!\n")
        assert not send(user, mount, f"{table}/inbox/{secret}.csv", f"id\n{secret}\n")
        assert send(user, mount, f"{table}/inbox/held/{secret}.csv", f"id,v\n2,{secret}\n")
        assert not user.can(mount.path, f"cat {table}/lookup/id={secret}.csv")
    return mount


@every_format
@pytest.mark.parametrize("flags", [[], ["--read-group", STAFF]], ids=["open", "closed"])
def test_neither_team_learns_anything_of_the_others_table(tarnfs, table_format, flags):
    mount = two_teams(tarnfs, table_format, *flags)
    for user, team, other in [(ANN, "sales", HAL), (HAL, "hr", ANN)]:
        table = f"{team}/{team}-secret"
        # The team goes first, so that whatever the kernel can cache is cached.
        for path in (f"{table}/{it.format(team)}" for it in READS):
            for exact in user.sh(mount.path, f"ls -d {path} && cat {path} >/dev/null").split():
                for stranger in [other, NOBODY]:
                    assert not stranger.can(mount.path, f"stat {exact} || cat {exact}"), exact
        for path in [team, table, *(f"{table}/{it}" for it in ["inbox", "rejected", "receipts"])]:
            assert user.can(mount.path, f"ls -l {path}")
            assert not other.can(mount.path, f"ls {path}"), path
        assert not send(other, mount, f"{table}/inbox/a.csv", "id\n5\n")
        assert not other.can(mount.path, f"rm {table}/outbox/feed/0000000001.csv")

        for name in ["errors.log", "status.json", "metrics"]:
            assert f"{team}-secret" in user.sh(mount.path, f"cat .tarnfs/{name}")
        everything = "find . 2>/dev/null; find . -type f -exec cat {} + 2>/dev/null; cat .tarnfs/*"
        assert f"{team}-secret".encode() in user.run(mount.path, everything).stdout
        for stranger in [other, NOBODY]:
            assert f"{team}-secret".encode() not in stranger.run(mount.path, everything).stdout
    assert "sales-secret" in mount.errors() and "hr-secret" in mount.errors()
    assert NOBODY.can(mount.path, "cat .tarnfs/metrics") == (not flags)


def test_two_users_who_read_the_status_at_once_never_get_each_others(tarnfs):
    mount = two_teams(tarnfs, "iceberg")
    script = "for n in $(seq 150); do ls -l .tarnfs >/dev/null; cat .tarnfs/errors.log; done"
    with ThreadPoolExecutor() as pool:
        sales, hr = pool.map(lambda user: user.sh(mount.path, script), [ANN, HAL])
    assert "hr-secret" not in sales and "sales-secret" not in hr
    assert sales.count("refused") == hr.count("refused") == 150


def test_a_table_that_only_a_listing_has_met_is_closed_too(tarnfs):
    tarnfs("create", "wh/t", "--columns", "id int")
    mount = mount_with(tarnfs, f"[table.t]\nread-group = {SALES}")
    for script in ["stat t/current.csv", "ls t", "ls t/current", "cat t/table.json"]:
        assert not HAL.can(mount.path, f"ls -l >/dev/null; {script}"), script
    assert ANN.sh(mount.path, "cat t/current.csv") == "id\n"


def directories(tarnfs, table_format="iceberg", *flags):
    shape = ["--columns", "id int, v string, p int", "--key", "id", "--format", table_format]
    outboxes = settings("outbox.billing", format="csv") + settings("outbox.other", format="csv")
    tarnfs("create", "wh/t", *shape, *outboxes)
    return mount_with(tarnfs, DIRECTORIES, *flags)


@every_format
def test_a_named_inbox_and_what_comes_of_its_drops_are_its_groups_alone(tarnfs, table_format):
    mount = directories(tarnfs, table_format)
    senders = {"": LOU, "core/": CORA, "partner/": PAT}
    for place, user in senders.items():
        assert not send(user, mount, f"t/inbox/{place}{user.uid}.csv", f"id\nsecret-{user.uid}\n")
        assert send(user, mount, f"t/inbox/{place}.{user.uid}.csv", "id\n1\n")
    mount.unmount()
    mount = mount_with(tarnfs, DIRECTORIES)
    for place, user in senders.items():
        name = f"{user.uid}.csv"
        assert user.sh(mount.path, "ls t/rejected").split() == [name, f"{name}.error"]
        theirs = [f"rejected/{name}", f"rejected/{name}.error", f"receipts/{place}{name}.json"]
        for path in [*theirs, f"inbox/{place}.{name}"]:
            assert user.can(mount.path, f"cat t/{path}"), path
            for other in {*senders.values(), ANN, BILL, NOBODY} - {user}:
                tries = ["stat {0}", "cat {0}", "rm {0}", "mv {0} t/inbox/x.csv", ": > {0}"]
                script = " || ".join(tries).format(f"t/{path}")
                assert not other.can(mount.path, script), (other, path)
        for other in {*senders.values(), ANN, BILL, NOBODY} - {user}:
            assert not send(other, mount, f"t/inbox/{place}a.csv", "id\n1\n"), (other, place)
            assert not other.can(mount.path, f"mkdir t/inbox/{place}d")
            seen = other.run(mount.path, "ls -AR t/inbox t/rejected t/receipts; cat .tarnfs/*")
            assert name.encode() not in seen.stdout
        assert send(user, mount, f"t/inbox/{place}a.csv", f"id\n{user.uid}\n")
        assert not user.can(mount.path, "stat t/current.csv || ls t || ls t/current")
    assert not NOBODY.can(mount.path, "ls t/rejected || ls t/inbox || touch t/rejected/x")
    assert len(ANN.sh(mount.path, "cat t/current.csv").split()) == 4


def test_a_group_mends_and_retries_its_own_drop_and_cannot_move_it_elsewhere(tarnfs):
    mount = directories(tarnfs)
    CORA.sh(mount.path, "mkdir t/inbox/core/p=7")
    assert not send(CORA, mount, "t/inbox/core/p=7/a.csv", "id\none\n")
    assert not send(LOU, mount, "t/inbox/b.csv", "id\ntwo\n")
    assert send(LOU, mount, "t/inbox/.staged", "id\n3\n")
    for target in [
        "inbox/.a.csv",
        "inbox/.staged",
        "inbox/partner/",
        "inbox/delete/",
        "rejected/b.csv",
    ]:
        assert not CORA.can(mount.path, f"mv t/rejected/a.csv t/{target}"), target
    CORA.sh(mount.path, "cp t/rejected/a.csv t/rejected/copy && sed -i s/one/1/ t/rejected/a.csv")
    assert LOU.sh(mount.path, "ls t/rejected").split() == ["b.csv", "b.csv.error"]
    CORA.sh(mount.path, "mv t/rejected/a.csv t/inbox/")

    LOU.sh(mount.path, "mkdir t/rejected/core && printf 'id\\n9\\n' > t/rejected/core/c.csv")
    assert not LOU.can(mount.path, "mv t/rejected/core/c.csv t/inbox/")
    assert not LOU.can(mount.path, "mv t/inbox/core t/inbox/.mine")
    assert ANN.sh(mount.path, "cat t/current.csv") == "id,v,p\n1,,7\n"


def test_an_outbox_with_a_group_is_that_groups_alone(tarnfs):
    mount = directories(tarnfs)
    assert send(LOU, mount, "t/inbox/a.csv", "id\n1\n")
    both, file = User(62_010, (SALES, LOADERS)), "0000000001.csv"
    for outbox, consumer in [("billing", BILL), ("other", both)]:
        assert consumer.sh(mount.path, f"cat t/outbox/{outbox}/*") == "_op,id,v,p\ninsert,1,,\n"
        for other in {ANN, LOU, CORA, BILL, both, NOBODY} - {consumer}:
            script = "ls {0} || cat {0}/{1} || rm {0}/{1}".format(f"t/outbox/{outbox}", file)
            assert not other.can(mount.path, script), (other, outbox)
        assert consumer.sh(mount.path, f"rm t/outbox/{outbox}/{file}; ls t/outbox/{outbox}") == ""
    assert not BILL.can(mount.path, "cat t/current.csv || ls t/outbox")


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ('read-group = "no-such-group"', "no group"),
        ("read-groups = 1", "nearest is read-group"),
        ("inbox.core.groop = 1", "inbox.NAME.group"),
        ('"tarnfs.read-group" = 1', "not a property"),
        ('hide-columns = ["a,b"]', "comma"),
        ("read-group = 1", "--allow-other"),
    ],
)
def test_a_rule_that_could_not_be_followed_stops_the_mount(tarnfs, warehouse, section, said):
    (tarnfs.directory / "lake.toml").write_text(f'[table."*"]\n{section}')
    assert said in tarnfs.fails("mount", "wh", "mnt", "--config", "lake.toml")


def test_altering_a_table_grants_nothing(tarnfs):
    tarnfs("create", "wh/t", "--columns", "id int")
    assert "not a property" in tarnfs.fails("alter", "wh/t", "set", "tarnfs.inbox.core.group=1")
    tarnfs("alter", "wh/t", "set", f"read-group={HR}", f"inbox-group={HR}")
    mount = mount_with(tarnfs, f"[table.t]\nread-group = {SALES}")
    assert not HAL.can(mount.path, "cat t/current.csv || ls t/inbox")


@every_format
def test_the_audit_log_accounts_for_every_open_and_drop(tarnfs, tmp_path, table_format):
    log = tmp_path / "audit.jsonl"
    mount = two_teams(tarnfs, table_format, "--audit-log", log)
    expected, snapshots = collections.Counter(), {}
    for user, team in [(ANN, "sales"), (HAL, "hr")]:
        table = f"{team}/{team}-secret"
        snapshots[user.uid] = (mount / f"{table}/refs/main").readlink().name
        for event, name in [("submission", "a"), ("drop", "a")]:
            expected[event, user.uid, "dd", f"{table}/inbox/{name}.csv"] += 1
        for event in ["submission", "refusal"]:
            expected[event, user.uid, "dd", f"{table}/inbox/{team}-secret.csv"] += 1
        for path in (f"{table}/{it.format(team)}" for it in READS):
            # All but the first of these are answered from the kernel's cache.
            exact = user.sh(mount.path, f"ls -d {path} && cat {path} {path} {path} >/dev/null")
            for name in exact.replace("refs/main", f"snapshots/{snapshots[user.uid]}").split():
                expected["open", user.uid, "cat", name] += 3
        user.sh(mount.path, f"rm {table}/outbox/feed/*; cat .tarnfs/metrics")
        expected["acknowledgement", user.uid, "rm", f"{table}/outbox/feed/0000000001.csv"] += 1
    lines = audited(log)
    found = collections.Counter((it["event"], it["uid"], it["program"], it["path"]) for it in lines)
    assert found == expected
    for line in lines:
        area = line["path"].split("/")[2]
        if line["event"] == "drop" or area not in ["inbox", "rejected", "receipts", "snapshots"]:
            assert line["snapshot"] == snapshots[line["uid"]], line
        elif area == "snapshots":
            assert line["snapshot"] == line["path"].split("/")[3]
    assert [it["time"] for it in lines] == sorted(it["time"] for it in lines)
    assert log.stat().st_mode & 0o777 == 0o600


def test_the_audit_log_has_the_refusals_that_reach_the_daemon(tarnfs, tmp_path):
    mount = directories(tarnfs, "iceberg", "--audit-log", "audit.jsonl")
    assert not send(CORA, mount, "t/inbox/a.csv", "id\n1\n")
    assert not CORA.can(mount.path, "cat t/current.csv")
    found = {(it["event"], it["uid"], it["path"]) for it in audited(tmp_path / "audit.jsonl")}
    assert found == {("refusal", CORA.uid, path) for path in ["t/inbox/a.csv", "t/current.csv"]}


def test_the_audit_log_is_reopened_and_nothing_passes_while_it_cannot_be_written(
    tarnfs, small_disk
):
    table = exchange(tarnfs, *settings("outbox.o", format="csv"))
    table.mount.unmount()
    log = small_disk / "audit.jsonl"
    table.mount = tarnfs.mount("wh", "--audit-log", log, at=table.mount.path)
    assert table.send('a"\nb.csv', "id\n1\n") and table.lines() == ["1,,,"]
    rotated = log.rename(small_disk / "audit.1")
    assert table.lines() == ["1,,,"]
    assert [it["path"] for it in audited(rotated)] == [*['t/inbox/a"\nb.csv'] * 2, "t/current.csv"]
    assert [it["path"] for it in audited(log)] == ["t/current.csv"]

    [file] = table.listed("o")
    log.rename(small_disk / "audit.2")
    with pytest.raises(OSError):
        (small_disk / "filler").write_bytes(bytes(4 << 20))
    for access in [table.lines, file.read_bytes, file.unlink]:
        with pytest.raises(OSError, match="Input/output"):
            access()
    assert not table.send("c.csv", "id\n2\n")
    assert "the audit log cannot be written" in table.mount.errors()
    (small_disk / "filler").unlink()
    assert table.lines() == ["1,,,"] and table.listed("o") == [file]
    tarnfs("retry", table.path)
    assert [it["event"] for it in audited(log)][-2:] == ["submission", "drop"]
    assert "--audit-log" in tarnfs.fails("mount", "wh", "other", "--audit-log", "no/such/log")
    assert "beneath the mount" in tarnfs.fails("mount", "wh", "other", "--audit-log", "other/log")


def test_a_mirror_has_the_mount_s_groups_and_is_audited(tarnfs, tmp_path):
    route = '[[route]]\nfrom = "shop.*"\nto = "{table}/t"\ncreate = true\n'
    (tarnfs.directory / "wh").mkdir(exist_ok=True)
    log = tmp_path / "audit.jsonl"
    flags = ["--read-group", str(STAFF), "--inbox-group", str(LOADERS), "--audit-log", log]
    mount = mount_with(tarnfs, TEAMS + route, *flags)
    rows = [wal2json(team, 1, id=("integer", 1), v=("text", "x")) for team in ["sales", "hr"]]
    assert not send(ANN, mount, "_inbox/a.jsonl", lines(*rows))
    assert send(LOU, mount, "_inbox/a.jsonl", lines(*rows))
    assert not send(LOU, mount, "_inbox/b.jsonl", lines(wal2json("hr", 2, id=("integer", "bad"))))
    for path in ["_receipts/a.jsonl.json", "_rejected/b.jsonl"]:
        assert LOU.can(mount.path, f"cat {path}") and not ANN.can(mount.path, f"cat {path}")

    assert "_inbox" not in HAL.sh(mount.path, "cat .tarnfs/*")
    assert "_inbox/b.jsonl: refused" in LOU.sh(mount.path, "cat .tarnfs/errors.log")
    assert "_inbox: 1 drop in rejected/" in tarnfs.run("status", "--check", mount.path).stdout

    assert HAL.can(mount.path, "ls -l _synced/hr/ && cat _synced/hr/t/*")
    assert ANN.can(mount.path, "cat _synced/sales/t/*")
    for probe in ["ls _synced/", "ls _synced/hr/", "readlink _synced/hr/t", "cat _synced/hr/t/*"]:
        assert not ANN.can(mount.path, probe)

    done = {(it["event"], it["path"]): it for it in audited(log) if it["uid"] == LOU.uid}
    assert done["drop", "_inbox/a.jsonl"]["snapshot"] == (mount / "_synced").readlink().name
    assert {("refusal", "_inbox/b.jsonl"), ("open", "_rejected/b.jsonl")} <= done.keys()


def test_a_table_does_not_slip_out_of_its_section(tarnfs):
    tarnfs("create", "wh/sales/t", "--columns=id int, tax string", "--key=id")
    section = '[table."{}"]\nhide-columns = ["tax"]\n'.format
    for pattern, meant in [("sales", "sales/*"), ("sales.t", "sales/t"), ("sales.*", "sales/*")]:
        (tarnfs.directory / "lake.toml").write_text(section(pattern))
        assert f'write [table."{meant}"]' in tarnfs.fails("mount", "wh", "m", "--config=lake.toml")
    mount = mount_with(tarnfs, section("sales/t") + section("sales/u"))
    assert "would not restrict sales/v" in tarnfs.fails("rename", "wh/sales/t", "wh/sales/v")
    tarnfs("rename", mount / "sales/t", mount / "sales/u")
    wait_for((mount / "sales/u").exists, "the new name")
    assert (mount / "sales/u/current.csv").read_text(encoding="utf-8-sig").split() == ["id"]
