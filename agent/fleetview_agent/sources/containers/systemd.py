"""What systemd's own files say: when it last reloaded, and which devices it will give a container at the next."""

import contextlib
import re
from fnmatch import fnmatch

from fleetview_agent.system.host import HostFiles
from fleetview_core.util.times import MINUTE, SECOND, Micros

# A device node's name under /dev, and its major and minor number.
Nodes = dict[str, tuple[int, int]]

# systemd makes these afresh at every reload.
_REMADE = ("generator", "generator.late", "generator.early", "systemd-units-load")
_SETTINGS_FOLDERS = ("run/systemd/transient", "run/systemd/system.control")
# This unit runs once a boot.
_STARTED_AFTER_FIRST_LOAD = "run/systemd/units/invocation:systemd-tmpfiles-setup.service"
_FIRST_LOAD_WITHIN = 3 * MINUTE
_RELOADING = 2 * SECOND


def last_reload(host: HostFiles) -> Micros | None:
    return _newest(host, [f"run/systemd/{name}" for name in _REMADE])


def reload_since_boot(host: HostFiles, booted: Micros, now: Micros) -> Micros | None:
    """The latest reload, once it is over. The boot's own first load leaves the same marks, and is none."""
    reloaded = last_reload(host)
    if reloaded is None or abs(now - reloaded) < _RELOADING:
        return None
    try:
        first_load_over = (host.root / _STARTED_AFTER_FIRST_LOAD).lstat().st_mtime_ns // 1000
    except OSError:
        first_load_over = booted + _FIRST_LOAD_WITHIN
    return reloaded if reloaded > first_load_over else None


def last_update(host: HostFiles, unit: str) -> Micros | None:
    return _newest(host, [f"{folder}/{unit}.d" for folder in _SETTINGS_FOLDERS])


def would_drop(host: HostFiles, unit: str, nodes: Nodes) -> list[str]:
    """The nodes that a reload will deny, because the unit's DeviceAllow list does not hold them."""
    drop_ins = (path for folder in _SETTINGS_FOLDERS for path in host.root.glob(f"{folder}/{unit}.d/*.conf"))
    files = [
        f"run/systemd/transient/{unit}",
        *(str(p.relative_to(host.root)) for p in sorted(drop_ins, key=lambda p: p.name)),
    ]
    policy, allowed = "auto", list[str]()
    for key, value, rights in re.findall(
        r"(?m)^(DevicePolicy|DeviceAllow)=(\S*) *(\w*)", "\n".join(host.read(file) or "" for file in files)
    ):
        if key == "DevicePolicy":
            policy = value
        elif not value:
            allowed = []
        else:
            # Every container may make any node (`char-* m`), which lets it open none.
            allowed.append(value if "rw" in (rights or "rw") else "")
    if policy == "auto" and not allowed:
        return []
    drivers = re.findall(r"(?m)^ *(\d+) (\S+)", (host.read("proc/devices") or "").partition("Block")[0])

    def is_allowed(name: str, major: int, minor: int) -> bool:
        spellings = [f"/dev/{name}", f"/dev/char/{major}:{minor}", f"char-{major}"]
        spellings += [f"char-{driver}" for number, driver in drivers if int(number) == major]
        return any(fnmatch(spelling, entry) for spelling in spellings for entry in allowed)

    return [name for name, numbers in nodes.items() if not is_allowed(name, *numbers)]


def _newest(host: HostFiles, paths: list[str]) -> Micros | None:
    moments = []
    for path in paths:
        with contextlib.suppress(OSError):
            moments.append((host.root / path).stat().st_mtime_ns // 1000)
    return max(moments, default=None)
