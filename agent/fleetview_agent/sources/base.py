"""The `Source` protocol, and the usual way to implement it."""

import logging
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from fleetview_agent.sources.context import CheckLimits, Context, GpuListing
from fleetview_agent.system.threads import in_thread
from fleetview_core.model.software import HostCheck
from fleetview_core.model.source_health import HEALTHY, SourceHealth, SourceState

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Source(Protocol):
    """Observes one thing on the host, and adds it to `context.facts`. A subclass inherits these defaults.

    One thread calls every method, and only `finish_once` may block. Times are monotonic seconds.
    """

    # Its key in the `sources` snapshot.
    name: ClassVar[str]
    # Whether `fleetview check` reads it too.
    in_check: ClassVar[bool] = True
    # Whether it must keep away from the driver while `context.paused` is set.
    uses_driver: ClassVar[bool] = False
    # Its part of the host's configuration.
    config: Mapping[str, str] = {}

    def __init__(self, context: Context) -> None: ...

    def fileno(self) -> int | None:
        """A descriptor that the daemon watches. It polls when that is readable."""
        return None

    def next_poll(self) -> float:
        """When the daemon must poll at the latest. It also polls whenever it polls another source."""

    def poll(self, now: float, readable: bool) -> None:
        """Does whatever is due."""

    def health(self) -> dict[str, SourceHealth]:
        """Its entries in the `sources` snapshot."""

    def is_busy(self) -> bool:
        """Whether work that it started is still running."""
        return False

    def status(self) -> dict[str, Any]:
        """Its additions to `fleetview agent status`."""
        return {}

    def resend(self) -> None:
        """A new collector has answered. What `context.facts` remembers is sent again without the source's help."""
        return

    def start_once(self) -> None:
        """`check` calls this on every source before it waits for any."""
        return

    def finish_once(self, limits: CheckLimits, result: HostCheck) -> None:
        """Waits within the limits, and adds to `result` what the facts do not say, such as what was not checked."""

    def close(self) -> None:
        return None


class PeriodicSource(Source, Generic[Result]):
    """Calls `read` in a thread, where it may block, and passes its result to `report` in the caller's thread."""

    # The time between reads, in the agent's intervals.
    every: float = 1
    # A read that takes longer than this many seconds counts as failed. No other starts until it has returned.
    timeout: float = 60
    # Whether the first read waits until NVML has listed the GPUs.
    needs_gpus = False
    # Whether the `sources` snapshot has an entry for it even while it works.
    always_listed = True

    def __init__(self, context: Context) -> None:
        self.context, self.host, self.facts = context, context.host, context.facts
        self._due, self._not_before = math.inf if self.needs_gpus else context.started, 0.0
        self._running: Future[Result] | None = None
        self._started, self._health = 0.0, HEALTHY
        context.gpu_listeners.append(self.see_gpus)

    def read(self) -> Result:
        """It must not touch `facts`. An exception marks the source as failed until a read succeeds."""
        raise NotImplementedError

    def report(self, found: Result) -> SourceHealth | None:
        """Adds the result to `facts`. None means that the source is healthy."""
        raise NotImplementedError

    def see_gpus(self, listing: GpuListing) -> None:
        """Called with each of NVML's readings."""
        if self._due == math.inf:
            self.read_soon()

    def read_soon(self) -> None:
        self._due = min(self._due, time.monotonic())
        self._start_if_due(time.monotonic())

    @property
    def period(self) -> float:
        return self.every * self.context.settings.interval

    def next_poll(self) -> float:
        return math.inf if self._running else max(self._due, self._not_before)

    def poll(self, now: float, readable: bool) -> None:
        self._collect(now)
        self._start_if_due(now)

    def health(self) -> dict[str, SourceHealth]:
        health = self._health
        if self.is_busy() and time.monotonic() - self._started > self.timeout:
            health = SourceHealth(SourceState.FAILED, f"a read has taken more than {self.timeout:g} s")
        return {self.name: health} if self.always_listed or health != HEALTHY else {}

    def is_busy(self) -> bool:
        return self._running is not None and not self._running.done()

    def start_once(self) -> None:
        self._start_if_due(time.monotonic())

    def finish_once(self, limits: CheckLimits, result: HostCheck) -> None:
        if not self.await_read(limits):
            result.not_checked.append(f"{self.name.capitalize()}: the read did not finish in time")
            result.is_incomplete = True
        elif self._health.is_blind_spot:
            result.not_checked.append(f"{self.name.capitalize()}: {self._health.detail}")
            result.is_incomplete |= self._health.state == SourceState.FAILED

    def await_read(self, limits: CheckLimits) -> bool:
        """False if the time ran out first."""
        if self._running:
            wait([self._running], limits.last_moment - time.monotonic())
        self._collect(time.monotonic())
        return self._running is None

    def _start_if_due(self, now: float) -> None:
        if now < self.next_poll():
            return
        self._due, self._started, self._running = next_time(self._due, self.period, now), now, in_thread(self.read)
        self._running.add_done_callback(lambda _: self.context.wake())

    def _collect(self, now: float) -> None:
        if not (self._running and self._running.done()):
            return
        # However often `read_soon` is called, the source rests between reads.
        finished, self._running, self._not_before = self._running, None, now + min(5, self.period / 4)
        try:
            self._health = self.report(finished.result()) or HEALTHY
        except Exception as error:
            if self._health.state != SourceState.FAILED:
                log.error("The %s source failed: %s", self.name, error, exc_info=not isinstance(error, OSError))
            self._health = SourceHealth(SourceState.FAILED, f"{type(error).__name__}: {error}")


def next_time(due: float, period: float, now: float) -> float:
    """The first moment after `now` that is a whole number of periods after `due`."""
    return due + period * (1 + (now - due) // period)
