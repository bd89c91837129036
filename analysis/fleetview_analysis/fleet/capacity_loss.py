"""The GPUs that incidents take out of use, and whether so many at once is more than a fleet's ordinary wear."""

import math
import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from fleetview_analysis.model import periods
from fleetview_analysis.model.incidents import Impact, Incident
from fleetview_analysis.model.periods import Period
from fleetview_core.catalog import causes
from fleetview_core.util.times import DAY, FOREVER, HOUR, MINUTE, SECOND, Micros

FEWEST_HOSTS = 3
# Of a pool's or the fleet's GPUs, beyond the usual.
CLEAR_SHARE = 0.05
USUAL_OVER = 7 * DAY
# Hosts that fail of one cause within this time may have failed together.
SUDDEN = 15 * MINUTE
# A pessimistic host fails this often; coincidences among such hosts should pass for an outage about once a year.
_HOST_FAILS_EVERY = 30 * DAY
_COINCIDENCES_A_DAY = 1 / 300

# A pool's name, or None for the whole fleet.
Scope = str | None


class FleetHost(NamedTuple):
    pool: str | None
    gpus: int
    first_seen: Micros
    left: Micros = FOREVER
    maintenance: tuple[Period, ...] = ()


class Size(NamedTuple):
    hosts: int
    gpus: int


@dataclass(frozen=True, eq=False)
class Loss:
    host: str
    incident_id: str
    cause: str
    since: Micros
    until: Micros
    impacts: tuple[Impact, ...]


class Headcounts:
    """The fleet's hosts, and how many hosts and GPUs it and each pool had at any time."""

    def __init__(self, members: Mapping[str, FleetHost]) -> None:
        self.members = members
        self.first_seen: dict[Scope, Micros] = {}
        # By scope: when hosts and GPUs came, and with a minus sign when they went.
        moves: defaultdict[Scope, list[tuple[Micros, int, int]]] = defaultdict(list)
        for member in members.values():
            self.first_seen[member.pool] = min(member.first_seen, self.first_seen.get(member.pool, FOREVER))
            for scope in {member.pool, None} if member.first_seen < member.left else ():
                moves[scope].append((member.first_seen, 1, member.gpus))
                moves[scope] += [(member.left, -1, -member.gpus)] if member.left < FOREVER else []
        self._sizes = {
            scope: list(accumulate(sorted(found), lambda a, b: (b[0], a[1] + b[1], a[2] + b[2]), initial=(0, 0, 0)))
            for scope, found in moves.items()
        }

    def size(self, scope: Scope, at: Micros) -> Size:
        sizes = self._sizes.get(scope, [(0, 0, 0)])
        return Size(*sizes[bisect_right(sizes, at, key=lambda size: size[0]) - 1][1:])


class FleetSizes:
    """The fleet's hosts, and the losses that are falls: not those that were there when their pool was first seen."""

    def __init__(self, headcounts: Headcounts, incidents: Mapping[str, Incident]) -> None:
        self.members, self.size, self._first_seen = headcounts.members, headcounts.size, headcounts.first_seen
        known = ((key, incident) for key, incident in incidents.items() if incident.host in self.members)
        found = (loss for key, incident in known for loss in _losses(key, incident, self.members[incident.host]))
        self.losses = sorted(filter(self._is_a_fall, found), key=lambda loss: (loss.since, loss.host, loss.incident_id))
        self._hourly: defaultdict[Scope, Counter[int]] = defaultdict(Counter)

    def holds(self, scope: Scope, loss: Loss) -> bool:
        return scope is None or self.members[loss.host].pool == scope

    def gpus_by_host(self, losses: Iterable[Loss]) -> dict[str, int]:
        named: defaultdict[str, set[str | None]] = defaultdict(set)
        for loss in losses:
            named[loss.host].update(impact.gpu for impact in loss.impacts)
        return {host: self.members[host].gpus if None in gpus else len(gpus) for host, gpus in named.items()}

    def gpus(self, losses: Iterable[Loss]) -> int:
        return sum(self.gpus_by_host(losses).values())

    def is_clear_share(self, losses: Iterable[Loss], size: Size) -> bool:
        """Two dead hosts and a stray GPU are not a correlated outage, so the others must carry their part."""
        lost, needed = sorted(self.gpus_by_host(losses).values()), CLEAR_SHARE * size.gpus
        rest = sum(lost[: 1 - FEWEST_HOSTS])
        return len(lost) >= FEWEST_HOSTS and sum(lost) >= needed and rest * FEWEST_HOSTS >= needed

    @staticmethod
    def is_no_coincidence(losses: Collection[Loss], size: Size) -> bool:
        hosts = len({loss.host for loss in losses})
        if hosts < FEWEST_HOSTS:
            return False
        rate = max(hosts, size.hosts) / _HOST_FAILS_EVERY
        expected = rate * max(MINUTE, max(loss.since for loss in losses) - min(loss.since for loss in losses))
        log_chance = (hosts - 1) * math.log(expected) - math.lgamma(hosts)
        return hosts > expected and math.log(rate * DAY) + log_chance < math.log(_COINCIDENCES_A_DAY)

    def usual(self, scope: Scope, at: Micros) -> float:
        """The median number of GPUs lost, on the hour, over the week before."""
        if scope not in self._hourly:
            last = max((loss.since for loss in self.losses), default=0)
            for loss in (loss for loss in self.losses if self.holds(scope, loss)):
                lost = self.gpus([loss])
                for hour in range(-(-loss.since // HOUR), -(-min(loss.until, last) // HOUR)):
                    self._hourly[scope][hour] += lost
        return statistics.median(self._hourly[scope][hour] for hour in range((at - USUAL_OVER) // HOUR, at // HOUR))

    def _is_a_fall(self, loss: Loss) -> bool:
        member = self.members[loss.host]
        if loss.since > member.first_seen + 5 * SECOND:
            return True
        # Hosts that join an established pool broken, from a bad image say, do lower it.
        return loss.cause != causes.HOST_SILENT.id and member.first_seen > self._first_seen[member.pool] + SUDDEN


def has_losses(incident: Incident) -> bool:
    return incident.cause == causes.HOST_SILENT.id or any(hit.critical and hit.gpu for hit in incident.impacts)


def _losses(incident_id: str, incident: Incident, member: FleetHost) -> list[Loss]:
    not_reporting, by_period = incident.cause == causes.HOST_SILENT.id, defaultdict(list)
    for impact in incident.impacts:
        if not_reporting or (impact.critical and impact.gpu):
            by_period[impact.since, impact.until or FOREVER].append(impact)
    return [
        Loss(incident.host, incident_id, incident.cause, since, until, tuple(impacts))
        for period, impacts in by_period.items()
        for since, until in periods.split([period], periods.union(member.maintenance))[1]
    ]
