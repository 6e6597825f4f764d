"""Emulators of the clouds: moto for AWS, Azurite, and fake-gcs-server."""

import base64
import hashlib
import importlib
import json
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from harness.relay import Reply, Request, relay

from engines.install import installed
from engines.process import free_port, listening, require_loopback_only, running

AZURE_ACCOUNTS = {name: base64.b64encode(name.encode() * 8).decode() for name in ["hot", "cold"]}


def library(recipe: str, module: str) -> Any:
    """A module that a recipe installs."""
    if (home := str(installed(recipe))) not in sys.path:
        sys.path.append(home)
    return importlib.import_module(module)


def aws_client(service: str, endpoint: str, key: str = "dummy", secret: str = "dummy") -> Any:
    """A client of boto3. With keys and a region it looks nothing up."""
    keys = {"aws_access_key_id": key, "aws_secret_access_key": secret, "region_name": "us-east-1"}
    return library("moto", "boto3").client(service, endpoint_url=endpoint, verify=False, **keys)


@contextmanager
def serving(name: str, command: list[object], port: int, home: Path) -> Iterator[str]:
    require_loopback_only()
    with running(name, command, home) as server:
        server.wait_until(lambda: listening(port))
        yield f"http://127.0.0.1:{port}"


@contextmanager
def moto(home: Path) -> Iterator[str]:
    port = free_port()
    settings = [f"PYTHONPATH={installed('moto')}", "AWS_EC2_METADATA_DISABLED=true"]
    command = ["env", *settings, sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with serving("moto", command, port, home) as endpoint:
        yield endpoint


@contextmanager
def azurite(home: Path) -> Iterator[str]:
    """Serves each of `AZURE_ACCOUNTS` beneath its name."""
    port = free_port()
    accounts = ";".join(f"{name}:{key}" for name, key in AZURE_ACCOUNTS.items())
    program = installed("azurite") / "node_modules/.bin/azurite-blob"
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    command = ["env", f"AZURITE_ACCOUNTS={accounts}", program, *flags, "--blobPort", port]
    with serving("azurite", command, port, home) as endpoint:
        yield endpoint


class GcsUploads:
    """Stands before fake-gcs-server, which reads, lists and deletes through the XML interface, but
    takes uploads only through the JSON one. The emulator still judges each upload's condition."""

    def __init__(self, emulator: str) -> None:
        self.emulator = emulator
        self.parts: dict[str, dict[int, bytes]] = {}

    def __call__(self, request: Request) -> Reply:
        url = urlsplit(request.target)
        query = {name: it[0] for name, it in parse_qs(url.query, keep_blank_values=True).items()}
        if "uploads" in query:
            self.parts[upload := uuid.uuid4().hex] = {}
            return Reply(200, f"<Result><UploadId>{upload}</UploadId></Result>".encode())
        if "partNumber" in query:
            self.parts.get(query["uploadId"], {})[int(query["partNumber"])] = request.body
            return Reply(200, headers={"etag": '"part"'})
        if "uploadId" in query:
            whole = b"".join(part for _, part in sorted(self.parts.pop(query["uploadId"]).items()))
            status = self.store(url.path, whole, None).status if request.method == "POST" else 200
            return Reply(status, b"<Result><ETag>whole</ETag></Result>")
        if request.method == "PUT":
            generation = request.headers.get("x-goog-if-generation-match")
            return self.store(url.path, request.body, generation)
        request.headers.pop("host")
        return request.send(self.emulator)

    def store(self, path: str, body: bytes, generation: str | None) -> Reply:
        _, bucket, name = path.split("/", 2)
        target = f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart&name={name}"
        target += "" if generation is None else f"&ifGenerationMatch={generation}"
        edge = uuid.uuid4().hex.encode()
        form = b"--%b\r\n\r\n{}\r\n--%b\r\n\r\n%b\r\n--%b--" % (edge, edge, body, edge)
        kind = {"content-type": f"multipart/related; boundary={edge.decode()}"}
        reply = Request("POST", target, kind, form).send(self.emulator)
        if reply.status != 200:
            return reply
        stored = json.loads(reply.body)
        return Reply(
            200, headers={"etag": stored["etag"], "x-goog-generation": stored["generation"]}
        )


@contextmanager
def gcs(home: Path) -> Iterator[str]:
    port = free_port()
    flags = ["-scheme=http", "-backend=memory", "-host=127.0.0.1", f"-port={port}"]
    command: list[object] = [installed("fake-gcs-server") / "fake-gcs-server", *flags]
    command.append(f"-public-host=127.0.0.1:{port}")
    with serving("gcs", command, port, home) as emulator, relay(GcsUploads(emulator)) as endpoint:
        yield endpoint


def is_signed(request: Request, host: str, service: str, secret: str) -> bool:
    """Whether botocore gives a request the signature that it has."""
    botocore = library("moto", "botocore.auth")
    fields = dict(
        part.rstrip(",").split("=") for part in request.headers["authorization"].split()[1:]
    )
    key, _, region, _, _ = fields["Credential"].split("/")
    headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
    url = urlsplit(request.target)._replace(scheme="http", netloc=host).geturl()
    theirs = library("moto", "botocore.awsrequest").AWSRequest(request.method, url, headers)
    theirs.context["timestamp"] = headers["x-amz-date"]
    keys = library("moto", "botocore.credentials").Credentials(key, secret)
    signer = (botocore.S3SigV4Auth if service == "s3" else botocore.SigV4Auth)(
        keys, service, region
    )
    text = signer.string_to_sign(theirs, signer.canonical_request(theirs))
    is_whole = headers["x-amz-content-sha256"] == hashlib.sha256(request.body).hexdigest()
    return is_whole and bool(signer.signature(text, theirs) == fields["Signature"])
