"""What one destination has been told. Incidents that were announced together form a group, which ends once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleetview_collector.alerting.routing import REMEMBERED, Alert, Alerts, PendingTimers, Place, Route, calm_needed
from fleetview_core.catalog.causes import Severity
from fleetview_core.config.alert_settings import AlertSettings
from fleetview_core.model.facts import stable_id
from fleetview_core.util.times import SECOND, Micros

Status = Literal["firing", "worse", "flapping", "recovering", "reminder", "resolved"]


class GroupedAlert(Struct, array_like=True):
    """An incident at its worst, as far as it was told."""

    cause: str
    severity: Severity
    places: frozenset[Place]
    # It has come back after its end was told.
    flapping: bool = False
    outgrown: str | None = None


class AlertGroup(Struct):
    id: str
    severity: Severity
    sent: Micros
    members: dict[str, GroupedAlert]
    # Each page that it must resolve. The last is the current one.
    keys: list[str]
    # Those whose end was told, and when. One that comes back continues the group.
    ended: dict[str, tuple[GroupedAlert, Micros]] = {}


@dataclass(frozen=True)
class Notice:
    status: Status
    group: str
    severity: Severity
    keys: list[str]
    # Incident ids.
    open: list[str]
    ended: list[str]


class AlertGroups:
    def __init__(self, route: Route, timing: AlertSettings, groups: list[AlertGroup]) -> None:
        self.groups, self._route = groups, route
        # Whether the last step changed `groups`.
        self.changed = False
        self._group_wait, self._interval, self._resolve_wait, self._repeat = (
            round(seconds * SECOND)
            for seconds in (timing.group_wait, timing.group_interval, timing.resolve_wait, timing.repeat)
        )
        self._timers = PendingTimers()
        self._last_begun: dict[tuple[str, Severity], Micros] = {}

    def step(self, alerts: Alerts, now: Micros) -> list[Notice]:
        self._timers.begin_round(now)
        self.changed = False
        routed = {key: one for key, one in alerts.items() if self._route.takes(one)}
        returned = {group.id for group in self.groups if self._take_back(group, routed, now)}
        self._begin_those_due(alerts, routed, now)
        notices = [self._follow(one, alerts, one.id in returned, now) for one in self.groups if one.members]
        told = [notice for notice in notices if notice]
        self.groups = [group for group in self.groups if group.members or group.ended]
        return told

    def _take_back(self, group: AlertGroup, routed: Alerts, now: Micros) -> bool:
        """Whether a member has come back that someone should hear of."""
        back = [key for key in group.ended if key in routed]
        for key in back:
            group.members[key] = replace(group.ended[key][0], flapping=True)
        kept = {key: one for key, one in group.ended.items() if key not in back and 0 <= now - one[1] <= REMEMBERED}
        self.changed |= len(kept) < len(group.ended)
        group.ended = kept
        return any(not routed[key].silenced for key in back)

    def _begin_those_due(self, alerts: Alerts, routed: Alerts, now: Micros) -> None:
        for cause, group in self._untold(alerts, routed).items():
            waited = max(self._timers.elapsed("untold", one.id) for one in group)
            severity = _worst(one.incident.severity for one in group)
            last = self._last_begun.get((cause, severity))
            if waited >= self._group_wait and (last is None or not 0 <= now - last < self._interval):
                self._last_begun[cause, severity] = now
                self._begin(group, severity, routed, now)

    def _untold(self, alerts: Alerts, routed: Alerts) -> dict[str, list[Alert]]:
        """By cause. One that only continues what a group has told joins that group without a word."""
        told = {key: group for group in self.groups for key in group.members}
        vacated = {
            (group.members[key].cause, place): key
            for key, group in told.items()
            if key not in alerts
            for place in group.members[key].places
        }
        groups = defaultdict(list)
        for one in (one for one in routed.values() if one.id not in told):
            if one.parent in routed:
                if one.parent in told:
                    told[one.parent].members[one.id], self.changed = _member(one), True
                continue
            before = next((vacated[spot] for at in one.places if (spot := (one.incident.cause, at)) in vacated), None)
            if before and before in told[before].members:
                told[before].members[one.id], self.changed = told[before].members.pop(before), True
            elif not one.muted:
                groups[one.incident.cause].append(one)
        return groups

    def _begin(self, group: list[Alert], severity: Severity, routed: Alerts, now: Micros) -> None:
        """A parent takes its children from their groups, and with them the duty to resolve their pages."""
        ids = {one.id for one in group}
        members = {key: _member(one) for key, one in routed.items() if key in ids or one.parent in ids}
        name, inherited = stable_id(min(ids), now)[:12], []
        for old in (old for old in self.groups if old.members):
            old.members = {key: member for key, member in old.members.items() if key not in members}
            inherited += [] if old.members else old.keys
        self.groups.append(AlertGroup(name, severity, 0, members, [*inherited, f"fleetview-{name}"]))

    def _follow(self, group: AlertGroup, alerts: Alerts, returned: bool, now: Micros) -> Notice | None:
        present = [alerts[key] for key in group.members if key in alerts]
        gone = [key for key in group.members if key not in alerts]
        ended = [
            key
            for key in gone
            if self._timers.elapsed("gone", key) >= calm_needed(self._resolve_wait, group.members[key].flapping)
        ]
        status = "flapping" if returned else self._next_status(group, present, ended, now)
        if status is None:
            return None
        if status in ("firing", "worse"):
            self._note_worsening(group, present)
        for key in ended:
            group.ended[key] = group.members.pop(key), now
        group.sent, self.changed = now, True
        if status == "recovering" and all(one.silenced for one in present):
            return None
        return Notice(status, group.id, group.severity, list(group.keys), [one.id for one in present], ended)

    def _next_status(self, group: AlertGroup, present: list[Alert], ended: list[str], now: Micros) -> Status | None:
        if not group.sent:
            return "firing"
        if not present:
            return "resolved" if len(ended) == len(group.members) else None
        loud = [one for one in present if not one.muted and one.parent not in group.members]
        rested = not 0 <= now - group.sent < self._interval
        rose = any(one.incident.severity.rank > group.members[one.id].severity.rank for one in loud)
        spread = any(not one.places <= group.members[one.id].places for one in loud)
        # Whoever acknowledged it believes that it is in hand.
        rose |= any(one.outgrown not in (None, group.members[one.id].outgrown) for one in loud)
        if (rose or spread) and self._timers.elapsed("worse", group.id) >= self._group_wait and (rose or rested):
            return "worse"
        if ended and rested:
            return "recovering"
        critical = any(one.incident.severity == Severity.CRITICAL for one in loud)
        return "reminder" if critical and 0 < self._repeat <= now - group.sent else None

    def _note_worsening(self, group: AlertGroup, present: list[Alert]) -> None:
        outgrown = None
        for one in present:
            member = group.members[one.id]
            outgrown, member.outgrown = (
                outgrown or (one.outgrown if one.outgrown != member.outgrown else None),
                one.outgrown,
            )
            member.severity, member.places = (
                _worst([member.severity, one.incident.severity]),
                member.places | one.places,
            )
        severity = _worst(member.severity for member in group.members.values())
        if severity.rank > group.severity.rank:
            # A pager wakes nobody for a key that it already has.
            group.severity = severity
            group.keys.append(f"fleetview-{group.id}-{severity}")
        elif outgrown:
            group.keys.append(f"fleetview-{group.id}-{outgrown}")


def _member(alert: Alert) -> GroupedAlert:
    return GroupedAlert(alert.incident.cause, alert.incident.severity, alert.places, outgrown=alert.outgrown)


def _worst(severities: Iterable[Severity]) -> Severity:
    return max(severities, key=lambda severity: severity.rank)
