"""Finds running containers from the cgroup tree, and their names from their engines' files."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetview_agent.system.host import HostFiles
from fleetview_core.model.software import ContainerReport

_CONTAINER = re.compile(
    r"(?:(docker|cri-containerd|crio|libpod|nerdctl)-|.*:(cri-containerd):)?([0-9a-f]{64})(?:\.scope)?"
)
_ENGINES = {"cri-containerd": "containerd", "nerdctl": "containerd", "crio": "cri-o", "libpod": "podman"}
_MAX_DEPTH = 7
_BUNDLES = (
    "run/containerd/io.containerd.runtime.v2.task/*/{}/config.json",
    "run/k3s/containerd/io.containerd.runtime.v2.task/*/{}/config.json",
    "run/containers/storage/overlay-containers/{}/userdata/config.json",
)
_POD_ANNOTATIONS = (
    ("io.kubernetes.cri.sandbox-namespace", "io.kubernetes.cri.sandbox-name", "io.kubernetes.cri.container-name"),
    ("io.kubernetes.pod.namespace", "io.kubernetes.pod.name", "io.kubernetes.container.name"),
)
_ENGINE_SETTINGS = {
    "docker": ("etc/docker/daemon.json", "var/snap/docker/current/config/daemon.json"),
    "containerd": ("etc/containerd/**/*.toml", "var/lib/rancher/*/agent/etc/containerd/config.toml"),
    "cri-o": ("etc/crio/crio.conf", "etc/crio/crio.conf.d/*", "usr/share/containers/oci/hooks.d/*"),
    "podman": ("etc/containers/containers.conf", "usr/share/containers/oci/hooks.d/*"),
}
_TOOLKIT_FOLDERS = ("usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit")


@dataclass(frozen=True)
class Running:
    id: str
    engine: str
    # In the hierarchy that controls devices.
    cgroup: Path
    pid: int

    @property
    def unit(self) -> str | None:
        return next((part for part in reversed(self.cgroup.parts) if part.endswith(".scope")), None)


def running(host: HostFiles) -> Iterator[Running]:
    unified = host.root / "sys/fs/cgroup"
    yield from _search(str(unified / "devices" if (unified / "devices/devices.list").exists() else unified), 0)


def _search(folder: str, depth: int) -> Iterator[Running]:
    for child in _subfolders(folder) if depth < _MAX_DEPTH else []:
        if found := _CONTAINER.fullmatch(child.name):
            kind = found[1] or found[2] or ("docker" if folder.endswith("/docker") else "containerd")
            # Podman and systemd images keep their processes one level down.
            for cgroup in (child.path, *(inner.path for inner in _subfolders(child.path))):
                with contextlib.suppress(OSError, ValueError):
                    pid = min(pid for pid in map(int, Path(cgroup, "cgroup.procs").read_text().split()) if pid)
                    yield Running(found[3], _ENGINES.get(kind, kind), Path(cgroup), pid)
                    break
        elif not child.name.endswith((".mount", ".socket", ".swap")):
            yield from _search(child.path, depth + 1)


def _subfolders(folder: str) -> list[os.DirEntry[str]]:
    try:
        # A cgroup's link count tells that it has no children, which saves listing its many files.
        if os.stat(folder).st_nlink == 2:  # noqa: PTH116
            return []
        with os.scandir(folder) as entries:
            return [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def name_of(host: HostFiles, container: str) -> str:
    """`namespace/pod/container`, the engine's name for it, or its short id."""
    with contextlib.suppress(OSError, KeyError, TypeError, AttributeError, IndexError):
        if docker := _json(host.root / f"var/lib/docker/containers/{container}/config.v2.json"):
            return str(docker["Name"]).lstrip("/")
        for bundle in (path for pattern in _BUNDLES for path in host.root.glob(pattern.format(container))):
            notes = _json(bundle).get("annotations", {})
            for keys in (*_POD_ANNOTATIONS, ("nerdctl/name",)):
                if all(key in notes for key in keys):
                    return "/".join(notes[key] for key in keys)
        for entry in _json(host.root / "var/lib/containers/storage/overlay-containers/containers.json"):
            if entry["id"] == container:
                return str(entry["names"][0])
    return container[:12]


def toolkit(host: HostFiles) -> ContainerReport:
    """How the host is set up to hand GPUs to containers."""

    def mentions_nvidia(*patterns: str) -> bool:
        with contextlib.suppress(OSError):
            files = (path for pattern in patterns for path in host.root.glob(pattern))
            return any(
                re.search(r"(?m)^[^#\n]*nvidia", host.read(str(path.relative_to(host.root))) or "") for path in files
            )
        return False

    return ContainerReport(
        toolkit=any((host.root / folder / "nvidia-container-runtime").exists() for folder in _TOOLKIT_FOLDERS),
        cdi=mentions_nvidia("etc/cdi/*", "run/cdi/*"),
        registered={engine: mentions_nvidia(*patterns) for engine, patterns in _ENGINE_SETTINGS.items()},
    )


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
