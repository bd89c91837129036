"""Finds the times at which many hosts lost GPUs together, suddenly or gradually."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from fleetview_analysis.fleet.capacity_loss import CLEAR_SHARE, FEWEST_HOSTS, SUDDEN, FleetSizes, Loss, Scope, Size
from fleetview_core.util.times import DAY, FOREVER, HOUR, MINUTE, Micros

# Losses older than this are on their way to being the usual level.
GRADUAL = 3 * DAY
# A host that fails this near to a correlated outage's is part of it, whatever its cause.
AT_ONCE = 2 * MINUTE
# A correlated outage that is back within this time had not ended.
CALM = 30 * MINUTE


@dataclass
class CorrelatedOutage:
    scope: Scope
    causes: set[str] = field(default_factory=set)
    losses: list[Loss] = field(default_factory=list)
    closed: Micros | None = None
    # The most GPUs that were out at once.
    peak: int = 0
    # How long it seemed over, each time that it came back.
    calms: list[Micros] = field(default_factory=list)
    latest_start: Micros = 0
    # The longest wait between two of its losses.
    pace: Micros = 0
    # By host: its losses that still last, and how many GPUs those are.
    out: dict[str, set[Loss]] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)
    hosts: set[str] = field(default_factory=set)
    # By host: when a loss last ended.
    back: dict[str, Micros] = field(default_factory=dict)

    @property
    def opened(self) -> Micros:
        return min(loss.since for loss in self.losses)

    @property
    def confirmed_closed(self) -> Micros:
        """One that has flapped must stay away for a while to be believed."""
        return (self.closed or FOREVER) + min(CALM, 2 * max(self.calms, default=0))

    def takes_in(self, loss: Loss, in_scope: bool) -> bool:
        waited, same_cause = loss.since - self.latest_start, loss.cause in self.causes
        # A reboot that is meant to repair a host belongs to it, and so does a relapse.
        recovered = loss.since - self.back.get(loss.host, 0)
        not_repaired = loss.host in self.lost or recovered <= (CALM if same_cause else AT_ONCE)
        goes_on = same_cause and waited <= max(HOUR, 2 * self.pace)
        return self.closed is None and (not_repaired or goes_on or (in_scope and waited <= AT_ONCE))


def find(sizes: FleetSizes) -> list[CorrelatedOutage]:
    """Oldest first."""
    starting, ending = defaultdict(list), defaultdict(list)
    for loss in sizes.losses:
        starting[loss.since].append(loss)
        ending[loss.until].append(loss)
    sweep = _Sweep(sizes)
    for at in sorted((starting.keys() | ending.keys()) - {FOREVER}):
        sweep.step(at, starting[at], ending[at])
    return sweep.outages


class _Sweep:
    def __init__(self, sizes: FleetSizes) -> None:
        self._sizes = sizes
        self.outages: list[CorrelatedOutage] = []
        self._recent: list[CorrelatedOutage] = []
        # Each loss that lasts, oldest first, with the correlated outage that has it.
        self._lasting: dict[Loss, CorrelatedOutage | None] = {}

    def step(self, at: Micros, starting: list[Loss], ending: list[Loss]) -> None:
        self._recent = [outage for outage in self._recent if outage.closed is None or at - outage.closed <= CALM]
        for loss in ending:
            if outage := self._lasting.pop(loss):
                outage.out[loss.host].discard(loss)
                outage.back[loss.host] = at
                self._count(outage, loss.host)
        for loss in starting:
            self._lasting[loss] = None
            if outage := next(
                (outage for outage in self._recent if outage.takes_in(loss, self._sizes.holds(outage.scope, loss))),
                None,
            ):
                self._add(outage, loss)
        for loss in starting:
            if self._lasting[loss] is None and (found := self._new_outage(loss)):
                self._begin(*found, at)
        for outage in (outage for outage in self._recent if outage.closed is None):
            lost = sum(outage.lost.values())
            outage.peak = max(outage.peak, lost)
            mostly_back = lost * 4 <= outage.peak and lost < CLEAR_SHARE * self._sizes.size(outage.scope, at).gpus
            if len(outage.lost) < FEWEST_HOSTS or mostly_back:
                outage.closed = at

    def _new_outage(self, latest: Loss) -> tuple[Scope, list[Loss]] | None:
        sizes, at = self._sizes, latest.since
        for scope in dict.fromkeys((sizes.members[latest.host].pool, None)):
            size = sizes.size(scope, at)
            lasting = [loss for loss in self._lasting if sizes.holds(scope, loss)]
            free = [loss for loss in lasting if self._lasting[loss] is None and at - loss.since <= GRADUAL]
            alike = [loss for loss in free if loss.cause == latest.cause]
            sudden = [loss for loss in alike if at - loss.since <= SUDDEN]
            for skipped in range(len(sudden) - FEWEST_HOSTS + 1):
                if sizes.is_no_coincidence(sudden[skipped:], size):
                    return scope, sudden[skipped:]
            if not sizes.is_clear_share(free, size):
                continue
            usual = sizes.usual(scope, at)
            if sizes.gpus(lasting) - usual >= CLEAR_SHARE * size.gpus:
                return scope, alike if sizes.is_clear_share(alike, size) else self._newest(free, size)
        return None

    def _newest(self, losses: list[Loss], size: Size) -> list[Loss]:
        """As few as make the correlated outage: the older ones are the fleet's ordinary wear."""
        enough = bisect_left(range(1, len(losses)), True, key=lambda n: self._sizes.is_clear_share(losses[-n:], size))
        return losses[-enough - 1 :]

    def _begin(self, scope: Scope, losses: list[Loss], at: Micros) -> None:
        hosts, causes = {loss.host for loss in losses}, {loss.cause for loss in losses}

        def is_the_same(outage: CorrelatedOutage) -> bool:
            if outage.closed is None:
                return at - outage.latest_start <= (
                    SUDDEN if causes & outage.causes else AT_ONCE * (scope == outage.scope)
                )
            return bool(causes & outage.causes) or hosts <= outage.hosts

        outage = next(filter(is_the_same, self._recent), None)
        if outage is None:
            self.outages.append(outage := CorrelatedOutage(scope))
            self._recent.append(outage)
        elif outage.closed is not None:
            outage.calms.append(at - outage.closed)
            outage.closed = None
        outage.causes |= causes
        outage.pace = max(outage.pace, *(after.since - before.since for before, after in pairwise(losses)))
        company = [loss for loss, owner in self._lasting.items() if owner is None and at - loss.since <= AT_ONCE]
        for loss in dict.fromkeys([*losses, *(loss for loss in company if self._sizes.holds(scope, loss))]):
            self._add(outage, loss)

    def _add(self, outage: CorrelatedOutage, loss: Loss) -> None:
        self._lasting[loss] = outage
        outage.losses.append(loss)
        if loss.cause in outage.causes and loss.host not in outage.hosts:
            outage.latest_start = max(outage.latest_start, loss.since)
        outage.hosts.add(loss.host)
        outage.out.setdefault(loss.host, set()).add(loss)
        self._count(outage, loss.host)

    def _count(self, outage: CorrelatedOutage, host: str) -> None:
        outage.lost.pop(host, None)
        outage.lost.update(self._sizes.gpus_by_host(outage.out[host]))
