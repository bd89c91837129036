"""One key across peers at one time: which value is expected, and who departs from it."""

import math
from collections import Counter
from typing import NamedTuple, TypeVar

from fleetview_analysis.drift import keys
from fleetview_analysis.drift.members import KeyValue
from fleetview_core.config.baseline import Expectation
from fleetview_core.schemas.drift import Kind
from fleetview_core.util.times import DAY

# A rollout is under way while enough hosts have moved to one value within this time.
ROLLOUT_WINDOW = DAY
ROLLOUT_HOSTS = 3
ROLLOUT_SHARE = 0.02

# Each host has one vote, which its GPUs share. Every count up to 16 divides this.
_VOTE = 720_720

Counted = TypeVar("Counted")


class Consensus(NamedTuple):
    """How a group stands. With no `expected` it is split."""

    expected: str | None
    # In a rollout, the values that hosts are moving from.
    sources: frozenset[str] = frozenset()


class Deviation(NamedTuple):
    kind: Kind
    expected: str | None
    # Several where a host's GPUs differ.
    actual: tuple[str, ...]


class ValueCounts:
    """Kept up to date host by host, so that replaying a history costs one step a change."""

    def __init__(self, key: str) -> None:
        self._rolls_out = not keys.about(key).toggled and key != "gpu.count"
        self._steps: dict[str, tuple[KeyValue, bool]] = {}
        self._votes = Counter[str]()
        # Hosts by value; by (before, value); and the same of those that moved within the window.
        self._holders = Counter[str]()
        self._moves, self._recent = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def __len__(self) -> int:
        return len(self._steps)

    def set(self, host: str, step: KeyValue | None, recent: bool) -> None:
        if host in self._steps:
            self._count(*self._steps.pop(host), -1)
        if step:
            self._steps[host] = step, recent
            self._count(step, recent, 1)

    def consensus(self) -> Consensus:
        if len(self._votes) > 1 and (rollout := self._rollout()):
            return rollout
        top = self._votes.most_common(2)
        leads = len(top) == 1 or (len(top) == 2 and top[0][1] > top[1][1] and 2 * top[0][1] >= self._votes.total())
        return Consensus(top[0][0] if leads else None)

    def _count(self, step: KeyValue, recent: bool, sign: int) -> None:
        total, usual = sum(count for _, count in step.values), step.values[0][0]
        for value, count in step.values:
            _add(self._votes, value, sign * (_VOTE * count // total))
        _add(self._holders, usual, sign)
        if step.before is not None and self._rolls_out:
            _add(self._moves, (step.before, usual), sign)
            _add(self._recent, (step.before, usual), sign * recent)

    def _rollout(self) -> Consensus | None:
        size, movers = len(self), Counter[str]()
        needed = min(max(ROLLOUT_HOSTS, math.ceil(size * ROLLOUT_SHARE)), max(2, math.ceil(size / 2)))
        for (_, value), count in self._recent.items():
            movers[value] += count
        for target, count in sorted(movers.items(), key=lambda pair: (-pair[1], pair[0])):
            if count < needed:
                break
            sources = frozenset(before for before, value in self._recent if value == target)
            done, waiting = self._holders[target], sum(self._holders[source] for source in sources)
            # Strays that return to the value which the rest always had are being repaired, not rolled out.
            is_new = 2 * sum(self._moves[source, target] for source in sources) > done
            if waiting and is_new and 2 * (done + waiting) > size:
                return Consensus(target, sources)
        return None


def _add(counter: Counter[Counted], item: Counted, amount: int) -> None:
    counter[item] += amount
    if not counter[item]:
        del counter[item]


def departure(step: KeyValue | None, measure: Expectation | Consensus) -> Deviation | None:
    if step is None:
        return None
    if isinstance(measure, Expectation):
        refused = tuple(value for value, _ in step.values if not measure.admits(value))
        return Deviation("baseline", str(measure), refused) if refused else None
    odd = tuple(value for value, _ in step.values if value != measure.expected)
    if not odd:
        return None
    kind: Kind = "split" if measure.expected is None else "rollout" if measure.sources.issuperset(odd) else "peers"
    return Deviation(kind, measure.expected, odd)
