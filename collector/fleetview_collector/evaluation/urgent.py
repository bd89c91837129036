"""The urgent lane: diagnoses a host as soon as it has a driver event or an operator's action.

It only brings the answer forward. The next regular round diagnoses the same hosts again, with their newest readings.
"""

from collections.abc import Collection

from fleetview_collector.evaluation.diagnosis import Diagnoser, Rules
from fleetview_collector.evaluation.hosts import HostEvaluator
from fleetview_collector.store.db import feed
from fleetview_collector.store.db.feed import ChangeKind
from fleetview_collector.store.store import Store
from fleetview_core.util.times import Micros

HOSTS_AT_ONCE = 32
_READS = (ChangeKind.EVENTS, ChangeKind.ACTIONS)


class UrgentLane:
    """One thread runs it. It waits for nothing but the writer, so it leaves long histories to the regular round."""

    def __init__(self, store: Store, rules: Rules, rounds: HostEvaluator) -> None:
        self._store, self._cursor, self._rounds = store, store.database.cursor(), rounds
        self._diagnoser = Diagnoser(store, rules, rounds.observed, workers=None)
        self._position: Micros = 0
        # By host, in the order of arrival: the earliest time that has changed.
        self._waiting: dict[str, Micros] = {}
        # By host that it has left to the regular round: the position in the feed that the round must reach.
        self._left_out: dict[str, Micros] = {}

    def run(self) -> None:
        """Deals with all that has been committed so far."""
        self._read_feed()
        wanted = set(self._waiting)
        while wanted and self._rounds.has_started:
            # The newest too, so that one host's Xid does not wait until a whole fleet's have been dealt with.
            names = list(self._waiting)
            batch = {name: self._waiting.pop(name) for name in {*names[:HOSTS_AT_ONCE], *names[-HOSTS_AT_ONCE:]}}
            wanted -= batch.keys()
            self._left_out = self._left_out | dict.fromkeys(self._diagnoser.diagnose(batch), self._position)
            if wanted:
                self._read_feed()
        self._left_out = {name: at for name, at in self._left_out.items() if at > self._rounds.offset.position}

    @property
    def left_out(self) -> Collection[str]:
        return self._left_out

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def _read_feed(self) -> None:
        after, upto = max(self._position, self._rounds.offset.position), self._store.snapshot.position
        for name, at in feed.read(self._cursor, after, upto, _READS).of(*_READS).items():
            self._waiting[name] = min(at, self._waiting.get(name, at))
        self._position = upto
