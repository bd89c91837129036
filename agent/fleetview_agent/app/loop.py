"""The agent's one loop: it waits on its sources and its timers, and never on the driver or the network."""

import logging
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fleetview_agent.app import control
from fleetview_agent.app.control import Control
from fleetview_agent.app.pause import Pause
from fleetview_agent.export import destinations, spool
from fleetview_agent.export.telemetry import Encoder
from fleetview_agent.sources.containers import systemd
from fleetview_agent.sources.events import EventMerger
from fleetview_agent.sources.host_config.reader import HostConfigReader
from fleetview_agent.sources.kernel_log.kmsg import KernelLog
from fleetview_agent.sources.nvml.inventory import Observations
from fleetview_agent.sources.nvml.supervisor import Message, Supervisor
from fleetview_agent.sources.software import PATIENCE, SoftwareSources
from fleetview_agent.system.clock import NOTABLE_SKEW, Clock
from fleetview_agent.system.host import HostFiles
from fleetview_agent.system.processes import WorkloadResolver
from fleetview_agent.system.subprocesses import PeriodicTask
from fleetview_core import __version__
from fleetview_core.catalog.causes import Severity
from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.metrics import HOST
from fleetview_core.catalog.nvml_codes import DriverState, NvmlError
from fleetview_core.catalog.xids import XidTable
from fleetview_core.config.settings import Settings
from fleetview_core.model.facts import DriverEvent, HostFacts, Reading, Snapshot, Topic, stable_id
from fleetview_core.util import lockfile, times
from fleetview_core.util.sdnotify import ServiceManager
from fleetview_core.util.times import SECOND, Micros

log = logging.getLogger(__name__)

FILE_POLL_SECONDS = 0.2
LAST_DELIVERY_SECONDS = 2.0
SETUP_EVERY = 6
# NVML lists the GPUs once, when it starts. While one is lacking, it is started again after this many readings.
RELIST_EVERY = 30

_XIDS = XidTable()
_STOPPED_BY_A_PAUSE = ("nvml", "nvml-events", "cuda", "containers")
_MAY_BE_OWN_FAULT = (DriverState.UNOBSERVABLE, DriverState.NOT_LOADED)
_NO_ACCESS = (NvmlError.NO_PERMISSION, NvmlError.OPERATING_SYSTEM, NvmlError.UNKNOWN)


def run(settings: Settings) -> None:
    """Reports until SIGINT or SIGTERM."""
    state = Path(settings.agent.state)
    with lockfile.claim(state, "agent", spool.FORMAT_VERSION):
        signalled, signal_pipe = os.pipe()
        os.set_blocking(signal_pipe, False)
        signal.set_wakeup_fd(signal_pipe)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        Agent(settings, state).run_until_readable(signalled)


