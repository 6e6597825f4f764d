"""`tarnfs doctor`. tests/engines has it with Kerberos, metastores and a wrong clock."""

import os
import subprocess

import pytest
from harness.product import binary
from pyarrow.fs import FileSelector


def findings(done):
    """The verdict of each check. Every failure must have a remedy, and fail the command."""
    lines = [line.split() for line in done.stdout.splitlines()]
    for line, after in zip(lines, [*lines[1:], [""]], strict=True):
        assert (line[0] == "FAIL") == (after[0] == "remedy:"), done.stdout
    verdicts = {line[1]: line[0] for line in lines if line[0] != "remedy:"}
    assert done.returncode == ("FAIL" in verdicts.values()), done.stderr
    return verdicts


def failures(done):
    return {check for check, verdict in findings(done).items() if verdict == "FAIL"}


def test_a_sound_warehouse_passes_and_is_left_as_it_was(tarnfs, warehouse):
    assert findings(tarnfs.run("doctor", warehouse)) == {
        "FUSE": "ok",
        "directories": "ok",
        "credentials": "skip",
        "store": "ok",
        "catalog": "skip",
        "clock": "ok",
    }
    assert os.listdir(tarnfs.directory) == ["wh"] and os.listdir(warehouse) == []


def test_it_takes_a_running_mounts_configuration(tarnfs, warehouse, tmp_path):
    config = tmp_path / "lake.toml"
    config.write_text(f'warehouse = "{warehouse}"\ncache-dir = "{tmp_path}/held"\n')
    tarnfs.mount(warehouse, "--config", config)
    done = tarnfs.run("doctor", "--config", config)
    assert failures(done) == set() and f"{tmp_path}/held" in done.stdout


def test_a_missing_warehouse_is_not_made(tarnfs, tmp_path):
    assert failures(tarnfs.run("doctor", "absent")) == {"store"}
    assert not (tmp_path / "absent").exists()


def test_directories_that_a_mount_would_refuse(tarnfs, warehouse, tmp_path):
    (tmp_path / "file").touch()
    assert failures(tarnfs.run("doctor", warehouse, "--state-dir=file/state")) == {"directories"}
    assert failures(tarnfs.run("doctor", warehouse, warehouse / "mnt")) == {"directories"}


def test_a_store_that_takes_no_writes_will_do_for_a_read_only_mount(tarnfs, small_disk):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert failures(tarnfs.run("doctor", small_disk)) == {"store"}
    assert failures(tarnfs.run("doctor", small_disk, "--read-only")) == set()


@pytest.mark.skipif(os.geteuid() != 0, reason="hiding /dev/fuse needs root")
def test_a_machine_without_fuse(tarnfs, warehouse):
    # Only this command's own view of /dev is emptied.
    script = 'mount -t tmpfs tmpfs /dev && exec "$0" doctor "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, binary(), warehouse]
    done = subprocess.run(command, env=tarnfs.env, capture_output=True, text=True, check=False)
    assert failures(done) == {"FUSE"} and "modprobe fuse" in done.stdout


def test_an_object_store_and_its_keys(tarnfs, minio, bucket):
    verdicts = findings(tarnfs.run("doctor", f"{bucket}/wh"))
    assert [verdicts[check] for check in ("credentials", "store", "clock")] == ["ok"] * 3
    everything = FileSelector(bucket.removeprefix("s3://"), recursive=True)
    assert minio.filesystem().get_file_info(everything) == []
    assert failures(tarnfs.run("doctor", "s3://no-such-bucket/wh")) == {"store"}
    tarnfs.env["AWS_SECRET_ACCESS_KEY"] = "a-wrong-secret"
    done = tarnfs.run("doctor", f"{bucket}/wh")
    assert failures(done) == {"credentials", "store"} and "a-wrong-secret" not in done.stdout
    done = tarnfs.run("doctor", f"{bucket}/wh", "--catalog", "http://127.0.0.1:9")
    assert failures(done) == {"catalog"} and "the catalog must vend" in done.stdout


@pytest.mark.parametrize(
    ("flag", "uri"), [("catalog", "http"), ("catalog", "thrift"), ("hive-sync", "thrift")]
)
def test_a_catalog_that_is_not_there(tarnfs, warehouse, flag, uri):
    done = tarnfs.run("doctor", warehouse, f"--{flag}", f"{uri}://127.0.0.1:9")
    assert failures(done) == {flag} and "127.0.0.1:9" in done.stdout
