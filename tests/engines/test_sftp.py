"""Uploads through OpenSSH, with its SFTP server both as a program and built in."""

import json
import os
import signal
import subprocess

import pytest
from harness.drops import Table, batch, create
from harness.product import binary, wait_for

from engines.file_servers import SFTP_SERVER, openssh

ROWS = range(100_000)
CLIENTS = ["sftp", "scp", "scp -O"]


@pytest.fixture(params=[SFTP_SERVER, "internal-sftp"])
def options(request, table, tmp_path):
    """The server has mounts of its own, so it starts once the table is mounted."""
    with openssh(tmp_path / "ssh", request.param) as options:
        yield options


@pytest.fixture
def table(tarnfs, warehouse, tmp_path):
    create(tarnfs, warehouse / "t")
    (tmp_path / "a.csv").write_text(batch(*ROWS))
    return Table(tarnfs.mount(warehouse, "--no-maintenance") / "t")


def upload(client, options, source, target):
    if client != "sftp":
        return subprocess.Popen(
            [*client.split(), *options, source, f"server:{target}"], process_group=0
        )
    script = source.with_name("script")
    script.write_text(f"put {source} {target}\n")
    return subprocess.Popen(["sftp", *options, "-b", script, "server"], process_group=0)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_whole_upload_commits_once(options, table, tmp_path, client):
    assert upload(client, options, tmp_path / "a.csv", table.inbox).wait() == 0
    assert (table.ids(), table.sources(), table.kept()) == (list(ROWS), [["a.csv"]], [])


def test_a_core_systems_extract_waits_for_its_marker_and_gets_a_receipt(options, table, tmp_path):
    layout = {"commit-on": "marker", "encoding": "gbk", "delimiter": r"\x01", "header": "false"}
    layout |= {"columns": "id,-", "null": r"\N"}
    command = [binary(), "alter", table.path, "set", "--cache-dir", tmp_path / "own"]
    subprocess.run(
        [*command, *(f"tarnfs.inbox.core.{k}={v}" for k, v in layout.items())], check=True
    )
    (tmp_path / "whole").write_bytes("1\x01张三\n2\x01\\N\n".encode("gbk"))
    (tmp_path / "cut").write_bytes("1\x01张三\n".encode("gbk"))
    (tmp_path / "marker").write_text("rows=2\n")
    for sent, state, ids in [("cut", "rejected", []), ("whole", "committed", [1, 2])]:
        script = f"""cd {table.path}
            put {sent} inbox/core/CUST.dat
            -put marker inbox/core/CUST.dat.done
            get receipts/core/CUST.dat.json receipt"""
        client = ["sftp", *options, "-b", "-", "server"]
        subprocess.run(client, input=script, text=True, check=True, cwd=tmp_path)
        assert (json.loads((tmp_path / "receipt").read_text())["state"], table.ids()) == (
            state,
            ids,
        )


def test_an_upload_under_a_staged_name_commits_at_its_rename(options, table, tmp_path):
    script = f"cd {table.inbox}\nput {tmp_path}/a.csv a.part\nrename a.part a.csv"
    subprocess.run(["sftp", *options, "-b", "-", "server"], input=script, text=True, check=True)
    assert (table.ids(), table.sources()) == (list(ROWS), [["a.csv"]])


def test_a_bad_file_fails_the_client(options, table, tmp_path):
    (tmp_path / "a.csv").write_text("id\nseven\n")
    assert upload("sftp", options, tmp_path / "a.csv", table.inbox).wait() != 0
    assert table.kept() == ["a.csv"]


@pytest.mark.parametrize("client", CLIENTS)
def test_an_upload_whose_client_is_killed_commits_nothing(options, table, tmp_path, client):
    # The old protocol's server writes nothing until it has a mebibyte.
    (tmp_path / "a.csv").write_text(batch(*range(1_000_000)))
    slowly = upload(client, [*options, "-l", "4000"], tmp_path / "a.csv", table.inbox)
    wait_for(lambda: any(file.stat().st_size for file in table.inbox.glob("a.csv")), "some bytes")
    os.killpg(slowly.pid, signal.SIGKILL)
    slowly.wait()
    wait_for(lambda: table.kept() or table.history(), "the server to give up")
    assert (table.ids(), table.kept()) == ([], ["a.csv"])
