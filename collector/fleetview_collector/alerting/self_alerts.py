"""Alerts about the collector itself. None of this needs the database, which may be what has failed."""

import asyncio
import contextlib
import logging
import socket

from fleetview_analysis.model.incidents import Impact, Incident
from fleetview_collector.alerting import destinations, sent_alerts, wording
from fleetview_collector.alerting.destinations import Destination
from fleetview_collector.alerting.routing import Alert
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

    def __init__(self) -> None:
        self._episode = _episode(["the collector had a fault"], Severity.CRITICAL, times.now()).ended(times.now())

    def concern(self, faults: list[str], setbacks: list[str], now: Micros) -> Alert | None:
        is_open = self._episode.closed is None
        if not (faults or setbacks):
            self._episode = self._episode.ended(now) if is_open else self._episode
            return None
        severity = Severity.CRITICAL if faults else Severity.WARNING
        self._episode = _episode([*faults, *setbacks], severity, self._episode.opened if is_open else now)
        return Alert(ID, self._episode)

    def view(self) -> schemas.Incident:
        episode = self._episode
        return schemas.Incident(
            id=ID,
            state="open" if episode.closed is None else "closed",
            parent=None,
            opened=times.to_iso(episode.opened),
            closed=None if episode.closed is None else times.to_iso(episode.closed),
            imported=False,
            **episode.finding(),  # type: ignore[typeddict-item]
            children=[],
            changes=[],
            acknowledged=None,
            silenced=None,
            resolved=None,
        )


def _episode(lines: list[str], severity: Severity, opened: Micros) -> Incident:
    cause, impacts = COLLECTOR_FAULT, [Impact(None, None, opened, None, False)]
    host, sure = socket.gethostname(), Confidence.CONFIRMED
    return Incident(
        host, cause.id, severity, cause.owner, sure, opened, None, impacts, lines[0], lines, cause.fix, False
    )


class Outage:
    """Tells each destination directly when the usual alerting cannot run, and again when it can."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._fault = settings, SelfAlert()
        self._concern: Alert | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def tell(self, problem: str) -> None:
        if self._concern is None and (concern := self._fault.concern([problem], [], times.now())):
            self._concern = concern
            self._send_to_all(concern, "firing")

    def end(self) -> None:
        if self._concern:
            self._fault.concern([], [], times.now())
            self._send_to_all(self._concern, "resolved")
            self._concern = None

    def _send_to_all(self, concern: Alert, status: str) -> None:
        view, now, key = self._fault.view(), times.now(), f"fleetview-collector-{concern.episode.opened}"
        title = f"[{'CRITICAL' if status == 'firing' else 'RESOLVED'}] {COLLECTOR_FAULT.id} on {concern.episode.host}"
        text = wording.body([view], []) if status == "firing" else wording.body([], [view])
        alert = sent_alerts.alert_of(concern, view, now)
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
