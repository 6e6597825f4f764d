"""Gives stores their own settings, and runs the store's conformance suite."""

import json
import os
import subprocess
from collections.abc import Mapping

from harness.product import Tarnfs


def write_stores(tarnfs: Tarnfs, sections: Mapping[str, Mapping[str, str]]) -> None:
    """Writes the file that `TARNFS_STORES` names."""
    lines = []
    for store, variables in sections.items():
        lines.append(f'["{store}"]')
        lines += [f"{name} = {json.dumps(value)}" for name, value in variables.items()]
    path = tarnfs.directory / "stores.toml"
    path.write_text("\n".join(lines))
    tarnfs.env["TARNFS_STORES"] = str(path)


def check_conformance(tarnfs: Tarnfs, url: str) -> None:
    suite = [os.environ["TARNFS_UNIT_TESTS"], "store::conformance"]
    env = tarnfs.env | {"TARNFS_CONFORMANCE_URL": url}
    done = subprocess.run(suite, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "6 passed" in done.stdout, done.stdout
