"""Runs the manual's shell examples: each page's `sh` blocks in order, in an empty directory."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: "".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_unmount(tarnfs, page):
    tarnfs.sh(PAGES[page])
    assert str(tarnfs.directory) not in Path("/proc/self/mounts").read_text()


def test_the_manual_names_every_command_and_flag(tarnfs):
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    commands = set(re.findall(r"^  ([a-z]+) ", tarnfs("--help"), re.MULTILINE)) - {"help"}
    assert "mount" in commands
    for command in commands:
        flags = set(re.findall(r"^ +(--[a-z-]+)", tarnfs(command, "--help"), re.MULTILINE))
        assert [word for word in [f"`{command}", *flags] if word not in manual] == []
