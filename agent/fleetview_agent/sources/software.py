"""Runs the CUDA, container and environment sources behind the agent's loop, and hands it their latest results."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fleetview_agent.sources.containers.watcher import ContainerWatcher
from fleetview_agent.sources.cuda.checker import CudaChecker, Target
from fleetview_agent.sources.environments.watcher import EnvironmentWatcher
from fleetview_agent.system.host import HostFiles
from fleetview_agent.system.subprocesses import PeriodicTask
from fleetview_core.catalog.metrics import HOST
from fleetview_core.config.settings import AgentSettings
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.model.software import ContainerReport, CudaReport, CudaResult, EnvironmentReport, body_of
from fleetview_core.util.times import Micros

CONTAINERS_EVERY = 3
ENVIRONMENTS_EVERY = 6
# How many seconds overdue a look at containers or environments may be.
PATIENCE = 300

RawGpus = list[dict[str, Any]]


def gpu_by_minor(gpus: RawGpus) -> dict[int, str]:
    return {
        gpu["minor"]: gpu["identity"]["id"] for gpu in gpus if gpu.get("minor") is not None and "id" in gpu["identity"]
    }


def capabilities(gpus: RawGpus) -> dict[str, str]:
    found = ((gpu["identity"].get("id"), (gpu.get("config") or {}).get("gpu.compute_capability")) for gpu in gpus)
    return {gpu: capability for gpu, capability in found if gpu and capability}


def gpus_by_pid(gpus: RawGpus) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for gpu in gpus:
        for pid, _ in gpu.get("processes", []) if "id" in gpu["identity"] else []:
            found.setdefault(pid, []).append(gpu["identity"]["id"])
    return found


def add_cuda_results(gpus: RawGpus, report: CudaReport | None) -> None:
    for gpu in gpus:
        result = report.results.get(gpu["identity"].get("id")) if report else None
        if result is None or gpu["values"]["nvml_error"]:
            continue
        if result.outcome in ("ok", "failed"):
            gpu["values"]["cuda_available"] = int(result.outcome == "ok")
        elif _could_not_tell(result):
            gpu["values"]["cuda_unknown"] = 1


def _could_not_tell(result: CudaResult) -> bool:
    """A kernel is tried only where CUDA has started, and MIG without an instance is a fault of its own."""
    return result.outcome in ("skipped", "inconclusive") and not result.active and result.stage != "mig"


def state_of_cuda(report: CudaReport) -> str:
    return next((f"not checked: {result}" for result in report.results.values() if _could_not_tell(result)), "ok")


def state_of_containers(report: ContainerReport) -> str:
    reasons = (container.detail for container in report.containers if container.access == "not checked")
    return next((f"not checked: {reason}" for reason in reasons), "ok")


class SoftwareSources:
    def __init__(self, settings: AgentSettings, host: HostFiles) -> None:
        self._settings, self._host = settings, host
        self._gpus: RawGpus = []
        self._read_at = self._last_active = float("-inf")
        self._minors: dict[int, str] = {}
        self._pids: dict[int, list[str]] = {}
        self._driver: str | None = None
        self._capabilities: dict[str, str] = {}
        self._started = False
        # Held by whatever may be touching the driver.
        self._probing, self._joining = threading.Lock(), threading.Lock()
        self.paused = False
        self._last_containers = ContainerReport()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self._checker, self._reader = CudaChecker(host), EnvironmentWatcher(host, settings.environments)
        self._watcher = ContainerWatcher(host, Path(settings.state, "containers.json"))
        self._cuda = PeriodicTask(self._check_cuda, settings.cuda_interval or 3600, self._notify)
        self._containers = PeriodicTask(self._look_at_containers, CONTAINERS_EVERY * settings.interval, self._notify)
        self._environments = PeriodicTask(
            self._look_at_environments, ENVIRONMENTS_EVERY * settings.interval, self._notify
        )

    def fileno(self) -> int:
        """Readable when a source has finished a look."""
        return self._woken

    def take_reading(self, gpus: RawGpus, driver: str | None) -> None:
        """Tells the sources what NVML sees, and adds the latest CUDA result to it."""
        targets_changed = [target.selector for target in Target.all_of(gpus)] != [
            t.selector for t in Target.all_of(self._gpus)
        ]
        was_blind = not self._is_current()
        self._gpus, self._read_at, self._minors = gpus, time.monotonic(), self._minors | gpu_by_minor(gpus)
        self._driver, self._capabilities = driver, self._capabilities | capabilities(gpus)
        pids, self._pids = self._pids, gpus_by_pid(gpus)
        if targets_changed or was_blind:
            self.probe_soon()
        if not self._started:
            self._containers.ask()
        if not self._started or self._pids.keys() - pids.keys():
            self._environments.ask()
        self._started = True
        add_cuda_results(gpus, self._cuda.latest(self._cuda_patience))

    @property
    def is_busy(self) -> bool:
        return self._probing.locked() or self._joining.locked()

    def probe_soon(self) -> None:
        if self._settings.cuda_interval:
            self._cuda.ask()

    def snapshots(self, at: Micros) -> list[Snapshot]:
        """Call when `fileno` is readable."""
        os.read(self._woken, 4096)
        reports = {
            Topic.CUDA: self._cuda.latest(self._cuda_patience),
            Topic.CONTAINERS: self._containers.latest(PATIENCE),
            Topic.ENVIRONMENTS: self._environments.latest(PATIENCE),
        }
        return [Snapshot(topic, HOST, at, body_of(report)) for topic, report in reports.items() if report]

    def states(self) -> dict[str, str]:
        containers = self._containers.latest(PATIENCE) or ContainerReport()
        return {
            "cuda": self._cuda.problem(self._cuda_patience)
            or state_of_cuda(self._cuda.latest(self._cuda_patience) or CudaReport()),
            "containers": self._containers.problem(PATIENCE) or state_of_containers(containers),
            "environments": self._environments.problem(PATIENCE) or self._reader.state,
        }

    @property
    def _cuda_patience(self) -> float:
        """Room for a probe that times out twice."""
        return 5 * self._settings.driver_timeout + self._settings.cuda_interval

    def _is_current(self) -> bool:
        return time.monotonic() - self._read_at <= 2 * self._settings.interval

    def _check_cuda(self) -> CudaReport:
        # A driver that is not answering NVML gets no more callers, and old readings cannot say that a GPU is idle.
        with self._probing:
            return self._probe() if self._is_current() and not self.paused else CudaReport()

    def _probe(self) -> CudaReport:
        every, now = self._settings.active_interval, time.monotonic()
        active = bool(every) and now - self._last_active >= every
        self._last_active = now if active else self._last_active
        report = self._checker.check(Target.all_of(self._gpus), 2 * self._settings.driver_timeout, active)
        # What fails for want of the agent's own access says nothing about the host.
        return CudaReport() if self._host.lost_devices() else report

    def _look_at_containers(self) -> ContainerReport:
        with self._joining:
            if not self.paused:
                self._last_containers = self._watcher.read(self._minors)
            return self._last_containers

    def _look_at_environments(self) -> EnvironmentReport:
        report = self._reader.read(self._pids)
        return replace(report, driver=self._driver, capabilities=self._capabilities) if report.environments else report

    def _notify(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b".")
