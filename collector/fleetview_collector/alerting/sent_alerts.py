"""What one Alertmanager has been told: an alert for each incident, which it groups by its own rules."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from fleetview_collector.alerting import wording
from fleetview_collector.alerting.routing import REMEMBERED, Alert, Alerts, PendingTimers, Route, calm_needed
from fleetview_collector.model.messages import SentAlert
from fleetview_core import schemas
from fleetview_core.config.alert_settings import AlertSettings
from fleetview_core.util import hostlists
from fleetview_core.util.text import printable
from fleetview_core.util.times import SECOND, Micros

Describe = Callable[[Sequence[str]], list[schemas.Incident]]


class SentAlerts:
    def __init__(self, route: Route, timing: AlertSettings, firing: dict[str, SentAlert]) -> None:
        self.firing, self._route, self._timers = firing, route, PendingTimers()
        self._group_wait, self._resolve_wait = timing.group_wait * SECOND, timing.resolve_wait * SECOND
        # When each one's end was told, and those that have come back since.
        self._ended: dict[str, Micros] = {}
        self._flapping: set[str] = set()

    def step(self, alerts: Alerts, describe: Describe, now: Micros, refresh: bool) -> list[SentAlert]:
        """The alerts that begin or end now. `refresh` also brings the words of the others up to date."""
        self._timers.begin_round(now)
        wanted = {key: one for key, one in alerts.items() if self._route.takes(one) and not one.silenced}
        reasons = {key: self._why_over(key, alerts.get(key), key in wanted) for key in self.firing}
        over = {key: reason for key, reason in reasons.items() if reason}
        # The wait gives a parent time to appear. A child that was sent before it stays until its own end.
        due = [
            key
            for key, one in wanted.items()
            if key in over
            or (
                key not in self.firing
                and one.parent not in wanted
                and self._timers.elapsed("untold", key) >= self._group_wait
            )
        ]
        kept = [key for key in self.firing if refresh and key in wanted and key not in over]
        described = {one["id"]: one for one in describe([*due, *kept])}
        updates = [_ended(self.firing.pop(key), reason, now) for key, reason in over.items()]
        self._ended = {key: at for key, at in self._ended.items() if now - at <= REMEMBERED}
        self._flapping = (self._flapping - over.keys()) | (self._ended.keys() & due)
        self._ended |= {key: now for key in over if key not in alerts}
        for key in (key for key in kept if key in described):
            self.firing[key] = replace(self.firing[key], annotations=_annotations(described[key]))
        for key in (key for key in due if key in described):
            self.firing[key] = alert_of(wanted[key], described[key], now)
            updates.append(self.firing[key])
        return updates

    def _why_over(self, key: str, alert: Alert | None, wanted: bool) -> str | None:
        if alert is None:
            calm = calm_needed(self._resolve_wait, key in self._flapping)
            return "no longer open" if self._timers.elapsed("gone", key) >= calm else None
        if alert.silenced:
            return "still open, and silenced in fleetview"
        if alert.incident.severity != self.firing[key].labels["severity"]:
            return f"still open, now as {alert.incident.severity}"
        if alert.outgrown not in (None, self.firing[key].labels.get("outgrew")) and not alert.acknowledged:
            return "still open, and has spread since it was acknowledged"
        return None if wanted or alert.is_excused else "still open, and no longer routed here"


def alert_of(alert: Alert, incident: schemas.Incident, now: Micros) -> SentAlert:
    return SentAlert(_labels(alert), _annotations(incident), min(now, alert.incident.opened))


def _ended(alert: SentAlert, reason: str, now: Micros) -> SentAlert:
    return replace(alert, annotations=alert.annotations | {"outcome": reason}, ends=max(now, alert.starts))


def _labels(alert: Alert) -> dict[str, str]:
    incident = alert.incident
    labels = {"alertname": incident.cause, "severity": incident.severity.value, "owner": incident.owner.value}
    labels |= {"source": "fleetview", "incident": alert.id, "host": incident.host}
    # Alertmanager tells nobody again unless the labels change.
    labels["outgrew"] = alert.outgrown or ""
    labels["pool"] = min(alert.pools) if len(alert.pools) == 1 else ""
    return {name: wording.inert(printable(value)) for name, value in labels.items() if value}


def _annotations(incident: schemas.Incident) -> dict[str, str]:
    lines = {
        "summary": incident["summary"],
        "hosts": hostlists.abridged(incident["hosts"], 1000),
        "changed": "; ".join(wording.changes([incident])[: wording.MOST_LINES]),
        "fix": incident["fix"],
    }
    texts = {name: printable(line)[:2000] for name, line in lines.items()} | {
        "description": wording.body([incident], [])
    }
    return {name: wording.inert(text) for name, text in texts.items() if text}
