"""Acting in a mount as other users. It needs root."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@dataclass(frozen=True)
class User:
    """A user whose primary group has the same number, and who is in some others."""

    uid: int
    groups: tuple[int, ...] = ()

    def run(self, directory: Path, script: str) -> subprocess.CompletedProcess[bytes]:
        """Starts in the directory, so that the modes of those above it do not matter."""
        return subprocess.run(
            ["bash", "-o", "pipefail", "-c", script],
            cwd=directory,
            capture_output=True,
            check=False,
            user=self.uid,
            group=self.uid,
            extra_groups=self.groups,
        )

    def can(self, directory: Path, script: str) -> bool:
        return self.run(directory, script).returncode == 0

    def sh(self, directory: Path, script: str) -> str:
        done = self.run(directory, script)
        if done.returncode != 0:
            raise AssertionError(f"{script} failed for {self}: {done.stderr!r}")
        return done.stdout.decode()
