"""Which kernel the next boot starts, and whether that one has an NVIDIA module."""

import os
import re
from pathlib import Path

from fleetview_agent.system.files import Files

# Not nvidiafb, nvidia-uvm or a backlight driver. Debian renames the module after its branch.
_MODULE = re.compile(r"(?:.*/)?nvidia(-(current|tesla|legacy|open|\d{3}(xx)?))*\.ko(\.(gz|xz|zst))?")
_ADDED_MODULES = ("updates", "extra", "weak-updates", "kernel/drivers/video")
_BUILDERS = ("dkms.service", "akmods.service")


def next_kernel(files: Files) -> dict[str, str]:
    if not files.stat("boot"):
        return {}
    running = files.text("proc/sys/kernel/osrelease")
    installed = [name[8:] for name in files.names("boot") if re.match(r"vmlinu[xz]-[1-9]", name)]
    installed = [release for release in installed if not release.endswith((".old", ".bak", ".hmac", ".gz"))]
    # A running kernel that is not in /boot came over the network, and so will the next.
    release = _chosen(files, installed) if running in installed else None
    return {"kernel.next": release or "unknown", "kernel.next_module": _module_state(files, release, running)}


def _chosen(files: Files, installed: list[str]) -> str | None:
    """GRUB's default entry; None where that is a place in a menu, which only GRUB can count."""
    extra = (f"etc/default/grub.d/{name}" for name in files.names("etc/default/grub.d") if name.endswith(".cfg"))
    entry = _assigned("GRUB_DEFAULT", "\n".join(map(files.text, ["etc/default/grub", *extra])))
    try:
        saved = files.text("boot/grub/grubenv") or files.text("boot/grub2/grubenv")
    except PermissionError:
        if entry == "saved":
            return None
        saved = ""
    entry = _assigned("next_entry", saved) or (_assigned("saved_entry", saved) if entry in ("saved", "") else entry)
    if entry in ("", "0") or entry.startswith("gnulinux-simple"):
        ordinary = [release for release in installed if "debug" not in release] or installed
        return max(ordinary, key=lambda release: [int(number) for number in re.findall(r"\d+", release)])
    return max((release for release in installed if release in entry), key=len, default=None)


def _assigned(name: str, text: str) -> str:
    values: list[str] = re.findall(rf"""(?m)^\s*{name}=["']?([^"'#\n]*)""", text)
    return values[-1].strip() if values else ""


def _module_state(files: Files, release: str | None, running: str) -> str:
    if release is None:
        return "unknown"
    if _has_module(files, release):
        return "present"
    if not _has_module(files, running):
        # Whatever loaded this kernel's module, such as a driver container, will load the next one's.
        return "external"
    return "built at boot" if _is_built_at_boot(files, release) else "missing"


def _has_module(files: Files, release: str) -> bool:
    for folder in (f"usr/lib/modules/{release}", f"lib/modules/{release}"):
        if files.parsed(f"{folder}/modules.dep", _lists_module):
            return True
        # depmod may not have run yet.
        for added in _ADDED_MODULES:
            if any(
                _MODULE.fullmatch(name) for *_, names in os.walk(f"{files.root}/{folder}/{added}") for name in names
            ):
                return True
    return False


def _lists_module(path: Path) -> bool:
    with path.open(errors="replace") as lines:
        return any("nvidia" in line and _MODULE.fullmatch(line.partition(":")[0]) for line in lines)


def _is_built_at_boot(files: Files, release: str) -> bool:
    """It takes a service that builds, the kernel's headers, and no failed build, whose log DKMS leaves behind."""
    enabled = files.names("etc/systemd/system/multi-user.target.wants")
    has_headers = any(files.stat(path) for path in (f"usr/src/kernels/{release}", f"usr/src/linux-headers-{release}"))
    logs = Path(f"{files.root}/var/lib/dkms").glob("nvidia*/*/build/make.log")
    return (
        any(builder in enabled for builder in _BUILDERS)
        and has_headers
        and not any(files.parsed(str(log).removeprefix(f"{files.root}/"), _kernel_of) == release for log in logs)
    )


def _kernel_of(log: Path) -> str:
    """The kernel that a DKMS log is about."""
    with log.open(errors="replace") as lines:
        found = re.search(r"for kernel (\S+)", lines.readline(500))
    return found[1] if found else ""
