"""A keyed table with a model of its rows, for tests in which several writers take turns."""

import json
import random
import subprocess
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.readers import rows
from harness.tables import Row

COLUMNS = ("id", "part", "ts", "value")
# The flags of `create` for each kind of table that tarnfs makes besides Iceberg's.
KINDS = {
    "hudi": ("--format", "hudi"),
    "hudi-5": ("--format", "hudi", "--format-version", "5"),
    "hudi-8": ("--format", "hudi", "--format-version", "8"),
    "hudi-9": ("--format", "hudi", "--format-version", "9"),
    "hudi-cow": ("--format", "hudi", "--write-mode", "copy-on-write"),
    "hudi-9-cow": ("--format", "hudi", "--format-version", "9", "--write-mode", "copy-on-write"),
    "delta": ("--format", "delta"),
    "delta-cow": ("--format", "delta", "--write-mode", "copy-on-write"),
}


def as_rows(found: Iterable[Row]) -> Counter[Any]:
    return rows(dict(zip(COLUMNS, row, strict=True)) for row in found)


class Ledger:
    """Chooses random changes, each with a larger `ts`, and knows the rows that they leave."""

    def __init__(self, seed: int, keys: int = 40, moves_keys: bool = False) -> None:
        self.random, self.keys, self.moves_keys = random.Random(seed), keys, moves_keys
        self.live: dict[int, Row] = {}
        self.time = 0

    def upserts(self, count: int = 8) -> list[Row]:
        self.time += 1
        chosen = [
            (key, self.part(key), self.time, f"v{self.time}")
            for key in self.random.sample(range(self.keys), count)
        ]
        self.live |= {row[0]: row for row in chosen}
        return chosen

    def deletes(self, count: int = 3) -> list[Row]:
        self.time += 1
        chosen = self.random.sample(sorted(self.live), min(count, len(self.live)))
        return [(key, self.live.pop(key)[1], self.time, "") for key in chosen]

    def part(self, key: int) -> str:
        return self.random.choice("ab") if self.moves_keys else "ab"[key % 2]

    def drop(self, inbox: Path, scratch: Path) -> None:
        """Copies one change stream of upserts and deletes into an inbox."""
        changes = [("u", row) for row in self.upserts()] + [("d", row) for row in self.deletes()]
        lines = (
            json.dumps({"_op": op, **dict(zip(COLUMNS, row, strict=True))}) for op, row in changes
        )
        (source := scratch / f"{self.time}.jsonl").write_text("\n".join(lines) + "\n")
        subprocess.run(["cp", source, inbox], check=True)

    def rows(self) -> Counter[Any]:
        return as_rows(self.live.values())
