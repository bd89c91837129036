"""Decides which hosts need a new diagnosis, runs it, and keeps the results."""

import logging
from collections import deque
from dataclasses import dataclass, field

from fleetview_analysis.diagnosis.diagnose import Diagnosis, diagnose
from fleetview_analysis.model import clocks, periods
from fleetview_analysis.model.history import Declared, History
from fleetview_analysis.model.periods import Period
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.state import availability, histories, incidents, moves, state_runs
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_collector.store.state.configurations import Configurations
from fleetview_collector.store.state.incidents import IncidentStore
from fleetview_collector.store.state.registry import Host, Registry
from fleetview_collector.store.state.uptime import Uptime
from fleetview_core.catalog.causes import HOST_SILENT
from fleetview_core.catalog.metrics import HOST
from fleetview_core.catalog.xids import XidTable
from fleetview_core.config.settings import PoolSettings, Settings
from fleetview_core.model.facts import Gpu, longest_gap
from fleetview_core.util.times import FOREVER, SECOND, Micros, to_iso

log = logging.getLogger(__name__)

JOB = "host"
# After a start, agents that were backing off need this long to find the collector again.
RECONNECT_GRACE = 45 * SECOND
HOSTS_PER_QUERY = 256


@dataclass(frozen=True)
class HostEvalState:
    """What the latest diagnosis of a host left behind."""

    # Its readings have stopped; that counts against it; it has left the fleet.
    is_dark: bool = False
    is_silent: bool = False
    has_left: bool = False
    # Known GPUs that it no longer should have, and GPUs that it should have but that were never read.
    retired: frozenset[str] = frozenset()
    unread: tuple[str, ...] = ()
    expected: int = 0
    first_seen: Micros = FOREVER
    last_seen: Micros = 0
    look_again_at: Micros | None = None
    # Whether other hosts' late readings could show that it was silent.
    has_gaps: bool = False
    lagging: frozenset[int] = frozenset()
    diagnosed: Micros = 0
    fleet_reported_until: Micros = 0


NOT_DIAGNOSED = HostEvalState()


@dataclass
class ChangeSet:
    """What has been committed since the last round."""

    upto: Micros = 0
    read: set[Host] = field(default_factory=set)
    changed: set[Host] = field(default_factory=set)
    # By host: the earliest time that it speaks of.
    earliest: dict[Host, Micros] = field(default_factory=dict)

    def reaches_back(self, earliest: dict[Host, Micros]) -> None:
        for host, at in earliest.items():
            self.earliest[host] = min(at, self.earliest.get(host, FOREVER))


