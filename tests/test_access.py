"""What other users can and cannot do in a mount, and that no secret shows anywhere."""

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness.drops import Table, batch, create
from harness.minio import SECRET
from harness.product import binary, is_mounted, wait_for
from harness.users import User, needs_root

STRANGER, READERS, DROPPERS = 61_000, 61_001, 61_002

READS = {
    "ls",
    "ls t/current",
    "cat t/current/*.parquet",
    "cat t/current.csv",
    "cat t/history.jsonl",
    "cat .tarnfs/errors.log",
}
DROPS = {
    "ls t/inbox",
    "cat t/inbox/.staged",
    "echo >> t/inbox/.staged",
    "ls t/rejected",
    "cat t/rejected/bad.csv",
    "cat t/rejected/bad.csv.error",
    "mkdir t/inbox/d && rmdir t/inbox/d",
    "printf 'id\\n7\\n' | tee t/inbox/a.csv",
    "printf 'id\\n7\\n' | tee t/inbox/delete/a.csv",
}
NEVER = {"touch t/new", "rm t/README", "chmod 777 t/inbox", "chmod 666 t/current.csv"}


def run_as(directory, script, *groups):
    return User(STRANGER, groups).run(directory, script)


def furnish(table):
    """Gives a table a row, a staged file and a rejected one, and fills the kernel's caches."""
    (table.inbox / "a.csv").write_text(batch(1))
    (table.inbox / ".staged").write_text(batch(2))
    (table.inbox / ".staged").chmod(0o666)
    with pytest.raises(OSError):
        (table.inbox / "bad.csv").write_text("id\nconfidential\n")
    subprocess.run(["bash", "-ec", "; ".join(READS)], cwd=table.path.parent, check=True)


@needs_root
@pytest.mark.parametrize(
    ("flags", "granted"),
    [
        ("", [set(), set(), set()]),
        ("--allow-other", [READS, READS, READS]),
        (f"--allow-other --read-group {READERS}", [set(), READS, set()]),
        (f"--allow-other --inbox-group {DROPPERS}", [READS, READS, READS | DROPS]),
        (f"--allow-other --read-group {READERS} --inbox-group {DROPPERS}", [set(), READS, DROPS]),
    ],
    ids=["private", "shared", "read group", "inbox group", "both groups"],
)
def test_another_user_can_do_what_is_granted_and_no_more(tarnfs, warehouse, flags, granted):
    create(tarnfs, warehouse / "t")
    mount = tarnfs.mount(warehouse, *flags.split())
    furnish(Table(mount / "t"))
    for groups, expected in zip([[], [READERS], [DROPPERS]], granted, strict=True):
        tried = sorted(READS | DROPS | NEVER)
        done = {script for script in tried if run_as(mount.path, script, *groups).returncode == 0}
        assert done == expected, groups


