"""Decides which hosts need a new diagnosis, runs it, and keeps the results."""

import logging
from dataclasses import replace

from fleetview_analysis.diagnosis.diagnose import Diagnosis, diagnose
from fleetview_analysis.model import clocks, periods
from fleetview_analysis.model.history import Declared, History
from fleetview_analysis.model.periods import Period
from fleetview_collector.model.evaluation import HostEvalState
from fleetview_collector.model.registry import ClockNote, Host
from fleetview_collector.store.db import feed
from fleetview_collector.store.db.feed import ChangeKind
from fleetview_collector.store.samples import state_runs
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import availability, histories, incidents, moves
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_collector.store.state.uptime import Uptime
from fleetview_collector.store.store import Store
from fleetview_core.catalog.causes import HOST_SILENT
from fleetview_core.config.settings import PoolSettings
from fleetview_core.model.facts import longest_gap
from fleetview_core.util.times import FOREVER, SECOND, Micros, to_iso

log = logging.getLogger(__name__)

# After a start, agents that were backing off need this long to find the collector again.
RECONNECT_GRACE = 45 * SECOND
HOSTS_PER_QUERY = 256


# Its name as a consumer of the change feed, and the changes that it reads.
CONSUMER = "diagnosis"
_READINGS = (ChangeKind.READINGS, ChangeKind.RECORDED_READINGS)
_ALWAYS_DUE = (ChangeKind.EVENTS, ChangeKind.CONFIG, ChangeKind.HISTORY)
READS = (*_READINGS, *_ALWAYS_DUE)


