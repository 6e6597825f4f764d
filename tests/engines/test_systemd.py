"""The unit, its example configuration and fstab, with the test standing in for systemd.

Each test has a mount namespace of its own, in which the files are installed and /dev/fuse and
/etc/fuse.conf are as a distribution has them. The machine's own are not touched.
"""

import configparser
import os
import pwd
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness.product import binary, is_running, wait_for

SYSTEMD = Path(__file__).parents[2] / "systemd"
NOBODY = pwd.getpwnam("nobody")
AS_NOBODY = f"setpriv --reuid={NOBODY.pw_uid} --regid={NOBODY.pw_gid} --clear-groups"

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")


class Machine:
    """A mount namespace, and a directory that every user can reach."""

    def __init__(self, holder, home):
        self.home = home
        self.enter = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", "bash", "-euc"]
        self.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(home)}

    def sh(self, script):
        command = [*self.enter, f"cd {self.home}; {script}"]
        return subprocess.check_output(command, env=self.env, text=True)

    def mounts(self):
        return self.sh(f"grep -c ' {self.home}/mnt fuse' /proc/self/mounts || true").strip()


@pytest.fixture
def machine():
    hold = ["unshare", "--mount", "sh", "-c", "echo; read _"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryDirectory() as home, subprocess.Popen(hold, **pipes) as holder:
        holder.stdout.readline()
        machine = Machine(holder, Path(home))
        shutil.chown(home, NOBODY.pw_uid)
        os.chmod(home, 0o755)
        machine.sh(f"""
            mkdir layers; mount -t tmpfs -o mode=755 tmpfs layers
            for top in usr etc; do
                mkdir layers/$top layers/work-$top
                mount -t overlay overlay /$top \
                    -o lowerdir=/$top,upperdir=$PWD/layers/$top,workdir=$PWD/layers/work-$top
            done
            mknod -m 666 layers/fuse c 10 229; mount --bind layers/fuse /dev/fuse
            echo user_allow_other > /etc/fuse.conf
            install {binary()} /usr/bin/tarnfs
            install {SYSTEMD}/mount.tarnfs /usr/sbin/
            {AS_NOBODY} tarnfs create wh/t --columns 'id int' --key id""")
        try:
            yield machine
        finally:
            machine.sh("while umount --force --lazy mnt 2>/dev/null; do :; done")


@contextmanager
def service(machine):
    """Starts the unit's command as its settings say. Gives the process and its notifications."""
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(SYSTEMD / "tarnfs@.service")
    settings = {
        key: value.replace("%i", "lake")
        .replace("%C", f"{machine.home}/cache")
        .replace("%S", f"{machine.home}/state")
        for key, value in unit["Service"].items()
    }
    assert settings["type"] == "notify"
    kept = settings["capabilityboundingset"].lower().replace("cap_", "+").replace(" ", ",")
    command = f"exec {AS_NOBODY} --bounding-set=-all,{kept} {settings['execstart']}"
    environment = dict(pair.split("=") for pair in shlex.split(settings["environment"]))
    environment["NOTIFY_SOCKET"] = address = f"{machine.home}/notify"
    Path(address).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.bind(address)
        notify.settimeout(60)
        os.chmod(address, 0o666)
        with subprocess.Popen([*machine.enter, command], env=machine.env | environment) as daemon:
            try:
                yield daemon, lambda: notify.recv(4096).decode().split()
            finally:
                daemon.kill()


def test_systemd_accepts_the_unit(machine):
    machine.sh(f"cp {SYSTEMD}/tarnfs@.service .")
    assert machine.sh("systemd-analyze verify --man=no ./tarnfs@lake.service 2>&1") == ""


def test_the_service_is_ready_when_mounted_restarts_and_stops_cleanly(machine):
    example = (SYSTEMD / "example.toml").read_text()
    for theirs, ours in [
        ("s3://example-bucket/warehouse", f"{machine.home}/wh"),
        ("/srv/tarnfs/example", f"{machine.home}/mnt"),
        ('inbox-group = "tarnfs"', 'inbox-group = "root"'),
    ]:
        assert theirs in example
        example = example.replace(theirs, ours)
    machine.sh(f"mkdir /etc/tarnfs; echo {shlex.quote(example)} > /etc/tarnfs/lake.toml")

    with service(machine) as (daemon, notification):
        assert "READY=1" in notification()
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{daemon.pid}/status").read_text()
        machine.sh("printf 'id\\n1\\n' > a.csv; cp a.csv mnt/t/inbox/")
        assert machine.sh("cat mnt/t/current.csv").split() == ["id", "1"]
    assert machine.mounts() == "1"

    with service(machine) as (daemon, notification):
        assert "READY=1" in notification()
        assert machine.mounts() == "1"
        assert machine.sh("cat mnt/t/current.csv").split() == ["id", "1"]
        daemon.terminate()
        assert "STOPPING=1" in notification()
        assert daemon.wait() == 0
    assert machine.mounts() == "0"


def test_an_unprivileged_user_mounts_drops_and_unmounts(machine):
    script = """tarnfs mount wh mnt; printf 'id\\n7\\n' > mnt/t/inbox/a.csv
        cat mnt/t/current.csv; tarnfs unmount mnt"""
    assert machine.sh(f"{AS_NOBODY} bash -euc {shlex.quote(script)}").split() == ["id", "7"]
    assert machine.mounts() == "0"


def test_a_line_of_fstab_mounts_with_its_options(machine):
    home = machine.home
    (home / "env").write_text(f"# for the daemon\nXDG_STATE_HOME={home}/$(not run)\n")
    options = f"ro,nofail,_netdev,noatime,x-systemd.after=a,allow_other,cache-dir={home}/blocks"
    (home / "fstab").write_text(f"{home}/wh {home}/mnt tarnfs {options},env-file={home}/env 0 0\n")
    mount = "env -i /usr/bin/mount --all --fstab fstab"
    machine.sh(f"mkdir mnt; export HOME=; {mount}; {mount}")
    assert machine.mounts() == "1"
    assert machine.sh(f"{AS_NOBODY} ls mnt") == "t\n"
    assert "Read-only" in machine.sh("touch mnt/t/inbox/a.csv 2>&1 || true")
    assert (home / "blocks").is_dir() and (home / "$(not run)").is_dir()

    pid = int(machine.sh("grep -oP '\"pid\": *\\K[0-9]+' mnt/.tarnfs/status.json"))
    machine.sh("umount mnt")
    assert machine.mounts() == "0"
    wait_for(lambda: not is_running(pid), "the daemon to exit")
