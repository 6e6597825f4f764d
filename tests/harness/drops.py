"""A small mounted table, as the tests of the mount and its inbox look at it."""

import csv
import json
from pathlib import Path
from typing import Any

from harness.product import Tarnfs

COLUMNS = "id bigint, v string, dt string"


def batch(*ids: int, v: str = "x") -> str:
    return "id,v\n" + "".join(f"{number},{v}\n" for number in ids)


def create(tarnfs: Tarnfs, location: str | Path, *flags: str) -> None:
    tarnfs("create", location, "--columns", COLUMNS, "--key", "id", *flags)


class Table:
    """A table's directory in a mount."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.inbox = path / "inbox"
        self.rejected = path / "rejected"

    def column(self, name: str = "v") -> dict[int, str]:
        rows = list(csv.DictReader((self.path / "current.csv").read_text().splitlines()))
        values = {int(row["id"]): row[name] for row in rows}
        assert len(values) == len(rows), "a key is there twice"
        return values

    def ids(self) -> list[int]:
        return sorted(self.column())

    def history(self) -> list[Any]:
        return [json.loads(line) for line in (self.path / "history.jsonl").read_text().splitlines()]

    def sources(self) -> list[list[str]]:
        """The names of the files in each commit."""
        return [[source["name"] for source in line["sources"]] for line in self.history()]

    def waiting(self) -> list[str]:
        """What the inbox lists, beyond its two fixed directories."""
        paths = (str(path.relative_to(self.inbox)) for path in self.inbox.rglob("*"))
        return sorted(path for path in paths if path not in ("update", "delete"))

    def kept(self) -> list[str]:
        return sorted(path.name for path in self.rejected.iterdir() if path.suffix != ".error")

    def reason(self, name: str) -> str:
        return (self.rejected / f"{name}.error").read_text()