@pytest.fixture
def public():
    """A directory that any user can reach, with the binary in it."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(binary(), directory)
        shutil.chown(directory, STRANGER)
        yield Path(directory)
        if is_mounted(Path(directory, "mnt")):
            subprocess.run([binary(), "unmount", f"{directory}/mnt"], check=False)


@needs_root
@pytest.mark.parametrize(
    "launcher",
    [[], ["setpriv", "--bounding-set", "-sys_ptrace"]],
    ids=["inspected", "not inspected"],
)
def test_another_users_drops_are_whole_and_recorded_as_theirs(
    tarnfs, warehouse, tmp_path, launcher
):
    create(tarnfs, warehouse / "t")
    tarnfs.sh(f"{' '.join(launcher)} tarnfs mount wh mnt --allow-other --inbox-group {DROPPERS}")
    table = Table(tmp_path / "mnt/t")
    (table.inbox / ".source").write_text(batch(1, 2, 3))
    for script in [
        "cp -p .source a.csv",
        "install .source a.csv",
        "(head -2 .source; tail -n +3 .source) > a.csv",
    ]:
        assert run_as(table.inbox, script, DROPPERS).returncode == 0
    run_as(table.inbox, "(printf 'id\\n9\\n'; kill -9 $BASHPID) > killed.csv", DROPPERS)
    assert run_as(table.inbox, "printf 'id\\nx\\n' | tee bad.csv", DROPPERS).returncode != 0
    assert table.ids() == [1, 2, 3]
    assert [line["sources"][0]["uid"] for line in table.history()] == [STRANGER] * 3
    assert table.kept() == ["bad.csv", "killed.csv"]
    tarnfs("unmount", "mnt")


@needs_root
def test_another_user_cannot_stop_the_daemon(tarnfs, warehouse, public):
    mount = tarnfs.mount(warehouse, "--allow-other", at=public / "mnt")
    assert run_as(public, "./tarnfs unmount mnt").returncode != 0
    assert mount.status()["pid"] == mount.pid


@needs_root
def test_an_ordinary_user_mounts_or_is_told_what_fuse_needs(public):
    """Which of the two depends on whether this machine lets users open /dev/fuse."""
    mount = """export HOME=$PWD XDG_CACHE_HOME= XDG_STATE_HOME=
        ./tarnfs create wh/t --columns 'id int' && ./tarnfs mount wh mnt"""
    mounted = run_as(public, mount)
    if not Path("/dev/fuse").stat().st_mode & stat.S_IWOTH:
        assert b"may not open /dev/fuse" in mounted.stderr and mounted.returncode != 0
        return
    use = "printf 'id\\n1\\n' | tee mnt/t/inbox/a.csv >&2 && cat mnt/t/current.csv"
    assert run_as(public, use).stdout.split() == [b"id", b"1"]
    assert run_as(public, "./tarnfs unmount mnt").returncode == 0
    assert not is_mounted(public / "mnt")


def test_a_refused_files_values_stay_out_of_a_shared_mounts_log(tarnfs, warehouse):
    create(tarnfs, warehouse / "t")
    mount = tarnfs.mount(warehouse, "--allow-other")
    furnish(table := Table(mount / "t"))
    assert "confidential" in table.reason("bad.csv") and "bad.csv" in mount.errors()
    assert "confidential" not in mount.errors() + str(mount.status())


def test_the_cache_and_the_state_are_private_whatever_the_umask(tarnfs, warehouse, tmp_path):
    create(tarnfs, warehouse / "t")
    tarnfs.sh("umask 0; mkdir c s; tarnfs mount wh mnt --cache-dir c --state-dir s")
    furnish(Table(tmp_path / "mnt/t"))
    tarnfs("unmount", "mnt")
    for root in [tmp_path / "c", tmp_path / "s"]:
        files = [path for path in root.rglob("*") if path.is_file() and path.stat().st_size]
        assert files
        for path in files:
            way = [step for step in (path, *path.parents) if step.is_relative_to(root)]
            assert any(step.stat().st_mode & 0o077 == 0 for step in way), path


def test_no_secret_shows_in_the_log_the_errors_or_the_mount(tarnfs, bucket, gate, tmp_path):
    create(tarnfs, f"{bucket}/t")
    command = [binary(), "mount", bucket, "mnt", "--foreground"]
    with subprocess.Popen(command, cwd=tmp_path, env=tarnfs.env, stderr=subprocess.PIPE) as daemon:
        try:
            wait_for(lambda: is_mounted(tmp_path / "mnt"), "the mount")
            furnish(table := Table(tmp_path / "mnt/t"))
            gate.refuse(rb"PUT \S+/data/")
            with pytest.raises(OSError):
                (table.inbox / "lost.csv").write_text(batch(5))
            files = [path for path in (tmp_path / "mnt").rglob("*") if path.is_file()]
            shown = [path.read_bytes() for path in files] + [Path("/proc/mounts").read_bytes()]
        finally:
            daemon.terminate()
        shown.append(daemon.stderr.read())
    assert b"lost.csv" in shown[-1]
    assert not any(SECRET.encode() in text for text in shown)


@pytest.mark.parametrize(
    "arguments",
    [
        "s3://key:hunter2@bucket/wh mnt",
        "s3://key:hunter2/x@bucket/wh mnt",
        "wh mnt --catalog http://user:hunter2@127.0.0.1:9",
        "wh mnt --catalog thrift://user:hunter2@127.0.0.1:9",
        "wh mnt --config c.toml",
    ],
)
def test_a_secret_in_an_address_or_a_configuration_is_not_echoed(
    tarnfs, warehouse, tmp_path, arguments
):
    (tmp_path / "c.toml").write_text('token = "hunter2\n')
    assert "hunter2" not in tarnfs.fails("mount", *arguments.split())


@needs_root
@pytest.mark.parametrize(
    ("owner", "mode"), [((STRANGER, STRANGER), 0o755), ((0, DROPPERS), 0o775), ((0, 0), 0o777)]
)
def test_a_tables_user_can_commit_after_root_has(tarnfs, owner, mode):
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        shutil.copy(binary(), home / "tarnfs")
        os.chown(home, *owner)
        home.chmod(mode)
        shape = "--columns 'id int, p int, ts int' --key id --ordering ts --partition-by p"
        work = """
            printf 'id,p,ts\\n1,1,%s\\n2,1,1\\n' $UID | ./tarnfs put wh/t - --cache-dir c$UID
            printf 'id,ts\\n2,%s\\n' $((UID + 2)) | ./tarnfs put wh/t --delete - --cache-dir c$UID
        """
        tarnfs.sh(f"umask 077; cd {home}; ./tarnfs create wh/t {shape}; {work}")
        done = run_as(home, f"set -e; {work} ./tarnfs compact wh/t --cache-dir c$UID", DROPPERS)
        assert done.returncode == 0, done.stderr
        assert tarnfs("cat", home / "wh/t").split() == ["id,p,ts", f"1,1,{STRANGER}"]


@needs_root
def test_receipts_are_for_senders_and_an_outbox_for_those_who_may_also_read(tarnfs, warehouse):
    create(tarnfs, warehouse / "t")
    tarnfs("alter", warehouse / "t", "set", "tarnfs.outbox.o.format=csv")
    groups = ["--allow-other", "--read-group", READERS, "--inbox-group", DROPPERS]
    mount = tarnfs.mount(warehouse, *groups)
    furnish(Table(mount / "t"))
    receipt, file = "cat t/receipts/bad.csv.json", "t/outbox/o/0000000001.csv"
    tried = [receipt, f"cat {file}", f"rm {file}"]
    for groups, expected in [
        ([READERS], []),
        ([DROPPERS], [receipt]),
        ([READERS, DROPPERS], tried),
    ]:
        assert [it for it in tried if run_as(mount.path, it, *groups).returncode == 0] == expected
