"""The 22 queries of TPC-H, on eight Iceberg tables of which `lineitem` has had updates."""

from collections.abc import Iterator
from typing import Any

from harness import lineitem, readers

from bench.rig import Figure, Rig, check_same, medians, stored, timed, views

OTHER_KEYS = {
    "customer": "c_custkey",
    "nation": "n_nationkey",
    "orders": "o_orderkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey,ps_suppkey",
    "region": "r_regionkey",
    "supplier": "s_suppkey",
}
PEER = "DuckDB `iceberg_scan`"


def tpch(rig: Rig) -> Iterator[Figure]:
    def seconds(sources: dict[str, str], results: list[Any]) -> tuple[float, float]:
        """Two rounds of every query, in a new session."""

        def round_of_queries() -> None:
            results.append([sql.sql(query).fetchall() for query in queries])

        def declare() -> None:
            for name, source in sources.items():
                sql.execute(f"CREATE VIEW {name} AS FROM {source}")

        with readers.connect("avro", "iceberg") as sql:
            return timed(declare) + timed(round_of_queries), timed(round_of_queries)

    queries = [
        it for (it,) in readers.connect("tpch").sql("SELECT query FROM tpch_queries()").fetchall()
    ]
    warehouse, names = rig.new_path(), [*OTHER_KEYS, "lineitem"]
    rig.load_updated(warehouse / "lineitem")
    for name, key in OTHER_KEYS.items():
        file = lineitem.generate(rig.source().parent, rig.scale, name)
        rig.tarnfs("create", warehouse / name, "--like", file, "--key", key)
        rig.tarnfs("put", warehouse / name, file)
    runs: list[tuple[float, ...]] = []
    for _ in range(rig.runs):
        ours: list[Any] = []
        theirs: list[Any] = []
        with rig.mount(warehouse) as mount:
            mounted = seconds({it: views(mount / it / "current") for it in names}, ours)
        runs.append(mounted + seconds({it: stored(warehouse / it) for it in names}, theirs))
        check_same(ours, theirs)
    first, again, their_first, their_second = medians(runs)
    yield Figure("All 22 TPC-H queries, again", again, PEER, their_second, 0.8)
    yield Figure("All 22 TPC-H queries, fresh mount", first, PEER, their_first, 1.2)


WORKLOADS = [tpch]
