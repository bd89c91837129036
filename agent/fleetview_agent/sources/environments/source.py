"""Reports the framework builds that GPU processes have loaded."""

import time

from msgspec.structs import replace

from fleetview_agent.sources.base import PeriodicSource
from fleetview_agent.sources.context import CheckLimits, Context, GpuListing
from fleetview_agent.sources.environments.watcher import EnvironmentWatcher
from fleetview_core.model.facts import Topic
from fleetview_core.model.software import EnvironmentReport, HostCheck, body_of
from fleetview_core.model.source_health import SourceHealth


class EnvironmentSource(PeriodicSource[EnvironmentReport]):
    name = "environments"
    needs_gpus = True
    every = 6
    timeout = 300

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watcher = EnvironmentWatcher(self.host, context.settings.environments)
        self._gpus_by_pid: dict[int, list[str]] = {}
        self._capabilities: dict[str, str] = {}
        self._latest = EnvironmentReport()

    def see_gpus(self, listing: GpuListing) -> None:
        gpus_by_pid: dict[int, list[str]] = {}
        for key, gpu in listing.by_id().items():
            for pid, _ in gpu.get("processes", []):
                gpus_by_pid.setdefault(pid, []).append(key)
        has_new_process = gpus_by_pid.keys() - self._gpus_by_pid.keys()
        self._gpus_by_pid = gpus_by_pid
        self._capabilities |= listing.capabilities()
        if has_new_process:
            self.read_soon()
        super().see_gpus(listing)

    def read(self) -> EnvironmentReport:
        if check := self.context.check:
            seconds = min(check.seconds_left, check.seconds)
            self._watcher.timeout, self._watcher.deadline = seconds / 2, time.monotonic() + seconds
        return self._watcher.read(self._gpus_by_pid)

    def report(self, found: EnvironmentReport) -> SourceHealth:
        if found.environments:
            found = replace(found, driver=self.context.listing.driver, capabilities=self._capabilities)
        self._latest = found
        self.facts.add_snapshot(Topic.ENVIRONMENTS, body_of(found))
        return self._watcher.health

    def finish_once(self, limits: CheckLimits, result: HostCheck) -> None:
        super().finish_once(limits, result)
        result.not_checked += [
            f"Environment {one.path}: {one.problem}" for one in self._latest.environments if one.problem
        ]
