"""Keeps the `config-drift` incidents, and answers for the fleet's drift at any time."""

import threading
from collections import defaultdict
from pathlib import Path

from duckdb import DuckDBPyConnection as Cursor
from msgspec.structs import replace

from fleetview_analysis.drift import keys
from fleetview_analysis.drift.detector import SAID_BY, DriftTracker, Told
from fleetview_analysis.drift.members import ComparedHost
from fleetview_analysis.drift.rows import coverage, judge
from fleetview_analysis.model.incidents import Incident
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.store.state import incidents
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_collector.store.state.registry import Host
from fleetview_core.config import baseline as baselines
from fleetview_core.config.baseline import Baseline
from fleetview_core.schemas.drift import Drift, DriftCoverage
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import DAY, FOREVER, MINUTE, SECOND, Micros

# A host this far behind the rest of the fleet's readings has been taken away.
GONE_AFTER = 7 * DAY

_EXCUSED = "Closed because the baseline, the host's pool or its GPUs changed"


class DriftDetector:
    name = "drift"
    every = 10 * SECOND

    def __init__(self, bench: Workbench) -> None:
        self._bench, self._lock = bench, threading.Lock()
        self._members: dict[str, ComparedHost] = {}
        self._file: tuple[str, Baseline] = ("", Baseline())
        self._answer: tuple[object, list[Drift]] = (None, [])
        # The rest belongs to the job's own thread.
        self._watch: DriftTracker | None = None
        self._watched: Baseline | None = None
        self._is_new_store = not bench.registry.hosts
        # What closed before the baseline was last edited was judged by an earlier one, and stays as it is.
        self._floor: Micros = 0
        self._others: dict[str, tuple[str, str, Micros, Micros]] = {}
        self._told: Told = {}
        self._told_revision = -1

    def rows(
        self,
        cursor: Cursor,
        *,
        hosts: list[str] | None = None,
        at: Micros | None = None,
        since: Micros | None = None,
        baseline: str | None = None,
    ) -> list[Drift]:
        """Riskiest first, as the fleet stood `at`; any thread may ask. `baseline` stands in for the collector's."""
        now = times.now()
        members = self._counted(cursor, hosts, now)
        declared = self._own_baseline(members) if baseline is None else _given_baseline(baseline, members)
        # A dashboard asks again and again, and the answer ages only as rollouts stall.
        question = (members, declared, at, since, now // MINUTE)
        asked, found = self._answer
        if asked != question:
            found = judge(members, declared, FOREVER if at is None else at, now if at is None else at, since)
            self._answer = question, found
        chosen = None if hosts is None else set(hosts)
        return [row for row in found if chosen is None or row["host"] in chosen]

    @property
    def baseline_text(self) -> str:
        """As it was when it last made sense."""
        return self._file[0]

    def coverage(self, cursor: Cursor, hosts: list[str] | None = None) -> DriftCoverage:
        return coverage(self._counted(cursor, hosts, times.now()), hosts)

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        members = self._counted(cursor, None, now)
        baseline = self._own_baseline(members)
        # Put back only after success, so that a run which fails half way is followed by a whole one.
        watch, self._watch = self._watch, None
        afresh = watch is None or baseline != self._watched
        if watch is None or afresh:
            watch = DriftTracker(baseline)
            if self._watched is not None or not self._is_new_store:
                self._floor = min(now, self._baseline_edited())
        since = watch.update(members, self._told_by_others(cursor), now)
        if afresh or since < FOREVER:
            self._store(cursor, watch, 0 if afresh else since, afresh or watch.regrouped, now)
        self._watch, self._watched = watch, baseline

    def _store(self, cursor: Cursor, watch: DriftTracker, since: Micros, excusing: bool, now: Micros) -> None:
        floor = max(since, self._floor)
        stored = [
            one for one in incidents.of_job(cursor, self.name, since=floor) if _EXCUSED not in one.incident.evidence
        ]
        still_open = [one for one in stored if one.state == "open"]
        starts = {(one.incident.host, one.incident.topic, one.incident.opened) for one in still_open}
        found = [
            one
            for one in watch.episodes(since)
            if (one.closed or FOREVER) >= floor or (one.host, one.topic, one.opened) in starts
        ]
        if excusing:
            found += _excused(still_open, found, now)
        self._bench.ledger.update(cursor, self.name, stored, found)

    def _counted(self, cursor: Cursor, hosts: list[str] | None, now: Micros) -> list[ComparedHost]:
        members, named = self._current_members(cursor, now), set(hosts or ())
        if self._bench.registry.counts_recordings(None):
            return members
        return [member for member in members if not member.config.imported or member.host in named]

    def _current_members(self, cursor: Cursor, now: Micros) -> list[ComparedHost]:
        hosts = list(self._bench.registry.hosts.values())
        latest = min(now, max((host.newest for host in hosts), default=0))
        with self._lock:
            members = {}
            for host, config in zip(hosts, self._bench.configurations.of(cursor, hosts), strict=True):
                known, left = self._members.get(host.name), self.left(host, latest)
                members[host.name] = (
                    known if known and known.config is config and known.left == left else ComparedHost(config, left)
                )
            self._members = members
        return list(members.values())

    def left(self, host: Host, latest: Micros) -> Micros | None:
        """When it left the fleet, whose newest reading is at `latest`."""
        forgotten = [one.ts for one in self._bench.logbook.on_host(host.name, "forget") if one.gpu is None]
        if forgotten and self._bench.analyst.verdict(host).has_left:
            return forgotten[-1]
        pool = self._bench.settings.pool.get(host.pool or "")
        left = host.newest + (round(pool.expire_after * SECOND) if pool and pool.autoscaled else GONE_AFTER)
        return left if host.live and host.newest and left < latest else None

    def _own_baseline(self, members: list[ComparedHost]) -> Baseline:
        path = self._bench.settings.collector.baseline
        try:
            text, known = baselines.read(Path(path)) if path else "", self._file
            # As it is for a moment while it is being written. That must not close its incidents.
            if path and not text.strip():
                raise FleetviewError("it is empty. `fleetview baseline HOST` writes one.")
            if text != known[0]:
                known = self._file = text, _parsed(text, members)
            return known[1]
        except FleetviewError as error:
            raise FleetviewError(f"The collector's baseline {path}: {error}") from None

    def _baseline_edited(self) -> Micros:
        path = self._bench.settings.collector.baseline
        return Path(path).stat().st_mtime_ns // 1000 if path else 0

    def _told_by_others(self, cursor: Cursor) -> Told:
        """The incidents that already say what a drift incident would."""
        revision = self._bench.ledger.revision
        if revision != self._told_revision:
            changed = cursor.execute(
                f"""SELECT id, state, host, cause, opened, coalesce(closed, {FOREVER}) FROM incident
                WHERE revision > ? AND list_contains(?, cause)""",
                [self._told_revision, list(SAID_BY)],
            ).fetchall()
            for incident, state, *rest in changed:
                self._others[incident] = tuple(rest)
                if state == "retracted":
                    del self._others[incident]
            if changed:
                self._told = told = defaultdict(list)
                for host, cause, opened, closed in self._others.values():
                    told[host].append((cause, opened, closed))
            self._told_revision = revision
        return self._told


def _parsed(text: str, members: list[ComparedHost]) -> Baseline:
    baseline = baselines.parse(text)
    baseline.check_keys(keys.KEYS.keys() | {track.key for member in members for track in member.tracks})
    return baseline


def _given_baseline(text: str, members: list[ComparedHost]) -> Baseline:
    try:
        baseline = _parsed(text, members)
        sections = baseline.sections
        if sections and members and not any(one.covers(m.host, *m.group) for one in sections for m in members):
            raise FleetviewError(f"it would check nothing, since no host is in [{sections[0].title}].")
        return baseline
    except FleetviewError as error:
        raise FleetviewError(f"The baseline: {error}") from None


def _excused(still_open: list[StoredIncident], found: list[Incident], now: Micros) -> list[Incident]:
    """Drift that is mended by declaring it, or by moving the host, was real while it lasted. So it closes."""
    ends: dict[tuple[str, str], Micros] = {}
    for incident in found:
        for host in incident.hosts:
            ends[host, incident.topic] = max(incident.closed or FOREVER, ends.get((host, incident.topic), 0))
    closed = []
    for old in (stored.incident for stored in still_open):
        if all(ends.get((host, old.topic), -1) < old.opened for host in old.hosts):
            at = max(now, old.opened)
            impacts = [replace(impact, until=impact.until or at) for impact in old.impacts]
            closed.append(replace(old, closed=at, impacts=impacts, evidence=[*old.evidence, _EXCUSED]))
    return closed