class HostEvaluator:
    """One thread runs the rounds; any may read the verdicts and `failures`."""

    def __init__(
        self,
        database: Database,
        registry: Registry,
        ledger: IncidentStore,
        audit_log: AuditLog,
        settings: Settings,
        now: Micros,
    ) -> None:
        self._cursor, self._registry, self._ledger = database.cursor(), registry, ledger
        self._logbook = audit_log
        self._table, self._pools = XidTable(settings.xid, settings.sxid), settings.pool
        self._uptime = Uptime(self._cursor, now)
        self._fleet_reported = state_runs.times_with_readings(self._cursor)
        self._previous_round: Micros = 0
        # Some of their events count at another time than they are stored under, so no horizon holds for them.
        self._with_strays: set[Host] = set()
        silent = (one.incident.host for one in ledger.all_open() if one.incident.cause == HOST_SILENT.id)
        self._verdicts = dict.fromkeys(silent, HostEvalState(is_dark=True, is_silent=True))
        self.configurations = Configurations(registry, self.present_gpus)
        self.failures: dict[str, str] = {}
        # Any thread may put a host here to have it diagnosed again.
        self.requested: deque[Host] = deque()
        # Hosts whose driver events were committed after the round began, each with the earliest time spoken of.
        self.with_events: deque[tuple[Host, Micros]] = deque()
        # The ledger's revision when the last round ended, at which it agrees with the verdicts.
        self.settled: int | None = None

    def verdict(self, host: Host) -> HostEvalState:
        return self._verdicts.get(host.name, NOT_DIAGNOSED)

    def present_gpus(self, host: Host) -> list[Gpu]:
        retired = self.verdict(host).retired
        return [gpu for gpu in host.slots[1] if gpu.id not in retired] if retired else host.slots[1]

    def run(self, news: ChangeSet, now: Micros, thorough: bool = False) -> int:
        """Returns the number of hosts diagnosed. `now` must be read before `news` is."""
        self._uptime.tick(now)
        started, reported = state_runs.update(self._cursor, news.upto)
        filled_in, everyone = self._note_reported(reported), list(self._registry.hosts.values())
        news.changed |= {self._registry.devices[key].host for key in started}
        news.changed.update(self.requested.popleft() for _ in range(len(self.requested)))
        due = news.changed | {host for host in news.read - news.changed if self._has_moved_on(host)}
        due |= {host for host in everyone if self._may_be_silent(host, now, thorough)}
        if filled_in is not None:
            with_gaps = [host for host in everyone if self.verdict(host).has_gaps]
            news.reaches_back(dict.fromkeys(with_gaps, filled_in))
            due.update(with_gaps)
        self._previous_round = now
        # What is urgent first: after a start, every host has changed.
        ordered = sorted(due, key=lambda host: (host not in news.changed, -news.earliest.get(host, 0)))
        for start in range(0, len(ordered), HOSTS_PER_QUERY):
            urgent = self._interrupting(news) if start else []
            batch = list(dict.fromkeys([*urgent, *ordered[start : start + HOSTS_PER_QUERY]]))
            horizons = histories.horizons(self._cursor, {host.name: self._news_from(host, news) for host in batch})
            if cut_short := self._diagnose({host: horizons[host.name] for host in batch}, now):
                self._diagnose(dict.fromkeys(cut_short, 0), now)
        self.settled = self._ledger.revision
        return len(due)

    def close(self) -> None:
        self._uptime.save()

    def _interrupting(self, news: ChangeSet) -> list[Host]:
        """A round over a whole large fleet takes many seconds, and an Xid must not wait for its end."""
        found: dict[Host, Micros] = {}
        while self.with_events and len(found) < HOSTS_PER_QUERY:
            host, at = self.with_events.popleft()
            found[host] = min(at, found.get(host, FOREVER))
        news.reaches_back(found)
        return list(found)

    def _news_from(self, host: Host, news: ChangeSet) -> Micros:
        # The rules or the settings may have changed since the last start, so the first diagnosis reads everything.
        evaluation, earliest = self.verdict(host), min(host.newest, news.earliest.get(host, FOREVER))
        if not evaluation.diagnosed or host.name in self.failures or host in self._with_strays:
            return 0
        # Only its whole history tells whether its earliest readings come from an unset clock.
        if earliest < evaluation.first_seen or clocks.may_be_stray(
            evaluation.first_seen, evaluation.last_seen, host.newest
        ):
            return 0
        return earliest

    def _has_moved_on(self, host: Host) -> bool:
        """Whether readings like the ones before can have changed the answer."""
        evaluation = self.verdict(host)
        if (
            not (evaluation.diagnosed and host.live)
            or evaluation.is_dark
            or evaluation.has_left
            or evaluation.lagging != self._lagging(host)
        ):
            return True
        return evaluation.look_again_at is not None and host.newest >= evaluation.look_again_at

    def _lagging(self, host: Host) -> frozenset[int]:
        behind = host.newest - host.interval // 2
        newest = self._registry.newest.item
        return frozenset([key for key in host.slots[0] if newest(key) < behind])

    def _may_be_silent(self, host: Host, now: Micros, thorough: bool) -> bool:
        last, evaluation = host.newest or host.declared, self.verdict(host)
        if (
            not last
            or now - host.lag - last <= longest_gap(host.interval)
            or evaluation.is_silent
            or evaluation.has_left
        ):
            return False
        # The end of replayed history means nothing until other hosts' readings go on past it.
        settled = evaluation.is_dark and not host.was_prompt and not self._pool(host).autoscaled
        if settled and evaluation.fleet_reported_until == self._fleet_reported_until:
            return False
        return thorough or now - evaluation.diagnosed >= min(host.interval, 5 * SECOND)

    @property
    def _fleet_reported_until(self) -> Micros:
        return self._fleet_reported[-1][1] if self._fleet_reported else 0

    def _note_reported(self, reported: list[Period]) -> Micros | None:
        """The first time, if any, at which late readings show the fleet reporting while nobody was known to listen."""
        watched = periods.union(self._fleet_reported + self._uptime.periods)
        self._fleet_reported = periods.union(self._fleet_reported + reported)
        _, news = periods.split(periods.within(reported, 0, self._previous_round), watched)
        return news[0][0] if news else None

    def _diagnose(self, horizons: dict[Host, Micros], now: Micros) -> list[Host]:
        """Returns the hosts with a fault that reaches back past their horizon, which it leaves as they were."""
        # Read first: a GPU that moves on during the diagnosis then counts as news for the next round.
        lagging = {host: self._lagging(host) for host in horizons}
        configs = self.configurations.of(self._cursor, list(horizons))
        loaded = histories.load(self._cursor, self._registry, horizons)
        carried = moves.carried(self._cursor, self._registry, self._logbook, horizons)
        verdicts, episodes, intervals, cut_short = {}, [], {}, []
        for (host, horizon), config in zip(horizons.items(), configs, strict=True):
            own = loaded[host][0]
            own.drivers = config.timelines.get((HOST, "driver.version"), [])
            if host.live:
                self._add_context(own, host, now)
                if not horizon:
                    self._leave_out_strays(own, host, now)
                own.events = moves.with_carried(own.events, carried.get(host, []))
            try:
                diagnoses = [diagnose(history, self._table) for history in loaded[host]]
            except Exception as error:
                log.exception("The diagnosis of %r failed", host.name)
                self.failures[host.name] = repr(error)
                continue
            self.failures.pop(host.name, None)
            found = [incident for one in diagnoses for incident in one.episodes]
            if any(not one.imported and one.opened < horizon < (one.closed or FOREVER) for one in found):
                cut_short.append(host)
                continue
            episodes += [one for one in found if one.imported or one.opened >= horizon]
            intervals[host.name] = diagnoses[0].intervals
            verdicts[host.name] = self._verdict_of(host, own, diagnoses[0], lagging[host], horizon, now)
        since = {host.name: horizon for host, horizon in horizons.items() if host.name in verdicts}
        revision = self._ledger.revision
        self._ledger.update(self._cursor, JOB, incidents.from_horizons(self._cursor, JOB, since), episodes)
        if self._ledger.revision != revision:
            with_codes = {one.host for one in episodes if one.codes}
            self.requested.extend(
                moves.successors(self._registry, [host for host in horizons if host.name in with_codes])
            )
        self._verdicts.update(verdicts)
        availability.update(self._cursor, intervals, since)
        return cut_short

    def _pool(self, host: Host) -> PoolSettings:
        return self._pools.get(host.pool or "") or PoolSettings()

    def _leave_out_strays(self, history: History, host: Host, now: Micros) -> None:
        if stray := clocks.stray_readings(history.spans, host.first_sent, self._uptime.periods):
            history.spans = [span for span in history.spans if span.first > stray[1]]
            history.events = clocks.by_arrival(history.events, stray)
            if host not in self._with_strays and self.verdict(host).diagnosed:
                host.note_clock(f"it sent a reading dated {to_iso(stray[0])[:10]}", now)
            self._with_strays.add(host)

    def _add_context(self, history: History, host: Host, now: Micros) -> None:
        pool, listening = self._pool(host), self._uptime.periods
        history.declared = Declared(
            pool.gpus,
            host.declared,
            round(pool.expire_after * SECOND) if pool.autoscaled else None,
            self._logbook.maintenance(host.name),
            tuple(one.detail.mended for one in self._logbook.on_host(host.name, "resolve") if one.detail.mended),
            tuple((one.ts, one.gpu) for one in self._logbook.on_host(host.name, "forget")),
        )
        if not host.was_prompt:
            # Replayed history says nothing about now, unless other hosts' readings go on past it.
            listening = periods.within(listening, 0, host.newest)
        history.watched = periods.union(self._fleet_reported + listening)
        reconnecting = host.arrived < self._uptime.since and now - self._uptime.since < RECONNECT_GRACE
        if not reconnecting or self.verdict(host).is_silent or self._was_gone_before_the_start(host):
            history.quiet_until = now - host.lag

    def _was_gone_before_the_start(self, host: Host) -> bool:
        stopped = max((until for _, until in self._uptime.periods[:-1]), default=0)
        return bool(host.newest) and stopped - host.lag - host.newest > 2 * longest_gap(host.interval)

    def _is_forgotten_recording(self, host: Host) -> bool:
        return any(one.gpu is None and one.until is None for one in self._logbook.on_host(host.name, "forget"))

    def _verdict_of(
        self, host: Host, history: History, diagnosis: Diagnosis, lagging: frozenset[int], horizon: Micros, now: Micros
    ) -> HostEvalState:
        known, before = {gpu.id for gpu in history.gpus}, self.verdict(host)
        return HostEvalState(
            is_dark=any(gap.resumed is None for gap in diagnosis.gaps),
            is_silent=any(one.cause == HOST_SILENT.id and one.closed is None for one in diagnosis.episodes),
            has_left=diagnosis.has_left if host.live else self._is_forgotten_recording(host),
            retired=frozenset(known - set(diagnosis.expected)),
            unread=tuple(gpu for gpu in diagnosis.expected if gpu not in known),
            expected=len(diagnosis.expected),
            first_seen=min(
                before.first_seen if horizon else FOREVER, history.spans[0].first if history.spans else FOREVER
            ),
            last_seen=history.last_reading,
            look_again_at=diagnosis.look_again_at,
            has_gaps=before.has_gaps or bool(diagnosis.gaps),
            lagging=lagging,
            diagnosed=now,
            fleet_reported_until=self._fleet_reported_until,
        )
