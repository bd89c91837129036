"""Alerts about the collector itself. None of this needs the database, which may be what has failed."""

import asyncio
import contextlib
import logging
import socket

from fleetview_analysis.model.incidents import Impact, Incident
from fleetview_collector.alerting import destinations, sent_alerts, wording
from fleetview_collector.alerting.destinations import Destination
from fleetview_collector.alerting.routing import Alert
from fleetview_collector.model.clock import Clock
from fleetview_collector.model.messages import Message, NotSent
from fleetview_core import schemas
from fleetview_core.catalog.causes import COLLECTOR_FAULT, Confidence, Severity
from fleetview_core.config.settings import Settings
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros

log = logging.getLogger(__name__)

ID = "collector"
RETRY_SECONDS = 30


class SelfAlert:
    """The collector's faults as one incident, whose id stays the same so that a restart can end its alert."""

    def __init__(self, now: Micros) -> None:
        self._incident = _incident(["the collector had a fault"], Severity.CRITICAL, now).ended(now)

    def alert(self, faults: list[str], degraded: list[str], now: Micros) -> Alert | None:
        is_open = self._incident.closed is None
        if not (faults or degraded):
            self._incident = self._incident.ended(now) if is_open else self._incident
            return None
        severity = Severity.CRITICAL if faults else Severity.WARNING
        self._incident = _incident([*faults, *degraded], severity, self._incident.opened if is_open else now)
        return Alert(ID, self._incident)

    def view(self) -> schemas.Incident:
        incident = self._incident
        return schemas.Incident(
            id=ID,
            state="open" if incident.closed is None else "closed",
            parent=None,
            opened=times.to_iso(incident.opened),
            closed=None if incident.closed is None else times.to_iso(incident.closed),
            imported=False,
            **incident.finding(),  # type: ignore[typeddict-item]
            children=[],
            changes=[],
            acknowledged=None,
            silenced=None,
            resolved=None,
        )


def _incident(lines: list[str], severity: Severity, opened: Micros) -> Incident:
    cause, impacts = COLLECTOR_FAULT, [Impact(None, None, opened, None, False)]
    host, sure = socket.gethostname(), Confidence.CONFIRMED
    return Incident(
        host, cause.id, severity, cause.owner, sure, opened, None, impacts, lines[0], lines, cause.fix, False
    )


class DirectAlert:
    """Tells each destination directly when the usual alerting cannot run, and again when it can."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings, self._clock, self._fault = settings, clock, SelfAlert(clock())
        self._alert: Alert | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def tell(self, problem: str) -> None:
        if self._alert is None and (alert := self._fault.alert([problem], [], self._clock())):
            self._alert = alert
            self._send_to_all(alert, "firing")

    def end(self) -> None:
        if self._alert:
            self._fault.alert([], [], self._clock())
            self._send_to_all(self._alert, "resolved")
            self._alert = None

    def _send_to_all(self, own: Alert, status: str) -> None:
        view, now, key = self._fault.view(), self._clock(), f"fleetview-collector-{own.incident.opened}"
        title = f"[{'CRITICAL' if status == 'firing' else 'RESOLVED'}] {COLLECTOR_FAULT.id} on {own.incident.host}"
        text = wording.body([view], []) if status == "firing" else wording.body([], [view])
        alert = sent_alerts.alert_of(own, view, now)
        alert.ends, alert.labels["incident"] = None if status == "firing" else now, key
        message = Message(status, now, title, text, "critical", key, [key], alerts=[alert])
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(FleetviewError):
            takers = [one for one in destinations.from_settings(self._settings) if one.route]
            self._tasks = [asyncio.create_task(_send(one, message)) for one in takers]


async def _send(destination: Destination, message: Message) -> None:
    while True:
        try:
            return await destination.sender.send(message, None)
        except NotSent as refusal:
            log.warning("Alerts do not reach %s: %s", destination.name, refusal)
            if refusal.final:
                return None
            await asyncio.sleep(max(RETRY_SECONDS, refusal.retry_after))