class Agent:
    def __init__(self, settings: Settings, state: Path) -> None:
        own, self._systemd = settings.agent, ServiceManager()
        self._interval, self._files = own.interval, HostFiles(Path(own.host_root))
        self._host = HostFacts(
            own.host or socket.gethostname(), own.pool, self._files.machine_id(), round(own.interval * SECOND)
        )
        self._clock, self._boot_time = Clock(), self._files.boot_time()
        boot_id = self._files.boot_id() or str(self._boot_time // (60 * SECOND))
        self._boot = DriverEvent(
            stable_id(boot_id), self._boot_time, self._boot_time, EventKind.BOOT, f"Boot {boot_id}", source="agent"
        )
        self._senders, self._started = destinations.senders(settings, state), times.now()
        self._control, self._pause = Control(state), Pause(state / "paused-until")
        self._sources: dict[str, str] = {}
        self._sources_at: Micros = 0
        self._encoder = Encoder(self._host, self._boot_time)
        self._driver = Supervisor(self._files, own.interval, own.driver_timeout, own.start_timeout)
        self._kernel_log = KernelLog(
            Path(own.kernel_log), state / "kernel-log.cursor", boot_id, self._boot_time, self._clock.now
        )
        self._events = EventMerger()
        self._observations = Observations(state, WorkloadResolver(self._files))
        self._ignored, self._readings_short = own.ignore_gpus, 0
        self._software = SoftwareSources(own, self._files)
        self._facts = self._blank()
        self._config = self._files.config()
        # In a thread, because /boot may be a dead mount and the module's parameters are a file of the driver's.
        self._setup = PeriodicTask(HostConfigReader(self._files).read, SETUP_EVERY * own.interval, lambda: None)
        self._reloaded: Micros | None = None
        self._driver_config: dict[str, str] = {}
        self._nvml_sources: dict[str, str] = {}
        # When the reading that is awaited was asked for, unless a heartbeat has gone out since.
        self._asked_at: Micros | None = None

    def run_until_readable(self, stop: int) -> None:
        log.info("Reporting %s every %g s", self._host.host, self._interval)
        for sender in self._senders:
            sender.start()
        self._setup.ask()
        self._facts.events.append(self._boot)
        next_tick = time.monotonic()
        self._systemd.ready()
        try:
            while stop not in (readable := self._wait(stop, next_tick)):
                now, state_before = time.monotonic(), self._driver.state
                self._systemd.alive()
                if self._control.fileno() in readable:
                    self._control.serve(self._answer)
                if self._follow_pause():
                    next_tick = now
                elif self._driver.fileno() in readable:
                    for message in self._driver.receive(now):
                        self._take_message(message, now)
                else:
                    self._driver.enforce_deadline(now)
                if self._driver.state not in (state_before, DriverState.OK):
                    self._heartbeat(self._clock.now())
                if self._software.fileno() in readable:
                    for snapshot in self._software.snapshots(self._clock.now()):
                        self._observations.add_snapshot(snapshot, self._facts)
                if now >= next_tick:
                    next_tick += self._interval * (1 + (now - next_tick) // self._interval)
                    self._tick(now)
                for line in self._kernel_log.read():
                    if line.message.pci not in self._ignored:
                        self._events.add_kernel_line(line, now)
                self._ship(self._events.take(now))
        finally:
            self._systemd.stopping()
            self._ship(self._events.take(time.monotonic(), everything=True))
            self._driver.close()
            for sender in self._senders:
                sender.stop(LAST_DELIVERY_SECONDS)

    def _answer(self, request: control.Message) -> control.Message:
        if isinstance(request.get("pause"), int):
            self._pause.set(request["pause"])
        paused = self._driver.state == DriverState.PAUSED
        resting = dict.fromkeys(_STOPPED_BY_A_PAUSE if paused else (), "paused")
        return {
            "host": self._host.host,
            "pid": os.getpid(),
            "version": __version__,
            "started": times.to_iso(self._started),
            "driver": self._driver.state.label,
            "paused_until": times.to_iso(until) if (until := self._pause.until) else None,
            "released": paused and not (self._driver.lingering() or self._software.is_busy),
            "stuck_workers": self._driver.lingering(),
            "sources": self._sources | resting,
            "destinations": [sender.status() for sender in self._senders],
        }

    def _follow_pause(self) -> bool:
        """Whether a pause has just begun or ended."""
        wanted = self._pause.until is not None
        if wanted == self._software.paused:
            return False
        self._software.paused = wanted
        (self._driver.pause if wanted else self._driver.resume)()
        return True

    def _wait(self, stop: int, next_tick: float) -> list[int]:
        now = time.monotonic()
        timers = [next_tick, now + self._systemd.seconds, self._driver.deadline, self._events.due]
        if self._kernel_log.has_more or self._kernel_log.needs_polling:
            timers.append(now if self._kernel_log.has_more else now + FILE_POLL_SECONDS)
        descriptors = [
            fd
            for fd in (
                stop,
                self._driver.fileno(),
                self._kernel_log.fileno(),
                self._software.fileno(),
                self._control.fileno(),
            )
            if fd is not None
        ]
        return select.select(descriptors, [], [], max(0, min(timer for timer in timers if timer is not None) - now))[0]

    def _tick(self, now: float) -> None:
        self._kernel_log.open()
        config = self._files.config()
        if config.get("driver.installed_version") != self._config.get("driver.installed_version"):
            self._driver.replace_worker()
        if config != self._config:
            self._setup.ask()
        self._config = config
        for sender in (sender for sender in self._senders if sender.store_changed.is_set()):
            sender.store_changed.clear()
            self._observations.repeat_everything(self._clock.now(), self._facts)
            self._facts.events.append(self._boot)
            self._kernel_log.rewind()
            self._reloaded = None
        self._note_reload()
        if (
            not self._software.paused
            and self._driver.request(now)
            and self._driver.state in (DriverState.OK, DriverState.WAITING)
        ):
            self._asked_at = self._clock.now()
        elif not self._facts.readings:
            self._heartbeat(self._clock.now())

    def _note_reload(self) -> None:
        at = systemd.reload_since_boot(self._files, self._boot_time, times.now())
        if at and at != self._reloaded:
            self._reloaded, kind = at, EventKind.SYSTEMD_RELOAD
            self._facts.events.append(
                DriverEvent(stable_id(kind.value, at), at, at, kind, "systemd reloaded its units", source="agent")
            )

    def _take_message(self, message: Message, now: float) -> None:
        if message["type"] == "xid":
            identity = message["identity"]
            self._events.add_nvml_xid(message["code"], identity.get("id"), identity.get("pci"), self._clock.now(), now)
        elif message["type"] == "reading":
            at, gpus = self._asked_at or self._clock.now(), message["gpus"]
            # With its own access gone, GPUs vanish or fail for this process alone.
            if lost := self._files.lost_devices():
                self._heartbeat(at, lost=lost)
                return
            self._software.take_reading(gpus, (message["config"] or self._driver_config).get("driver.version"))
            wanted = self._gpus_on_the_bus(message["excluded"]) if self._files.is_given_every_gpu() else []
            is_short = self._observations.add_reading(gpus, at, self._facts, wanted)
            self._readings_short = self._readings_short + 1 if is_short else 0
            if is_short and self._readings_short % RELIST_EVERY == 0:
                self._driver.replace_worker()
            self._driver_config |= (message["config"] or {}) | {"gpu.count": str(len(gpus))}
            denied = [str(gpu["index"]) for gpu in gpus if gpu["values"]["nvml_error"] in _NO_ACCESS]
            self._nvml_sources = {
                "nvml": f"failed: cannot read GPU {', '.join(denied)}" if denied else "ok",
                "nvml-events": message["events"],
            }
            self._heartbeat(at, answered=True)

    def _gpus_on_the_bus(self, excluded: Sequence[str] = ()) -> list[str]:
        return [address for address in self._files.bus.gpus() if address not in (*excluded, *self._ignored)]

    def _heartbeat(self, at: Micros, answered: bool = False, lost: Sequence[str] = ()) -> None:
        """The host's own reading, and whatever has changed in its configuration and its sources."""
        state = self._driver.state if answered or self._driver.state != DriverState.OK else DriverState.WAITING
        lost = lost or (self._files.lost_devices() if state in _MAY_BE_OWN_FAULT else [])
        state = DriverState.UNOBSERVABLE if lost else state
        self._facts.readings.append(Reading(HOST, at, {"driver_state": int(state)}))
        self._asked_at = None
        if state == DriverState.NOT_LOADED:
            self._driver_config = {"driver.version": "none"}
            self._observations.add_bare_gpus(self._gpus_on_the_bus(), at, self._facts)
        config = (self._setup.latest(PATIENCE) or {}) | self._driver_config | self._config
        self._observations.add_snapshot(Snapshot(Topic.CONFIG, HOST, at, config), self._facts)
        main = self._senders[0]
        nvml = {"nvml": f"failed: {self._driver.detail}"} if self._driver.detail else self._nvml_sources
        sources = {**nvml, "kernel-log": self._kernel_log.state, "spool": main.spool.state, **self._software.states()}
        if lost:
            sources["nvml"] = f"failed: the agent itself has lost access to {', '.join(lost)}; restart its container"
        # The skew is told in the collector's time, or it would be refused as far ahead, or lose to older news.
        ahead, measured_at = main.clock_ahead
        self._clock.compare(ahead, measured_at)
        skew = ahead if abs(ahead) >= NOTABLE_SKEW and not self._clock.resisted else 0
        if abs(wrong := self._clock.resisted or ahead) >= NOTABLE_SKEW:
            sources["clock"] = f"{times.format_duration(round(abs(wrong), -7))} {'ahead' if wrong > 0 else 'behind'}"
        if problem := self._setup.problem(PATIENCE):
            sources["configuration"] = problem
        self._sources = sources
        told_at = at - skew
        # The skew is known only roughly, and must not date this before what it replaces.
        if 0 <= self._sources_at - told_at < NOTABLE_SKEW:
            told_at = self._sources_at + 1
        is_news = self._observations.add_snapshot(Snapshot(Topic.SOURCES, HOST, told_at, sources), self._facts)
        if is_news:
            self._sources_at = told_at
        if is_news and self._kernel_log.state != "ok":
            log.warning("Kernel log: %s. Xid errors are seen only while NVML reports them.", self._kernel_log.state)

    def _ship(self, events: list[DriverEvent]) -> None:
        facts = self._facts
        facts.events += events
        if any(_XIDS.explain(event.kind, event.code).severity == Severity.CRITICAL for event in events):
            self._software.probe_soon()
        if not (facts.readings or facts.events or facts.snapshots or facts.gpus):
            return
        self._facts = self._blank()
        requests: dict[spool.Signal, bytes] = {"logs": self._encoder.logs(facts)}
        requests["metrics"] = self._encoder.metrics(facts.readings) if facts.readings else b""
        for sender in self._senders:
            for kind, payload in requests.items():
                sender.send(kind, payload)
        if events and self._events.holds_nothing:
            self._kernel_log.save_cursor()
        for sender in self._senders:
            sender.wake(urgent=bool(events))

    def _blank(self) -> HostFacts:
        return replace(self._host, gpus=[], readings=[], events=[], snapshots=[])
