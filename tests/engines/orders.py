"""A table for the engines to read and write, beside a model of the rows that it should hold."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from harness.product import Arg, Tarnfs
from harness.readers import rows

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "version": pa.int32(),
        "dt": pa.date32(),
        "region": pa.string(),
        "note": pa.string(),
        "amount": pa.decimal128(12, 2),
        "huge": pa.decimal128(30, 4),
        "ratio": pa.float64(),
        "weight": pa.float32(),
        "paid": pa.bool_(),
        "blob": pa.binary(),
        "seen": pa.timestamp("us", "UTC"),
        "wall": pa.timestamp("us"),
        "tags": pa.list_(pa.string()),
        "counts": pa.map_(pa.string(), pa.int32()),
        "point": pa.struct({"x": pa.int32(), "label": pa.string()}),
    }
)


def order(key: int, version: int) -> dict[str, Any]:
    """A row whose partition depends on its key alone. Each column has nulls in its own rhythm."""
    n = key + 7 * version
    time = datetime(2025, 1, 15) + timedelta(milliseconds=1001 * n)
    optional = {
        "region": ["north", "south", "北京"][n % 3],
        "note": f"order {key} at version {version}, " + "long enough to fill pages " * (n % 4),
        "amount": Decimal(n * 37 - 5000).scaleb(-2),
        "huge": Decimal((n % 9 - 4) * 10**24 + 1).scaleb(-4),
        "ratio": n / 7,
        "weight": n % 64 / 4,
        "paid": n % 2 == 0,
        "blob": n.to_bytes(4),
        "seen": time.replace(tzinfo=UTC),
        "wall": time,
        "tags": [f"t{n % 5}", None, "z"][: n % 4],
        "counts": dict([("a", n), ("b", None)][: n % 3]),
        "point": {"x": n, "label": None if n % 2 else "even"},
    }
    values = {name: None if n % (5 + i) == 0 else v for i, (name, v) in enumerate(optional.items())}
    return {"id": key, "version": version, "dt": date(2025, 1, 15 + key % 3), **values}


class Orders:
    """`target` is TABLE as commands take it, with any `--catalog`."""

    def __init__(self, tarnfs: Tarnfs, *target: Arg, create: Iterable[Arg] = ()) -> None:
        self.tarnfs = tarnfs
        self.target = target
        self.model: dict[int, dict[str, Any]] = {}
        self.numbers = count(1)
        like = self.file(SCHEMA.empty_table())
        tarnfs("create", *target, "--like", like, "--key", "id", "--partition-by", "dt", *create)

    def file(self, table: pa.Table) -> Path:
        path = self.tarnfs.directory / f"drop-{id(self)}-{next(self.numbers)}.parquet"
        pq.write_table(table, path)
        return path

    def upsert(self, keys: Iterable[int], inbox: Path | None = None) -> None:
        """Gives each key a new row, through an inbox or else with `put`."""
        version = next(self.numbers)
        changed = {key: order(key, version) for key in keys}
        drop = self.file(pa.Table.from_pylist(list(changed.values()), SCHEMA))
        if inbox:
            (inbox / drop.name).write_bytes(drop.read_bytes())
        else:
            self.tarnfs("put", *self.target, drop)
        self.model |= changed

    def delete(self, keys: Iterable[int]) -> None:
        doomed = list(keys)
        self.tarnfs("put", "--delete", *self.target, self.file(pa.table({"id": doomed})))
        for key in doomed:
            self.model.pop(key, None)

    def churn(self, size: int) -> None:
        """Loads rows, then leaves dead ones in every file: scattered, at both ends and in a run."""
        self.upsert(range(size))
        self.upsert(range(0, size + 50, 7))
        self.delete([0, 1, 2, size - 1, *range(size // 3, size // 2), *range(5, size, 101)])

    def rows(self) -> Counter[Any]:
        return rows(self.model.values())


@contextmanager
def meanwhile(step: Callable[[int], object]) -> Iterator[list[int]]:
    """Repeats `step` on another thread until the block ends. Gives the steps finished so far."""
    stop = threading.Event()
    finished: list[int] = []

    def repeat() -> None:
        for number in range(10_000):
            step(number)
            finished.append(number)
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(repeat)
        # So that a block which waits for some number of steps ends when a step fails.
        job.add_done_callback(lambda _: finished.extend(range(10_000)))
        try:
            yield finished
        finally:
            stop.set()
            job.result()


def statements(script: str) -> list[str]:
    """Splits what `tarnfs ddl` prints, where each statement ends a line."""
    return [statement for statement in script.split(";\n") if statement.strip()]
