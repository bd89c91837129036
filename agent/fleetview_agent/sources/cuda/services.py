"""The NVIDIA services that CUDA depends on, or must not disturb."""

import errno
import os
import socket
from pathlib import Path

from fleetview_agent.system.host import HostFiles

# The kernel cuts a process's name to 15 characters.
FABRIC_MANAGER = "nv-fabricmanage"


def mps_runs(host: HostFiles, running: set[str]) -> bool:
    """A daemon in another PID namespace shows only by its socket, whose file also outlives a daemon that was killed."""
    if any(name.startswith("nvidia-cuda-mps") for name in running):
        return True
    own = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    return _is_bound(Path(own, "control") if own else host.root / "tmp/nvidia-mps/control")


def has_fabric_manager(host: HostFiles) -> bool:
    return any((host.root / root / "usr/bin/nv-fabricmanager").exists() for root in ("", "run/nvidia/driver"))


def stopped(host: HostFiles, running: set[str], on_a_fabric: bool) -> list[str]:
    if not host.shows_the_host or host.hides_processes():
        return []
    # Many images install Fabric Manager whatever the machine. The switches of a B200 board are not on the PCI bus.
    needs_manager = host.has_nvswitch() or (on_a_fabric and _is_enabled(host, "nvidia-fabricmanager"))
    # Where IMEX is started for each job, its unit is not enabled.
    needs_imex = _is_enabled(host, "nvidia-imex") and bool(host.read("etc/nvidia-imex/nodes_config.cfg"))
    services = (("fabric-manager", needs_manager, FABRIC_MANAGER), ("imex", needs_imex, "nvidia-imex"))
    return [name for name, needed, process in services if needed and process not in running]


def _is_enabled(host: HostFiles, unit: str) -> bool:
    return os.path.lexists(host.root / f"etc/systemd/system/multi-user.target.wants/{unit}.service")


def _is_bound(path: Path) -> bool:
    """The kernel refuses a socket of the wrong type only if a live one is there, so the daemon is never disturbed."""
    try:
        descriptor = os.open(path, os.O_PATH)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
                # A socket's address is limited to 108 bytes.
                probe.connect(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ECONNREFUSED)
    return True
