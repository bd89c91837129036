"""Reads that tell "not there" from "cannot read", and that are repeated only when the file has changed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Parsed = TypeVar("Parsed")


class Files:
    """Any failure but absence is an OSError, so that an unreadable file never passes for a missing one."""

    def __init__(self, root: Path) -> None:
        self.root = str(root).rstrip("/")
        self._parsed: dict[tuple[str, object], tuple[object, Any]] = {}

    def stat(self, path: str) -> os.stat_result | None:
        """Of a link itself: an absolute target would lead out of the host's root."""
        try:
            return os.lstat(f"{self.root}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(f"{self.root}/{folder}"))  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []

    def text(self, path: str) -> str:
        try:
            with open(f"{self.root}/{path}", "rb", buffering=0) as file:  # noqa: PTH123
                return file.read().decode(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return ""

    def parsed(self, path: str, parse: Callable[[Path], Parsed]) -> Parsed | None:
        try:
            found = os.stat(f"{self.root}/{path}")  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            return None
        stamp = (found.st_ino, found.st_mtime_ns, found.st_size)
        if self._parsed.get((path, parse), (None,))[0] != stamp:
            self._parsed[path, parse] = stamp, parse(Path(f"{self.root}/{path}"))
        result: Parsed = self._parsed[path, parse][1]
        return result
