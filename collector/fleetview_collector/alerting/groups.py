"""What one destination has been told. Incidents that were announced together form a thread, which ends once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleetview_collector.alerting.routing import REMEMBERED, Alert, Concerns, PendingTimers, Place, Route, calm_needed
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
    # Those whose end was told, and when. One that comes back continues the thread.
    ended: dict[str, tuple[GroupedAlert, Micros]] = {}


@dataclass(frozen=True)
class Notice:
    status: Status
    thread: str
    severity: Severity
    keys: list[str]
    # Incident ids.
    open: list[str]
    ended: list[str]


class AlertGroups:
    def __init__(self, route: Route, timing: AlertSettings, threads: list[AlertGroup]) -> None:
        self.threads, self._route = threads, route
        # Whether the last step changed `threads`.
        self.changed = False
        self._group_wait, self._interval, self._resolve_wait, self._repeat = (
            round(seconds * SECOND)
            for seconds in (timing.group_wait, timing.group_interval, timing.resolve_wait, timing.repeat)
        )
        self._watches = PendingTimers()
        self._last_begun: dict[tuple[str, Severity], Micros] = {}

    def step(self, concerns: Concerns, now: Micros) -> list[Notice]:
        self._watches.begin_round(now)
        self.changed = False
        routed = {key: one for key, one in concerns.items() if self._route.takes(one)}
        returned = {thread.id for thread in self.threads if self._take_back(thread, routed, now)}
        self._begin_those_due(concerns, routed, now)
        notices = [self._follow(one, concerns, one.id in returned, now) for one in self.threads if one.members]
        told = [notice for notice in notices if notice]
        self.threads = [thread for thread in self.threads if thread.members or thread.ended]
        return told

    def _take_back(self, thread: AlertGroup, routed: Concerns, now: Micros) -> bool:
        """Whether a member has come back that someone should hear of."""
        back = [key for key in thread.ended if key in routed]
        for key in back:
            thread.members[key] = replace(thread.ended[key][0], flapping=True)
        kept = {key: one for key, one in thread.ended.items() if key not in back and 0 <= now - one[1] <= REMEMBERED}
        self.changed |= len(kept) < len(thread.ended)
        thread.ended = kept
        return any(not routed[key].silenced for key in back)

    def _begin_those_due(self, concerns: Concerns, routed: Concerns, now: Micros) -> None:
        for cause, group in self._untold(concerns, routed).items():
            waited = max(self._watches.elapsed("untold", one.id) for one in group)
            severity = _worst(one.episode.severity for one in group)
            last = self._last_begun.get((cause, severity))
            if waited >= self._group_wait and (last is None or not 0 <= now - last < self._interval):
                self._last_begun[cause, severity] = now
                self._begin(group, severity, routed, now)

    def _untold(self, concerns: Concerns, routed: Concerns) -> dict[str, list[Alert]]:
        """By cause. One that only continues what a thread has told joins that thread without a word."""
        told = {key: thread for thread in self.threads for key in thread.members}
        vacated = {
            (thread.members[key].cause, place): key
            for key, thread in told.items()
            if key not in concerns
            for place in thread.members[key].places
        }
        groups = defaultdict(list)
        for one in (one for one in routed.values() if one.id not in told):
            if parents := [key for key in one.parents if key in routed]:
                if parents[0] in told:
                    told[parents[0]].members[one.id], self.changed = _member(one), True
                continue
            before = next((vacated[spot] for at in one.places if (spot := (one.episode.cause, at)) in vacated), None)
            if before and before in told[before].members:
                told[before].members[one.id], self.changed = told[before].members.pop(before), True
            elif not one.muted:
                groups[one.episode.cause].append(one)
        return groups

    def _begin(self, group: list[Alert], severity: Severity, routed: Concerns, now: Micros) -> None:
        """A parent takes its children from their threads, and with them the duty to resolve their pages."""
        ids = {one.id for one in group}
        members = {key: _member(one) for key, one in routed.items() if key in ids or not ids.isdisjoint(one.parents)}
        name, inherited = stable_id(min(ids), now)[:12], []
        for old in (old for old in self.threads if old.members):
            old.members = {key: member for key, member in old.members.items() if key not in members}
            inherited += [] if old.members else old.keys
        self.threads.append(AlertGroup(name, severity, 0, members, [*inherited, f"fleetview-{name}"]))

    def _follow(self, thread: AlertGroup, concerns: Concerns, returned: bool, now: Micros) -> Notice | None:
        present = [concerns[key] for key in thread.members if key in concerns]
        gone = [key for key in thread.members if key not in concerns]
        ended = [
            key
            for key in gone
            if self._watches.elapsed("gone", key) >= calm_needed(self._resolve_wait, thread.members[key].flapping)
        ]
        status = "flapping" if returned else self._news(thread, present, ended, now)
        if status is None:
            return None
        if status in ("firing", "worse"):
            self._note_worsening(thread, present)
        for key in ended:
            thread.ended[key] = thread.members.pop(key), now
        thread.sent, self.changed = now, True
        if status == "recovering" and all(one.silenced for one in present):
            return None
        return Notice(status, thread.id, thread.severity, list(thread.keys), [one.id for one in present], ended)

    def _news(self, thread: AlertGroup, present: list[Alert], ended: list[str], now: Micros) -> Status | None:
        if not thread.sent:
            return "firing"
        if not present:
            return "resolved" if len(ended) == len(thread.members) else None
        loud = [one for one in present if not one.muted and not any(key in thread.members for key in one.parents)]
        rested = not 0 <= now - thread.sent < self._interval
        rose = any(one.episode.severity.rank > thread.members[one.id].severity.rank for one in loud)
        spread = any(not one.places <= thread.members[one.id].places for one in loud)
        # Whoever acknowledged it believes that it is in hand.
        rose |= any(one.outgrown not in (None, thread.members[one.id].outgrown) for one in loud)
        if (rose or spread) and self._watches.elapsed("worse", thread.id) >= self._group_wait and (rose or rested):
            return "worse"
        if ended and rested:
            return "recovering"
        critical = any(one.episode.severity == Severity.CRITICAL for one in loud)
        return "reminder" if critical and 0 < self._repeat <= now - thread.sent else None

    def _note_worsening(self, thread: AlertGroup, present: list[Alert]) -> None:
        outgrown = None
        for one in present:
            member = thread.members[one.id]
            outgrown, member.outgrown = (
                outgrown or (one.outgrown if one.outgrown != member.outgrown else None),
                one.outgrown,
            )
            member.severity, member.places = _worst([member.severity, one.episode.severity]), member.places | one.places
        severity = _worst(member.severity for member in thread.members.values())
        if severity.rank > thread.severity.rank:
            # A pager wakes nobody for a key that it already has.
            thread.severity = severity
            thread.keys.append(f"fleetview-{thread.id}-{severity}")
        elif outgrown:
            thread.keys.append(f"fleetview-{thread.id}-{outgrown}")


def _member(concern: Alert) -> GroupedAlert:
    return GroupedAlert(concern.episode.cause, concern.episode.severity, concern.places, outgrown=concern.outgrown)


def _worst(severities: Iterable[Severity]) -> Severity:
    return max(severities, key=lambda severity: severity.rank)
