"""Follows each container's access to its GPUs over time."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fleetview_agent.sources.containers import access, discovery, systemd
from fleetview_agent.sources.containers.discovery import Running
from fleetview_agent.system.host import HostFiles
from fleetview_agent.system.subprocesses import SubprocessRunner
from fleetview_core.model.software import Container, ContainerReport
from fleetview_core.util import times
from fleetview_core.util.folders import write_atomically
from fleetview_core.util.times import SECOND

# A runtime adds the devices just after it makes the cgroup, and systemd applies a reload just after it stamps it.
SETTLING = 2 * SECOND

_CUDA_IMAGE = re.compile(rb"(?:^|\0)(?:CUDA_VERSION|NVIDIA_REQUIRE_CUDA|NVIDIA_VISIBLE_DEVICES)=")
_WANTS_NO_GPU = re.compile(rb"(?:^|\0)(?:NVIDIA_VISIBLE_DEVICES=(?:void|none|)|CUDA_VISIBLE_DEVICES=(?:-1|))(?:\0|$)")


class _Tracked(Struct):
    # The cgroup's inode: a restarted container keeps its id and gets a new cgroup.
    incarnation: int
    container: Container
    granted: set[str] = set()
    allowed: set[str] = set()
    # The state of its limits and of systemd when it was last probed. It is probed again when that changes.
    joined_for: str = ""


class ContainerWatcher:
    def __init__(self, host: HostFiles, state_file: Path | None) -> None:
        self._host, self._state_file = host, state_file
        self._probe = SubprocessRunner("fleetview_agent.sources.containers.cgroup_probe")
        # Kept across restarts, or a revoked container would look like one that never had access.
        self._known: dict[str, _Tracked] = {}
        self._saved = b"{}"
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._saved = state_file.read_bytes() if state_file else b"{}"
            self._known = msgspec.json.decode(self._saved, type=dict[str, _Tracked])

    def read(self, gpu_by_minor: Mapping[int, str]) -> ContainerReport:
        found = {}
        for running in discovery.running(self._host):
            # It may end at any point of this.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found[running.id] = self._read_container(running, gpu_by_minor)
        self._known = found
        if self._state_file and (content := msgspec.json.encode(found, order="sorted")) != self._saved:
            with contextlib.suppress(OSError):
                write_atomically(self._state_file, content, durable=False)
                self._saved = content
        containers = [
            one.container
            for _, one in sorted(found.items())
            if one.container.access != "none" or one.container.cuda_image
        ]
        return replace(discovery.toolkit(self._host), containers=containers) if containers else ContainerReport()

    def _read_container(self, running: Running, gpu_by_minor: Mapping[int, str]) -> _Tracked:
        incarnation, process = running.cgroup.stat().st_ino, self._host.root / f"proc/{running.pid}"
        known = self._known.get(running.id)
        if known is None or known.incarnation != incarnation:
            name = discovery.name_of(self._host, running.id)
            known = _Tracked(incarnation, Container(running.id[:12], name, running.engine, self._started(running.pid)))
        if known.container.access == "none" and known.joined_for:
            return known
        try:
            if times.now() - known.container.started < SETTLING:
                return replace(known, container=replace(known.container, access="none"))
            nodes = access.gpu_nodes(process / "root/dev")
            if nodes:
                return self._with_access(known, running, nodes, gpu_by_minor)
            # Safe to read: a process with no GPU is not stuck in the driver.
            with (process / "environ").open("rb") as file:
                variables = file.read(2**20)
            cuda_image = bool(_CUDA_IMAGE.search(variables)) and not _WANTS_NO_GPU.search(variables)
            # WSL gives a container its GPUs through this one device.
            cuda_image &= not (process / "root/dev/dxg").exists()
            return replace(
                known, container=replace(known.container, access="none", cuda_image=cuda_image), joined_for="start"
            )
        except PermissionError:
            return replace(known, container=replace(known.container, access="not checked", detail="needs root"))

    def _with_access(
        self, known: _Tracked, running: Running, nodes: systemd.Nodes, gpu_by_minor: Mapping[int, str]
    ) -> _Tracked:
        reloaded, unit, before = systemd.last_reload(self._host), running.unit, known.container
        if reloaded and abs(times.now() - reloaded) < SETTLING:
            return known
        reason = repr((reloaded, unit and systemd.last_update(self._host, unit), access.limits(running)))
        allowed, detail = access.from_devices_list(running, nodes), ""
        if allowed is None:
            try:
                dev = self._host.root / f"proc/{running.pid}/root/dev"
                allowed = (
                    known.allowed if reason == known.joined_for else access.by_joining(running, dev, nodes, self._probe)
                )
            except access.NotChecked as why:
                allowed, detail, reason = known.allowed, str(why), ""
        granted = known.granted | allowed
        dropped = (
            systemd.would_drop(self._host, unit, {name: nodes[name] for name in nodes if name in (granted or nodes)})
            if unit
            else []
        )
        since_start = reloaded if reloaded and reloaded > before.started else None
        lost = bool(granted - allowed) if granted else before.access == "revoked"
        # Denied when first seen. If it was given the driver's libraries, the reload must have taken its access.
        if not (granted or known.joined_for or detail) and dropped and since_start:
            lost = bool(re.search("libcuda|libnvidia-ml", self._host.read(f"proc/{running.pid}/mountinfo") or ""))
        if lost:
            now = replace(
                before, access="revoked", reloaded=before.reloaded if before.access == "revoked" else since_start
            )
            detail = f"Its cgroup denies /dev/{', /dev/'.join(sorted((granted or set(nodes)) - allowed))}"
        else:
            now = replace(before, access="not checked" if detail else "ok" if allowed else "never", reloaded=None)
        minors = [
            minor
            for name, (major, minor) in nodes.items()
            if major == access.NVIDIA_MAJOR and name in (granted or nodes)
        ]
        gpus = [gpu_by_minor[minor] for minor in minors if minor in gpu_by_minor]
        at_risk = bool(dropped) and now.access in ("ok", "not checked")
        return _Tracked(
            known.incarnation, replace(now, gpus=gpus, at_risk=at_risk, detail=detail), granted, allowed, reason
        )

    def _started(self, pid: int) -> times.Micros:
        fields = (self._host.read(f"proc/{pid}/stat") or "").rpartition(")")[2].split()
        ticks = int(fields[19]) if len(fields) > 19 else 0
        return self._host.boot_time() + ticks * SECOND // os.sysconf("SC_CLK_TCK")