class HostEvaluator:
    """One thread runs its rounds."""

    def __init__(self, store: Store, pools: dict[str, PoolSettings]) -> None:
        self._store, self._cursor, self._pools = store, store.database.cursor(), pools
        self._uptime = Uptime(store.database, store.clock())
        self._fleet_reported = state_runs.times_with_readings(self._cursor)
        self._previous_round: Micros = 0
        self.offset = feed.Offset(store.database, CONSUMER)
        # The hosts of a round that failed, with how far back each has changed.
        self._left_over: dict[str, Micros] = {}

    def run(self, thorough: bool = False) -> int:
        """Diagnoses the hosts that need it, and returns their number."""
        # In this order, or a reading that came in between would look overdue.
        now, fleet = self._store.clock(), self._store.snapshot
        self._uptime.tick(now)
        changes = feed.read(self._cursor, self.offset.position, fleet.position, READS)
        started, reported = state_runs.update(self._store.database, self._cursor, fleet.position)
        hosts, earliest = fleet.registry.hosts, changes.of(*READS)
        changed = set(changes.of(*_ALWAYS_DUE) if fleet.is_evaluated else hosts) & hosts.keys()
        changed |= {self._store.snapshot.registry.devices[key].host_name for key in started} | self._left_over.keys()
        due = changed | {
            name for name in earliest.keys() - changed if name in hosts and _has_moved_on(fleet, hosts[name])
        }
        due |= {host.name for host in hosts.values() if self._may_be_unreachable(fleet, host, now, thorough)}
        if (filled_in := self._note_reported(reported)) is not None:
            self._left_over |= {
                name: min(filled_in, self._left_over.get(name, FOREVER))
                for name, one in fleet.evaluations.items()
                if one.has_gaps
            }
        earliest = feed.earliest([*earliest.items(), *self._left_over.items()])
        # The state runs have moved on, so a round that fails would not learn of these hosts again.
        self._left_over = {name: earliest.get(name, FOREVER) for name in due | self._left_over.keys()}
        self._previous_round, seen = now, fleet.position
        # What is urgent first: after a start, every host has changed.
        ordered = sorted(self._left_over, key=lambda name: (name not in changed, -earliest.get(name, 0)))
        for start in range(0, len(ordered), HOSTS_PER_QUERY):
            # The state runs may already hold readings that came after `fleet`.
            latest = self._store.snapshot
            # A round over a whole large fleet takes many seconds, and an Xid must not wait for its end.
            urgent = list(
                feed.read(self._cursor, seen, latest.position, [ChangeKind.EVENTS]).of(ChangeKind.EVENTS).items()
            )
            batch = [
                *urgent[:HOSTS_PER_QUERY],
                *((name, self._left_over[name]) for name in ordered[start : start + HOSTS_PER_QUERY]),
            ]
            batch += [(name, earliest[name]) for name, _ in urgent[:HOSTS_PER_QUERY] if name in earliest]
            self._diagnose_batch(latest, feed.earliest(batch), now)
            seen = latest.position
        self._left_over = {}
        self.offset.advance(changes.upto)
        if not fleet.is_evaluated:
            self._store.set_in_memory(is_evaluated=True)
        return len(ordered)

    def has_requests(self, after: Micros) -> bool:
        """Whether something other than new readings and events has asked for a diagnosis since that position."""
        return bool(feed.read(self._cursor, after, self._store.snapshot.position, [ChangeKind.HISTORY]))

    def close(self) -> None:
        self._uptime.save()

    def _diagnose_batch(self, fleet: FleetSnapshot, earliest: dict[str, Micros], now: Micros) -> None:
        hosts = [fleet.registry.hosts[name] for name in earliest]
        horizons = histories.horizons(
            self._cursor, {one.name: _replay_from(fleet, one, earliest[one.name]) for one in hosts}
        )
        if cut_short := self._diagnose(fleet, {host: horizons[host.name] for host in hosts}, now):
            self._diagnose(fleet, dict.fromkeys(cut_short, 0), now)

    def _may_be_unreachable(self, fleet: FleetSnapshot, host: Host, now: Micros, thorough: bool) -> bool:
        last = host.newest or host.declared
        if not last or now - host.lag - last <= longest_gap(host.interval):
            return False
        state = fleet.evaluation(host)
        # The end of replayed history means nothing until other hosts' readings go on past it.
        settled = state.has_stopped and not host.was_prompt and not self._pool(host).autoscaled
        if (
            state.is_unreachable
            or state.has_left
            or (settled and state.fleet_reported_until == self._fleet_reported_until)
        ):
            return False
        return thorough or now - state.diagnosed >= min(host.interval, 5 * SECOND)

    @property
    def _fleet_reported_until(self) -> Micros:
        return self._fleet_reported[-1][1] if self._fleet_reported else 0

    def _note_reported(self, reported: list[Period]) -> Micros | None:
        """The first time, if any, at which late readings show the fleet reporting while nobody was known to listen."""
        watched = periods.union(self._fleet_reported + self._uptime.periods)
        self._fleet_reported = periods.union(self._fleet_reported + reported)
        _, new = periods.split(periods.within(reported, 0, self._previous_round), watched)
        return new[0][0] if new else None

    def _diagnose(self, fleet: FleetSnapshot, horizons: dict[Host, Micros], now: Micros) -> list[Host]:
        """Returns the hosts with a fault that reaches back past their horizon, which it leaves as they were."""
        cursor, registry = self._cursor, fleet.registry
        configs, loaded = fleet.configs(cursor, horizons), histories.load(cursor, horizons)
        carried = moves.carried(cursor, registry, fleet.audit_log, horizons, now)
        states, found, intervals, cut_short = {}, [], {}, []
        for (host, horizon), config in zip(horizons.items(), configs, strict=True):
            own, state = loaded[host][0], fleet.evaluation(host)
            own.drivers = config.drivers
            if host.live:
                self._add_context(fleet, own, host, now)
                state = state if horizon else self._leave_out_strays(own, host, state, now)
                own.events = moves.with_carried(own.events, carried.get(host.name, []))
            try:
                diagnoses = [diagnose(history, fleet.xids) for history in loaded[host]]
            except Exception as error:
                log.exception("The diagnosis of %r failed", host.name)
                states[host.name] = replace(state, error=repr(error))
                continue
            fresh = [incident for one in diagnoses for incident in one.incidents]
            if any(not one.imported and one.opened < horizon < (one.closed or FOREVER) for one in fresh):
                cut_short.append(host)
                continue
            found += [one for one in fresh if one.imported or one.opened >= horizon]
            intervals[host.name] = diagnoses[0].intervals
            state = replace(state, diagnosed=now, fleet_reported_until=self._fleet_reported_until)
            states[host.name] = _concluded(
                fleet, host, state if horizon else replace(state, first_seen=FOREVER), own, diagnoses[0]
            )
        since = {host.name: horizon for host, horizon in horizons.items() if host.name in intervals}

        def successors(changed: list[StoredIncident]) -> set[str]:
            """A card's logged faults follow it to its next host."""
            with_codes = {one.host for one in (*found, *(one.incident for one in changed)) if one.codes}
            names = with_codes & {one.incident.host for one in changed}
            return moves.successors(registry, [registry.hosts[name] for name in names], now)

        stored = incidents.from_horizons(cursor, incidents.HOST_DIAGNOSIS, since)
        self._store.save_diagnoses(stored, found, availability.compare(cursor, intervals, since), states, successors)
        return cut_short

    def _pool(self, host: Host) -> PoolSettings:
        return self._pools.get(host.pool or "") or PoolSettings()

    def _leave_out_strays(self, history: History, host: Host, state: HostEvalState, now: Micros) -> HostEvalState:
        if not (stray := clocks.stray_readings(history.runs, host.first_sent, self._uptime.periods)):
            return state
        history.runs = [run for run in history.runs if run.first > stray[1]]
        history.events = clocks.by_arrival(history.events, stray)
        note = ClockNote(now, f"it sent a reading dated {to_iso(stray[0])[:10]}")
        return replace(
            state, has_strays=True, clock_note=note if state.diagnosed and not state.has_strays else state.clock_note
        )

    def _add_context(self, fleet: FleetSnapshot, history: History, host: Host, now: Micros) -> None:
        pool, listening, said = self._pool(host), self._uptime.periods, fleet.audit_log
        history.declared = Declared(
            pool.gpus,
            host.declared,
            round(pool.expire_after * SECOND) if pool.autoscaled else None,
            said.maintenance(host.name),
            tuple(one.detail.resolution for one in said.on_host(host.name, "resolve") if one.detail.resolution),
            tuple((one.ts, one.gpu) for one in said.on_host(host.name, "forget")),
        )
        if not host.was_prompt:
            # Replayed history says nothing about now, unless other hosts' readings go on past it.
            listening = periods.within(listening, 0, host.newest)
        history.watched = periods.union(self._fleet_reported + listening)
        reconnecting = host.arrived < self._uptime.since and now - self._uptime.since < RECONNECT_GRACE
        if not reconnecting or fleet.evaluation(host).is_unreachable or self._was_gone_before_the_start(host):
            history.quiet_until = now - host.lag

    def _was_gone_before_the_start(self, host: Host) -> bool:
        stopped = max((until for _, until in self._uptime.periods[:-1]), default=0)
        return bool(host.newest) and stopped - host.lag - host.newest > 2 * longest_gap(host.interval)


