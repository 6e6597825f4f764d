"""Searches stored files for text, decoding whatever would hide it."""

import base64
import contextlib
import io
import re
import zlib
from pathlib import Path

import pyarrow.parquet as pq


def decoded(content: bytes) -> bytes:
    """A file's bytes, followed by all that they decode to."""
    parts = [content]
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        parts.append(repr(pq.ParquetFile(io.BytesIO(content)).read().to_pydict()).encode())
    elif content.startswith(b"Obj\x01") and b"deflate" in content:
        # Each block follows the sync marker that also ends the file, and two numbers.
        for block in content.split(content[-16:])[1:-1]:
            lengths = re.match(rb"([\x80-\xff]*[\x00-\x7f]){2}", block)
            assert lengths
            parts.append(zlib.decompress(block[lengths.end() :], wbits=-15))
    elif content.startswith(b"{"):
        for text in re.findall(rb'"([A-Za-z0-9+/]{40,}=*)"', content):
            with contextlib.suppress(ValueError):
                parts.append(base64.b64decode(text))
    return b"".join(parts)


def holding(files: dict[str, bytes], text: str) -> list[str]:
    """The files that have the text in their names or their contents."""
    return sorted(
        name for name, it in files.items() if text in name or text.encode() in decoded(it)
    )


def beneath(directory: Path | str) -> dict[str, bytes]:
    """Every file and directory, by its path from here."""
    paths = Path(directory).rglob("*")
    return {
        str(it.relative_to(directory)): it.read_bytes() if it.is_file() else b"" for it in paths
    }
