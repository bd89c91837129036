"""Reports which containers can open their GPUs."""

from fleetview_agent.sources.base import PeriodicSource
from fleetview_agent.sources.containers.watcher import ContainerWatcher
from fleetview_agent.sources.context import Context, GpuListing
from fleetview_core.model.facts import Topic
from fleetview_core.model.software import ContainerReport, body_of
from fleetview_core.model.source_health import SourceHealth, SourceState


class ContainerSource(PeriodicSource[ContainerReport]):
    name = "containers"
    uses_driver = True
    needs_gpus = True
    every = 3
    timeout = 300

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watcher = ContainerWatcher(self.host, context.state_file("containers.json"))
        self._gpu_by_minor: dict[int, str] = {}
        self._latest = ContainerReport()

    def see_gpus(self, listing: GpuListing) -> None:
        minors = {gpu["minor"]: key for key, gpu in listing.by_id().items() if gpu.get("minor") is not None}
        self._gpu_by_minor = self._gpu_by_minor | minors
        super().see_gpus(listing)

    def read(self) -> ContainerReport:
        return self._latest if self.context.paused else self._watcher.read(self._gpu_by_minor)

    def report(self, found: ContainerReport) -> SourceHealth | None:
        self._latest = found
        self.facts.add_snapshot(Topic.CONTAINERS, body_of(found))
        skipped = (container for container in found.containers if container.access == "not checked")
        return next((SourceHealth(SourceState.NOT_CHECKED, container.detail) for container in skipped), None)
