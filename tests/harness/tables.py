"""A small table that tests fill, maintain and read back through commands."""

import json
from pathlib import Path
from typing import Any

from harness.product import Arg, Tarnfs

HEADER = "id,part,ts,value"
Row = tuple[int, str, int, str]


def csv(rows: list[Row]) -> str:
    return "\n".join([HEADER, *(",".join(map(str, row)) for row in rows)]) + "\n"


class Table:
    """Keyed by `id`, ordered by `ts` and by default partitioned by `part`."""

    def __init__(self, tarnfs: Tarnfs, location: Path | str, *flags: Arg, **properties: Arg):
        """A property `a__b_c` is `a.b-c`."""
        self.tarnfs = tarnfs
        self.location = str(location)
        shape = ["--columns", "id bigint, part string, ts bigint, value string"]
        shape += ["--key", "id", "--ordering", "ts"]
        if "--partition-by" not in flags:
            shape += ["--partition-by", "part"]
        for name, value in properties.items():
            shape += ["--set", f"{name.replace('__', '.').replace('_', '-')}={value}"]
        tarnfs("create", location, *shape, *flags)

    @classmethod
    def at(cls, tarnfs: Tarnfs, location: Path | str) -> "Table":
        """One that is there already, such as a copy."""
        table = cls.__new__(cls)
        table.tarnfs, table.location = tarnfs, str(location)
        return table

    def __call__(self, command: str, *args: Arg) -> Any:
        """Runs a command on the table, and gives its report."""
        return json.loads(self.tarnfs(command, self.location, *args, "--json"))

    def fails(self, command: str, *args: Arg) -> str:
        return self.tarnfs.fails(command, self.location, *args)

    def put(self, rows: list[Row], *flags: Arg) -> None:
        self.tarnfs("put", self.location, *flags, "-", stdin=csv(rows))

    def records(self, *flags: Arg) -> list[dict[str, Any]]:
        lines = self.tarnfs("cat", self.location, "--format", "jsonl", *flags).splitlines()
        return [json.loads(line) for line in lines]

    def rows(self, *flags: Arg) -> list[Row]:
        return sorted((r["id"], r["part"], r["ts"], r["value"]) for r in self.records(*flags))

    def history(self) -> list[dict[str, Any]]:
        lines = self.tarnfs("history", self.location, "--json").splitlines()
        return [json.loads(line) for line in lines]

    def stored(self) -> set[Path]:
        """Every file in a local table's directory."""
        return {path for path in Path(self.location).rglob("*") if path.is_file()}
