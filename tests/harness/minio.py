"""A real MinIO on loopback."""

import os
import socket
import ssl
import subprocess
import urllib.request
import uuid
from pathlib import Path

import pyarrow.fs

from harness.product import wait_for

KEY = "tarnfs-test-key"
SECRET = "tarnfs-test-secret"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Minio:
    """`stop` and `start` again keep the port and the data. It speaks TLS if `directory` has a
    `certs/public.crt`. `settings` are further variables for the server."""

    def __init__(self, directory: Path, key: str = KEY, secret: str = SECRET, **settings: str):
        self.directory = directory
        self.key, self.secret, self.settings = key, secret, settings
        self.port = free_port()
        certificate = directory / "certs/public.crt"
        self.tls = ssl.create_default_context(cafile=certificate) if certificate.exists() else None
        self.endpoint = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        self.start()

    def start(self) -> None:
        settings = {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            **self.settings,
        }
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        command += ["--certs-dir", str(self.directory / "certs"), str(self.directory / "data")]
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        )
        wait_for(self._is_ready, "MinIO to start")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def env(self, endpoint: str | None = None) -> dict[str, str]:
        """The variables that point tarnfs at it, or at a proxy in front of it."""
        return {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": endpoint or self.endpoint,
            "AWS_REGION": "us-east-1",
        }

    def filesystem(self) -> pyarrow.fs.S3FileSystem:
        return pyarrow.fs.S3FileSystem(
            access_key=self.key,
            secret_key=self.secret,
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )

    def bucket(self) -> str:
        """Makes an empty bucket, and gives its URL."""
        name = f"b-{uuid.uuid4().hex}"
        self.filesystem().create_dir(name)
        return f"s3://{name}"

    def _is_ready(self) -> bool:
        try:
            health = f"{self.endpoint}/minio/health/cluster"
            with urllib.request.urlopen(health, timeout=5, context=self.tls):
                return True
        except OSError:
            return False
