"""`--log-level` and `RUST_LOG`."""

import pytest
from harness.drops import batch, create
from harness.product import wait_for


@pytest.mark.parametrize(
    ("before", "after", "variable", "is_logged"),
    [
        ([], [], "", False),
        ([], [], "info", True),
        ([], [], "tarnfs=debug", True),
        ([], [], "tarnfs=loud", False),
        (["--log-level", "info"], [], "off", True),
        ([], ["--log-level", "warn"], "debug", False),
    ],
)
def test_the_flag_and_then_the_variable_choose_what_a_command_logs(
    tarnfs, warehouse, before, after, variable, is_logged
):
    create(tarnfs, warehouse / "t")
    tarnfs.env["RUST_LOG"] = variable
    done = tarnfs.run(*before, "put", warehouse / "t", "-", *after, stdin=batch(1))
    assert (done.returncode, "committed a drop" in done.stderr) == (0, is_logged)


def test_expiry_logs_nothing_by_default(tarnfs, warehouse):
    create(tarnfs, warehouse / "t")
    tarnfs.env["RUST_LOG"] = ""
    done = tarnfs.run("expire", warehouse / "t")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "command", ["mount --config on.toml", "--log-level info mount --config off.toml"]
)
def test_a_mount_logs_drops_and_compactions_with_their_table(tarnfs, warehouse, command):
    create(tarnfs, warehouse / "orders", "--set", "tarnfs.compaction.min-files=2")
    for name, level in [("on", "info"), ("off", "off")]:
        (tarnfs.directory / f"{name}.toml").write_text(f'log-level = "{level}"')
    tarnfs.sh(f"tarnfs {command} {warehouse} mnt 2> log")
    log = tarnfs.directory / "log"
    try:
        for number in range(3):
            (tarnfs.directory / f"mnt/orders/inbox/{number}.csv").write_text(batch(number))
        wait_for(lambda: "compacted" in log.read_text(), "a compaction")
    finally:
        tarnfs("unmount", "mnt")
    lines = [line for line in log.read_text().splitlines() if 'table{name="orders"}' in line]
    assert any("committed a drop" in line and "2.csv" in line for line in lines)
    assert any("compacted" in line for line in lines)