def _replay_from(fleet: FleetSnapshot, host: Host, changed_from: Micros) -> Micros:
    # The rules or the settings may have changed since the last start, so the first diagnosis reads everything.
    state, earliest = fleet.evaluation(host), min(host.newest, changed_from)
    if not state.diagnosed or state.error or state.has_strays:
        return 0
    # Only its whole history tells whether its earliest readings come from an unset clock.
    if earliest < state.first_seen or clocks.may_be_stray(state.first_seen, state.last_seen, host.newest):
        return 0
    return earliest


def _has_moved_on(fleet: FleetSnapshot, host: Host) -> bool:
    """Whether readings like the ones before can have changed the answer."""
    state = fleet.evaluation(host)
    if not (state.diagnosed and host.live) or state.has_stopped or state.has_left:
        return True
    return state.lagging != _lagging(fleet, host) or host.newest >= (
        FOREVER if state.look_again_at is None else state.look_again_at
    )


def _lagging(fleet: FleetSnapshot, host: Host) -> frozenset[int]:
    behind, newest = host.newest - host.interval // 2, fleet.registry.newest.item
    return frozenset([key for key in host.slots[0] if newest(key) < behind])


def _concluded(
    fleet: FleetSnapshot, host: Host, before: HostEvalState, history: History, diagnosis: Diagnosis
) -> HostEvalState:
    known, forgotten = {gpu.id for gpu in history.gpus}, fleet.audit_log.on_host(host.name, "forget")
    return replace(
        before,
        has_stopped=any(gap.resumed is None for gap in diagnosis.gaps),
        is_unreachable=any(one.cause == HOST_SILENT.id and one.closed is None for one in diagnosis.incidents),
        has_left=diagnosis.has_left if host.live else any(one.gpu is None and one.until is None for one in forgotten),
        retired=frozenset(known - set(diagnosis.expected)),
        unread=tuple(gpu for gpu in diagnosis.expected if gpu not in known),
        expected=len(diagnosis.expected),
        first_seen=min(before.first_seen, history.runs[0].first if history.runs else FOREVER),
        last_seen=history.last_reading,
        look_again_at=diagnosis.look_again_at,
        has_gaps=before.has_gaps or bool(diagnosis.gaps),
        lagging=_lagging(fleet, host),
        error=None,
    )
