"""Real databases, each with its data in a directory of the test's and its port on loopback."""

import getpass
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engines.install import installed
from engines.process import free_port, running


@dataclass
class Database:
    port: int
    client: list[str]
    """The database's own client, with the arguments that connect it."""
    bare_rows: list[str]
    """The client's arguments that print rows with no heading, border or escapes."""

    def run(self, sql: str) -> str:
        """Runs statements, and gives their rows as lines. A failed statement raises."""
        return subprocess.check_output([*self.client, *self.bare_rows], input=sql, text=True)


@contextmanager
def postgresql(home: Path, programs: Path | None = None) -> Iterator[Database]:
    """A server with logical decoding on, and the database and superuser `postgres`."""
    port, programs, data = free_port(), programs or installed("postgresql") / "bin", home / "data"
    home.mkdir()
    # PostgreSQL refuses to run as root. In a user namespace, root and its files get another id.
    not_root = ["unshare", "--user", "--map-user=1"] if os.geteuid() == 0 else []
    options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
    initdb = [*not_root, f"{programs}/initdb", *options, str(data)]
    subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL)
    settings = {
        "listen_addresses": "127.0.0.1",
        "port": port,
        "unix_socket_directories": "",
        "wal_level": "logical",
        "timezone": "UTC",
        "fsync": "off",
    }
    server = [programs / "postgres", "-D", data, *(f"--{k}={v}" for k, v in settings.items())]
    client = [f"{programs}/psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"]
    client.append(f"postgresql://postgres@127.0.0.1:{port}/postgres?client_encoding=UTF8")
    with running("postgresql", [*not_root, *server], home) as started:
        started.wait_until(lambda: "ready to accept connections" in started.log.read_text())
        try:
            yield Database(port, client, ["--no-align", "--tuples-only"])
        finally:
            # A server that is killed leaves its shared memory behind.
            subprocess.run([*not_root, f"{programs}/pg_ctl", "stop", "-s", "-D", data], check=True)


@contextmanager
def mysql(home: Path) -> Iterator[Database]:
    """A server with its binary log on, and the user `root`."""
    programs = installed("mysql") / "bin"
    server = [f"{programs}/mysqld", *_server_options(home)]
    subprocess.run([*server, "--initialize-insecure"], check=True)
    with _serving([*server, "--mysqlx=OFF"], f"{programs}/mysql", home) as database:
        yield database


@contextmanager
def mariadb(home: Path) -> Iterator[Database]:
    """The system's MariaDB, which scripts/test-engines installs, with the user `root`."""
    options = _server_options(home)
    install = ["mariadb-install-db", *options, "--auth-root-authentication-method=normal"]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
    with _serving(["/usr/sbin/mariadbd", *options], "mariadb", home) as database:
        yield database


def _server_options(home: Path) -> list[str]:
    home.mkdir()
    return ["--no-defaults", f"--datadir={home}/data", f"--user={getpass.getuser()}"]


@contextmanager
def _serving(server: list[str], client: str, home: Path) -> Iterator[Database]:
    """Runs MySQL or MariaDB. `SELECT ... INTO OUTFILE` may write anywhere in `home`."""
    port = free_port()
    network = ["--bind-address=127.0.0.1", f"--port={port}", "--socket=socket"]
    settings = ["--default-time-zone=+00:00", f"--secure-file-priv={home}"]
    address = ["--host=127.0.0.1", f"--port={port}", "--default-character-set=utf8mb4"]
    with running("server", [*server, *network, *settings], home) as started:
        started.wait_until(lambda: "ready for connections" in started.log.read_text())
        connect = [client, "--no-defaults", "--user=root", *address]
        yield Database(port, connect, ["--batch", "--raw", "--skip-column-names"])
