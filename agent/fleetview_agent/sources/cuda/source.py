"""Probes CUDA, and adds the latest result to each of NVML's readings."""

import math
import time

from msgspec.structs import replace

from fleetview_agent.sources.base import PeriodicSource
from fleetview_agent.sources.context import CheckLimits, Context, GpuListing
from fleetview_agent.sources.cuda.checker import CudaChecker, Target
from fleetview_core.catalog.causes import Severity
from fleetview_core.catalog.xids import XidTable
from fleetview_core.model.facts import Topic
from fleetview_core.model.software import CudaReport, CudaResult, HostCheck, body_of
from fleetview_core.model.source_health import SourceHealth, SourceState

_XIDS = XidTable()


class CudaSource(PeriodicSource[CudaReport]):
    name = "cuda"
    uses_driver = True
    needs_gpus = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, self._checker = context.settings, CudaChecker(self.host)
        self.every = (self._settings.cuda_interval or 3600) / self._settings.interval
        # Room for a probe that times out twice.
        self.timeout = 5 * self._settings.driver_timeout + self._settings.cuda_interval
        self._latest, self._targets = CudaReport(), list[Target]()
        self._latest_at = self._listed_at = self._last_active = -math.inf

    def see_gpus(self, listing: GpuListing) -> None:
        targets, was_current = Target.all_of(listing.gpus), self._is_listing_current()
        changed = [target.selector for target in targets] != [target.selector for target in self._targets]
        self._targets, self._listed_at = targets, listing.read_at
        if changed or not was_current:
            self.read_soon()
        if time.monotonic() - self._latest_at <= self.period + self.timeout:
            self._add_results(listing)

    def poll(self, now: float, readable: bool) -> None:
        logged = (event for event in self.facts.pending.events if event.source != "agent")
        if any(_XIDS.explain(event.kind, event.code).severity == Severity.CRITICAL for event in logged):
            self.read_soon()
        super().poll(now, readable)

    def read_soon(self) -> None:
        if self._settings.cuda_interval or self.context.check:
            super().read_soon()

    def read(self) -> CudaReport:
        if check := self.context.check:
            return self._read_once(check) if self._targets else CudaReport()
        # A driver that is not answering NVML gets no more callers, and an old reading cannot show that a GPU is idle.
        if self.context.paused or not self._is_listing_current():
            return CudaReport()
        every, now = self._settings.active_interval, time.monotonic()
        active = bool(every) and now - self._last_active >= every
        self._last_active = now if active else self._last_active
        report = self._checker.check(self._targets, 2 * self._settings.driver_timeout, active)
        # A failure says nothing about the host if the agent itself has lost access.
        return CudaReport() if self.host.lost_devices() else report

    def report(self, found: CudaReport) -> SourceHealth | None:
        self._latest, self._latest_at = found, time.monotonic()
        self.facts.add_snapshot(Topic.CUDA, body_of(found))
        unknown = filter(_is_unknown, found.results.values())
        return next((SourceHealth(SourceState.NOT_CHECKED, str(result)) for result in unknown), None)

    def finish_once(self, limits: CheckLimits, result: HostCheck) -> None:
        # Until the probe has answered, no GPU may pass.
        unanswered = CudaResult("inconclusive", "timeout", detail="the probe gave no result in time")
        self._latest = CudaReport({target.id: unanswered for target in self._targets})
        if self.await_read(limits) and self._health.state == SourceState.FAILED:
            super().finish_once(limits, result)
        self._add_results(self.context.listing)
        result.cuda = self._latest
        result.selectors = [name for target in self._targets for name in (target.id, *target.mig_instances)]

    def _read_once(self, check: CheckLimits) -> CudaReport:
        report = self._checker.check(self._targets, check.seconds_left, check.active, check.deadline)
        # Starting CUDA on a large host can take longer than a quick check allows.
        slow = {gpu: result for gpu, result in report.results.items() if result.stage == "timeout"}
        report.results |= {gpu: replace(result, outcome="inconclusive") for gpu, result in slow.items()}
        return report

    def _is_listing_current(self) -> bool:
        return time.monotonic() - self._listed_at <= 2 * self._settings.interval

    def _add_results(self, listing: GpuListing) -> None:
        """A GPU's `values` are its reading's own, so the result is sent with the reading."""
        for key, gpu in listing.by_id().items():
            result = self._latest.results.get(key)
            if result is None or gpu["values"]["nvml_error"]:
                continue
            if result.outcome in ("ok", "failed"):
                gpu["values"]["cuda_available"] = int(result.outcome == "ok")
            elif _is_unknown(result):
                gpu["values"]["cuda_unknown"] = 1


def _is_unknown(result: CudaResult) -> bool:
    """A kernel is tried only where CUDA has started, and MIG without an instance is a fault of its own."""
    return result.outcome in ("skipped", "inconclusive") and not result.active and result.stage != "mig"
