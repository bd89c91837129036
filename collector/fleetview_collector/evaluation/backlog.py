"""The pieces of the past that a detector has yet to go over again. They are stored, so a restart resumes."""

import heapq
from collections.abc import Iterable, Mapping

import msgspec

from fleetview_collector.store.db import feed
from fleetview_collector.store.db.database import Database, get_meta, set_meta
from fleetview_core.util.times import Micros


class Backlog:
    """Each piece has a name, and the time from which it must be gone over."""

    def __init__(self, database: Database, detector: str, rules: str) -> None:
        """`rules` is the hash of the rules and settings that the detector now runs under."""
        self._database, self._key, self._rules = database, f"backlog {detector}", rules
        with database.cursor() as cursor:
            saved = get_meta(cursor, self._key) or '["", {}]'
        under, self._pieces = msgspec.json.decode(saved, type=tuple[str, dict[str, Micros]])
        # The past was judged by other rules. The detector adds all of it at its first run.
        self.is_outdated = under != rules

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def add(self, pieces: Mapping[str, Micros]) -> None:
        if self.is_outdated or any(name not in self._pieces or at < self._pieces[name] for name, at in pieces.items()):
            self._save(feed.earliest([*self._pieces.items(), *pieces.items()]))

    def newest(self, count: int) -> dict[str, Micros]:
        return dict(heapq.nlargest(count, self._pieces.items(), key=lambda piece: piece[1]))

    def remove(self, names: Iterable[str]) -> None:
        done = set(names)
        self._save({name: at for name, at in self._pieces.items() if name not in done})

    def _save(self, pieces: dict[str, Micros]) -> None:
        self._database.write(set_meta, self._key, msgspec.json.encode([self._rules, pieces]).decode())
        self._pieces, self.is_outdated = pieces, False
