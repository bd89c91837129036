"""Reads files within a limit on their size."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fleetview_core.util.errors import FleetviewError


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise FleetviewError(f"cannot read it: {error.strerror}.") from None


def read_bounded(stream: IO[bytes], limit: int, already: int = 0) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(2**18):
        if already + content.tell() + len(chunk) > limit:
            size = f"{limit >> 20} MiB" if limit >= 2**20 else f"{limit} bytes"
            raise FleetviewError(f"it is larger than the limit of {size}.")
        content.write(chunk)
    return content.getvalue()


def read_text(path: Path, limit: int) -> str:
    """For settings and secrets, in which every character counts: a guessed encoding would alter some passwords."""
    with opened(path) as file:
        content = read_bounded(file, limit)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        # Saved by an older Windows editor. Such files have always been accepted.
        return content.decode("cp1252", "replace")
