"""A mounted table that is fed and read as other systems would: by `cp` and `mv` alone."""

import json
import subprocess
from pathlib import Path
from typing import Any

from harness.product import Arg, Mount, Tarnfs

FORMATS = ["iceberg", "hudi", "delta"]
ACCOUNTS = "id bigint, name string, balance decimal(12,2), opened date"


def settings(prefix: str, **values: Arg) -> list[str]:
    """The flags of `create` for some settings. A key `a_b` is `a-b`."""
    return [f"--set=tarnfs.{prefix}.{k.replace('_', '-')}={v}" for k, v in values.items()]


class Exchange:
    def __init__(self, mount: Mount, name: str = "t") -> None:
        self.mount, self.tarnfs, self.path = mount, mount.tarnfs, mount / name

    def send(self, to: str, content: str | bytes) -> bool:
        """Copies a file to a path beneath `inbox/`, and tells whether `cp` succeeded."""
        source = self.tarnfs.directory / "sent"
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        return subprocess.run(["cp", source, self.path / "inbox" / to], check=False).returncode == 0

    def lines(self) -> list[str]:
        return sorted((self.path / "current.csv").read_text("utf-8-sig").splitlines()[1:])

    def receipt(self, name: str) -> Any:
        return json.loads((self.path / f"receipts/{name}.json").read_text())

    def reason(self, name: str) -> str:
        return (self.path / f"rejected/{name}.error").read_text()

    def listed(self, outbox: str) -> list[Path]:
        return list((self.path / "outbox" / outbox).iterdir())

    def take(self, outbox: str) -> bytes:
        """The listed file's bytes, after which it is removed."""
        [file] = self.listed(outbox)
        content = file.read_bytes()
        file.unlink()
        return content


def exchange(tarnfs: Tarnfs, *flags: Arg, columns: str = ACCOUNTS, key: str = "id") -> Exchange:
    """Creates `wh/t`, and mounts it."""
    warehouse = tarnfs.directory / "wh"
    tarnfs("create", warehouse / "t", "--columns", columns, "--key", key, *flags)
    return Exchange(tarnfs.mount(warehouse, "--refresh", "0s"))
