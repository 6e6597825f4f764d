"""Runs workloads, and prints a Markdown table of medians, ratios and peak memory."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.product import Tarnfs

from bench import exchange, formats, growth, lookups, memory, mirror, reads, remote, tpch, writes
from bench.rig import HEADER, Figure, Rig

WORKLOADS: dict[str, Callable[[Rig], Iterator[Figure]]] = {
    workload.__name__.replace("_", "-"): workload
    for module in (reads, tpch, lookups, remote, writes, formats, exchange, mirror, growth, memory)
    for workload in module.WORKLOADS
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"all, or some of: {' '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=float, default=1, help="TPC-H scale (default 1)")
    parser.add_argument("--runs", type=int, default=5, help="runs to take the median of")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {' or '.join(unknown)}")
    tools = Path(os.environ["TARNFS_TOOLS"])
    print(HEADER, flush=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=tools) as directory:
        rig = Rig(Tarnfs(Path(directory)), tools / "tpch", args.scale, args.runs)
        try:
            for name in args.workloads or WORKLOADS:
                for figure in WORKLOADS[name](rig):
                    print(figure.row(rig.peak_memory()), flush=True)
                rig.end_workload()
        finally:
            rig.close()


if __name__ == "__main__":
    main()
