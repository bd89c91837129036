"""Finds the times at which many hosts lost GPUs together, suddenly or gradually."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from fleetview_analysis.fleet.capacity_loss import CLEAR_SHARE, FEWEST_HOSTS, SUDDEN, FleetSizes, Loss, Scope, Size
from fleetview_core.util.times import DAY, FOREVER, HOUR, MINUTE, Micros

# Losses older than this are on their way to being the usual level.
GRADUAL = 3 * DAY
# A host that fails this near to a drop's is part of it, whatever its cause.
AT_ONCE = 2 * MINUTE
# A drop that is back within this time had not ended.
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
        # A reboot that is meant to mend a host belongs to it, and so does a relapse.
        recovered = loss.since - self.back.get(loss.host, 0)
        unmended = loss.host in self.lost or recovered <= (CALM if same_cause else AT_ONCE)
        goes_on = same_cause and waited <= max(HOUR, 2 * self.pace)
        return self.closed is None and (unmended or goes_on or (in_scope and waited <= AT_ONCE))


def find(census: FleetSizes) -> list[CorrelatedOutage]:
    """Oldest first."""
    starting, ending = defaultdict(list), defaultdict(list)
    for loss in census.losses:
        starting[loss.since].append(loss)
        ending[loss.until].append(loss)
    sweep = _Sweep(census)
    for at in sorted((starting.keys() | ending.keys()) - {FOREVER}):
        sweep.step(at, starting[at], ending[at])
    return sweep.drops


class _Sweep:
    def __init__(self, census: FleetSizes) -> None:
        self._census = census
        self.drops: list[CorrelatedOutage] = []
        self._recent: list[CorrelatedOutage] = []
        # Each loss that lasts, oldest first, with the drop that has it.
        self._lasting: dict[Loss, CorrelatedOutage | None] = {}

    def step(self, at: Micros, starting: list[Loss], ending: list[Loss]) -> None:
        self._recent = [drop for drop in self._recent if drop.closed is None or at - drop.closed <= CALM]
        for loss in ending:
            if drop := self._lasting.pop(loss):
                drop.out[loss.host].discard(loss)
                drop.back[loss.host] = at
                self._count(drop, loss.host)
        for loss in starting:
            self._lasting[loss] = None
            if drop := next(
                (drop for drop in self._recent if drop.takes_in(loss, self._census.holds(drop.scope, loss))), None
            ):
                self._add(drop, loss)
        for loss in starting:
            if self._lasting[loss] is None and (found := self._new_drop(loss)):
                self._begin(*found, at)
        for drop in (drop for drop in self._recent if drop.closed is None):
            lost = sum(drop.lost.values())
            drop.peak = max(drop.peak, lost)
            mostly_back = lost * 4 <= drop.peak and lost < CLEAR_SHARE * self._census.size(drop.scope, at).gpus
            if len(drop.lost) < FEWEST_HOSTS or mostly_back:
                drop.closed = at

    def _new_drop(self, latest: Loss) -> tuple[Scope, list[Loss]] | None:
        census, at = self._census, latest.since
        for scope in dict.fromkeys((census.members[latest.host].pool, None)):
            size = census.size(scope, at)
            lasting = [loss for loss in self._lasting if census.holds(scope, loss)]
            free = [loss for loss in lasting if self._lasting[loss] is None and at - loss.since <= GRADUAL]
            alike = [loss for loss in free if loss.cause == latest.cause]
            sudden = [loss for loss in alike if at - loss.since <= SUDDEN]
            for skipped in range(len(sudden) - FEWEST_HOSTS + 1):
                if census.is_no_coincidence(sudden[skipped:], size):
                    return scope, sudden[skipped:]
            if not census.is_clear_share(free, size):
                continue
            usual = census.usual(scope, at)
            if census.gpus(lasting) - usual >= CLEAR_SHARE * size.gpus:
                return scope, alike if census.is_clear_share(alike, size) else self._newest(free, size)
        return None

    def _newest(self, losses: list[Loss], size: Size) -> list[Loss]:
        """As few as make the drop: the older ones are the fleet's ordinary wear."""
        enough = bisect_left(range(1, len(losses)), True, key=lambda n: self._census.is_clear_share(losses[-n:], size))
        return losses[-enough - 1 :]

    def _begin(self, scope: Scope, losses: list[Loss], at: Micros) -> None:
        hosts, causes = {loss.host for loss in losses}, {loss.cause for loss in losses}

        def is_the_same(drop: CorrelatedOutage) -> bool:
            if drop.closed is None:
                return at - drop.latest_start <= (SUDDEN if causes & drop.causes else AT_ONCE * (scope == drop.scope))
            return bool(causes & drop.causes) or hosts <= drop.hosts

        drop = next(filter(is_the_same, self._recent), None)
        if drop is None:
            self.drops.append(drop := CorrelatedOutage(scope))
            self._recent.append(drop)
        elif drop.closed is not None:
            drop.calms.append(at - drop.closed)
            drop.closed = None
        drop.causes |= causes
        drop.pace = max(drop.pace, *(after.since - before.since for before, after in pairwise(losses)))
        company = [loss for loss, owner in self._lasting.items() if owner is None and at - loss.since <= AT_ONCE]
        for loss in dict.fromkeys([*losses, *(loss for loss in company if self._census.holds(scope, loss))]):
            self._add(drop, loss)

    def _add(self, drop: CorrelatedOutage, loss: Loss) -> None:
        self._lasting[loss] = drop
        drop.losses.append(loss)
        if loss.cause in drop.causes and loss.host not in drop.hosts:
            drop.latest_start = max(drop.latest_start, loss.since)
        drop.hosts.add(loss.host)
        drop.out.setdefault(loss.host, set()).add(loss)
        self._count(drop, loss.host)

    def _count(self, drop: CorrelatedOutage, host: str) -> None:
        drop.lost.pop(host, None)
        drop.lost.update(self._census.gpus_by_host(drop.out[host]))
