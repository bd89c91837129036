"""Which of its GPU device nodes a container's cgroup lets it open."""

import contextlib
import os
import re
import stat
from pathlib import Path

from fleetview_agent.sources.containers.discovery import Running
from fleetview_agent.sources.containers.systemd import Nodes
from fleetview_agent.system.subprocesses import NoAnswer, SubprocessRunner

NVIDIA_MAJOR, CONTROL_MINOR = 195, 255
JOIN_SECONDS = 5
# What a container must have left for the probe to join it.
SPARE_MEMORY, SPARE_PIDS = 32 * 2**20, 4

_LIMITS = ("cpuset.cpus", "cpu.max", "cpu.weight", "memory.max", "pids.max")


class NotChecked(Exception):
    """The message gives the reason."""


def gpu_nodes(dev: Path) -> Nodes:
    nodes: Nodes = {}
    for entry in os.scandir(dev):
        if found := re.fullmatch(r"nvidia(ctl|[0-9]{1,3})", entry.name):
            nodes[entry.name] = NVIDIA_MAJOR, CONTROL_MINOR if found[1] == "ctl" else int(found[1])
        elif entry.name == "nvidia-uvm" and stat.S_ISCHR((info := entry.stat(follow_symlinks=False)).st_mode):
            nodes[entry.name] = os.major(info.st_rdev), os.minor(info.st_rdev)
    return dict(sorted(nodes.items()))


def from_devices_list(container: Running, nodes: Nodes) -> set[str] | None:
    """cgroup v1 shows its rules. None on v2, where they are a BPF program."""
    if not (container.cgroup / "devices.list").exists():
        return None
    rules = re.findall(r"(?m)^[ac] (\*|\d+):(\*|\d+) rw", (container.cgroup / "devices.list").read_text())
    return {
        name
        for name, (major, minor) in nodes.items()
        if any(a in ("*", str(major)) and b in ("*", str(minor)) for a, b in rules)
    }


def limits(container: Running) -> list[str]:
    """An update that changes these also rewrites the device rules."""
    return [_read(container.cgroup / name) for name in _LIMITS]


def by_joining(container: Running, dev: Path, nodes: Nodes, probe: SubprocessRunner) -> set[str]:
    if not os.access(container.cgroup / "cgroup.procs", os.W_OK):
        raise NotChecked("needs root and a writable cgroup tree")
    _require_room(container.cgroup)
    try:
        answer = probe.run(
            {"procs": str(container.cgroup / "cgroup.procs"), "dev": str(dev), "nodes": list(nodes)}, JOIN_SECONDS
        )
    except NoAnswer as error:
        raise NotChecked(str(error)) from None
    if "error" in answer:
        raise NotChecked(answer["error"])
    return set(answer["allowed"])


def _require_room(cgroup: Path) -> None:
    """A pod's limits apply as well as its container's."""
    for level in (cgroup, *cgroup.parents[:2]):
        if "frozen 1" in _read(level / "cgroup.events") or _read(level / "cgroup.freeze") == "1":
            raise NotChecked("it is frozen")
        # The page cache gives way, so it does not count as used.
        cache = re.search(r"(?m)^inactive_file (\d+)", _read(level / "memory.stat"))
        for resource, spare in (("memory", SPARE_MEMORY - int(cache[1] if cache else 0)), ("pids", SPARE_PIDS)):
            used, limit = _read(level / f"{resource}.current"), _read(level / f"{resource}.max")
            if used.isdigit() and limit.isdigit() and int(used) + spare > int(limit):
                raise NotChecked(f"it is near its {resource} limit")


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
