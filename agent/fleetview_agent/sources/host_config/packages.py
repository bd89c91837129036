"""The versions of a few packages, from dpkg's or RPM's own database."""

import contextlib
import re
import struct
from pathlib import Path

from fleetview_agent.system.files import Files

_PACKAGES = re.compile(
    r"(?P<fabric_manager>nvidia-fabric-?manager(-\d+)?)|(?P<toolkit>nvidia-container-toolkit(-base)?)|"
    r"(?P<docker>docker(-ce|\.io)?|moby-engine)|(?P<containerd>(moby-)?containerd(\.io)?)|"
    r"(?P<crio>cri-o)|(?P<podman>podman)|(?P<runc>(moby-)?runc)"
)
_RPM_VERSION_TAG = 1001


def versions(files: Files) -> dict[str, str] | None:
    """By the names in `_PACKAGES`. None where there is no database that can be read."""
    found = [files.parsed("var/lib/dpkg/status", _dpkg)]
    found += [files.parsed(f"{folder}/rpmdb.sqlite", _rpm) for folder in ("usr/lib/sysimage/rpm", "var/lib/rpm")]
    readable = [one for one in found if one is not None]
    return {name: version for one in readable for name, version in one.items()} if readable else None


def _upstream(version: str) -> str:
    """Without the epoch and the distribution's revision."""
    found = re.match(r"(?:\d+:)?(\d+(?:\.\d+)*)", version)
    return found[1] if found else version


def _dpkg(path: Path) -> dict[str, str]:
    found, name = {}, None
    with path.open(errors="replace") as lines:
        for line in lines:
            if line.startswith("Package: "):
                name = package.lastgroup if (package := _PACKAGES.fullmatch(line[9:].strip())) else None
            elif name and line.startswith("Status: ") and line.split()[-1] in ("config-files", "not-installed"):
                name = None
            elif name and line.startswith("Version: "):
                found[name] = _upstream(line[9:].strip())
    return found


def _rpm(path: Path) -> dict[str, str] | None:
    found = {}
    try:
        import sqlite3  # Only RPM hosts pay for it.
    except ImportError:
        return None
    try:
        # Immutable takes no lock, so a package manager never waits for the agent.
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
            for name, number in database.execute("SELECT key, hnum FROM Name").fetchall():
                if (package := _PACKAGES.fullmatch(str(name))) and package.lastgroup:
                    (header,) = database.execute("SELECT blob FROM Packages WHERE hnum = ?", [number]).fetchone()
                    found[package.lastgroup] = _upstream(_rpm_version(header))
    except (sqlite3.Error, struct.error, TypeError, ValueError) as error:
        raise OSError(f"RPM's database is being written, or is damaged: {error}") from None
    return found


def _rpm_version(header: bytes) -> str:
    """A header is two counts, an index of (tag, type, offset, count), and then the data."""
    data = 8 + 16 * struct.unpack_from(">I", header)[0]
    for tag, _, offset, _ in struct.iter_unpack(">4I", header[8:data]):
        if tag == _RPM_VERSION_TAG:
            return header[data + offset : header.index(0, data + offset)].decode()
    raise ValueError("a package has no version")
