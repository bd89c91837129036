"""The short-lived process that reads one user's environment, with that user's rights and no more."""

import contextlib
import ctypes
import os
import re
import resource
import sys
from pathlib import Path
from typing import Any

import msgspec

from fleetview_core.model.software import Build
from fleetview_core.parsers import builds

MAX_MEMORY_BYTES = 2**30
MAX_MAPS_BYTES = 16 * 2**20

_CAPABILITY_VERSION = 0x20080522
_FRAMEWORK = re.compile(r" (/[^\n]*?/(?:site|dist)-packages)/(torch|jaxlib|tensorflow|cupy)/")
_COMPAT_LIBRARY = re.compile(r"/compat/[^\n]*libcuda\.so\.(\d[\d.]*\d)")


def of_process(process: Path, cache: dict[str, Any]) -> list[dict[str, Any]]:
    """What the process has really loaded, whatever its PATH or command line says."""
    with (process / "maps").open(errors="replace") as file:
        maps = file.read(MAX_MAPS_BYTES)
    owner, root = process.stat(), process / "root"
    if ids := re.search(
        r"^Uid:\t(\d+).*\nGid:\t(\d+).*\n(?:.*\n)*?Groups:(.*)", (process / "status").read_text(), re.MULTILINE
    ):
        uid, gid, groups = int(ids[1]), int(ids[2]), [int(group) for group in ids[3].split()]
    else:
        uid, gid, groups = owner.st_uid, owner.st_gid, []
    # Inside its root, a container's links cannot lead to the host's files.
    with contextlib.suppress(PermissionError):
        os.chroot(root)
        os.chdir("/")
        root = Path("/")
    _become(uid, gid, groups)
    loaded: dict[str, set[str]] = {}
    for folder, package in _FRAMEWORK.findall(maps):
        loaded.setdefault(folder, set()).add(package.removesuffix("lib"))
    compat = _COMPAT_LIBRARY.search(maps)
    found = [
        _described(root / folder.lstrip("/"), cache) | {"path": folder, "loaded": sorted(used)}
        for folder, used in loaded.items()
    ]
    return [one | {"compat_library": compat and compat[1]} for one in found]


def of_path(path: Path, cache: dict[str, Any]) -> list[dict[str, Any]]:
    owner = (path if path.is_dir() else path.parent).stat()
    _become(owner.st_uid, owner.st_gid, [])
    return [_described(folder, cache) | {"path": str(folder)} for folder in builds.site_packages(path)]


def _become(uid: int, gid: int, groups: list[int]) -> None:
    if os.geteuid() == 0:
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        # Where the owner is root, as in most containers, that has taken no capability away.
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def _described(folder: Path, cache: dict[str, Any]) -> dict[str, Any]:
    # Installing or removing any package changes the folder.
    info = folder.stat()
    stamp = f"{info.st_dev} {info.st_ino} {info.st_mtime_ns}"
    found: list[Build] = cache[stamp] if stamp in cache else builds.read(builds.Folder(folder))
    return {"stamp": stamp, "builds": found}


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read())
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # Nothing more is imported, least of all from the user's files.
    sys.path.clear()
    try:
        read = of_process if request["is_process"] else of_path
        answer: dict[str, Any] = {"found": read(Path(request["path"]), request["cache"])}
    except OSError as error:
        answer = {
            "error": error.strerror or str(error),
            "gone": isinstance(error, FileNotFoundError | ProcessLookupError),
        }
    sys.stdout.buffer.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
