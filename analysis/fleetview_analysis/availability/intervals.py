"""Puts each second of each of a host's GPUs into one of four states, with its cause."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from fleetview_analysis.availability.states import OTHERWISE, STATES, Condition
from fleetview_analysis.model import periods
from fleetview_analysis.model.history import History, StateRun
from fleetview_analysis.model.incidents import Incident
from fleetview_analysis.model.periods import Period
from fleetview_analysis.rules.host.liveness import Gap
from fleetview_core.catalog import causes
from fleetview_core.model.facts import longest_gap
from fleetview_core.schemas import GpuState
from fleetview_core.util.times import FOREVER, Micros

# Why a GPU's state is unknown, besides `host-silent`.
COLLECTOR_DOWN = "collector-down"
NOT_READ = "not-read"
CUDA_UNKNOWN = "cuda-not-checked"


class Interval(NamedTuple):
    gpu: str
    since: Micros
    # FOREVER while it lasts.
    until: Micros
    state: GpuState
    cause: str | None
    driver: str | None = None
    # Set on the first interval of an outage: when the GPU was next available, or FOREVER.
    repaired: Micros | None = None


# A cause, and when it applies.
_Layer = tuple[str | None, list[Period]]


def of_host(
    history: History, memberships: dict[str, list[Period]], incidents: list[Incident], gaps: list[Gap]
) -> list[Interval]:
    """By GPU, then time."""
    faulty: defaultdict[str | None, list[_Layer]] = defaultdict(list)
    for incident in incidents:
        for impact in incident.impacts:
            if impact.critical:
                faulty[impact.gpu].append((incident.cause, [(impact.since, impact.until or FOREVER)]))
    maintenance, not_reporting = (
        periods.union([*history.declared.maintenance, *history.paused]),
        list(_not_reporting(history, incidents, gaps)),
    )
    reports = not gaps or gaps[-1].resumed is not None
    found, arrivals = [], {start for membership in memberships.values() for start, _ in membership}
    for gpu, membership in memberships.items():
        covered = list(_covered(history, history.runs_by_gpu.get(gpu, []), reports))
        failing = (period for run, period in covered if run.answered and run.signals.get("cuda_available") == 0)
        unknown = (period for run, period in covered if run.signals.get("cuda_unknown"))
        holds: dict[Condition, list[_Layer]] = {
            Condition.IN_MAINTENANCE: [(None, maintenance)],
            Condition.NOT_REPORTING: not_reporting,
            Condition.FAULTY: [*faulty[gpu], (causes.CUDA_UNAVAILABLE.id, periods.union(failing))],
            Condition.CUDA_UNKNOWN: [(CUDA_UNKNOWN, periods.union(unknown))],
            Condition.ANSWERS: [(None, periods.union(period for run, period in covered if run.answered))],
        }
        found += _with_outages(list(_by_driver(_painted(gpu, membership, holds), history)), arrivals)
    return found


def spliced(stored: list[Interval], fresh: list[Interval], replay_from: Micros) -> list[Interval]:
    """`stored` up to `replay_from` and `fresh` from it on."""
    crossing = {old.gpu: old._replace(until=replay_from) for old in stored if old.since < replay_from <= old.until}
    joined = []
    for new in (new for new in fresh if new.until > replay_from):
        old = crossing.get(new.gpu)
        if (
            old
            and new.since <= replay_from
            and (old.state, old.cause, old.driver) == (new.state, new.cause, new.driver)
        ):
            joined.append(crossing.pop(new.gpu)._replace(until=new.until, repaired=old.repaired and new.repaired))
        else:
            joined.append(new if new.since >= replay_from else new._replace(since=replay_from))
    return [*crossing.values(), *joined]


def _not_reporting(history: History, incidents: list[Incident], gaps: list[Gap]) -> Iterator[_Layer]:
    if not gaps:
        return
    watched = history.watched
    if watched and watched[-1][1] >= (history.quiet_until or 0) - longest_gap(gaps[-1].interval):
        # Someone is listening now.
        watched = [*watched[:-1], (watched[-1][0], FOREVER)]
    noticed, unnoticed = periods.split(periods.union(gap.period for gap in gaps), watched)
    reported = periods.union(
        (impact.since, impact.until or FOREVER)
        for incident in incidents
        if incident.cause == causes.HOST_SILENT.id
        for impact in incident.impacts
    )
    yield COLLECTOR_DOWN, unnoticed
    yield causes.HOST_SILENT.id, periods.split(noticed, reported)[0]
    yield NOT_READ, noticed


def _covered(history: History, runs: list[StateRun], host_reports: bool) -> Iterator[tuple[StateRun, Period]]:
    """A reading holds until the next, unless three are missed."""
    for run, after in pairwise(runs):
        bridged = after.first - run.last <= longest_gap(max(run.interval, after.interval))
        yield run, (run.first, after.first if bridged else run.last + run.interval)
    for run in runs[-1:]:
        behind = history.last_reading - run.last
        current = host_reports and behind <= longest_gap(run.interval)
        if current and behind > run.interval // 2:
            history.look_again(run.last + longest_gap(run.interval) + 1)
        yield run, (run.first, FOREVER if current else run.last + run.interval)


def _painted(gpu: str, membership: list[Period], holds: dict[Condition, list[_Layer]]) -> list[Interval]:
    """Each moment takes the first layer that covers it."""
    layers = [(state, *layer) for condition, state in STATES.items() for layer in holds[condition]]
    pieces, rest = [], membership
    for state, cause, when in [*layers, (OTHERWISE, NOT_READ, membership)]:
        if when and rest:
            taken, rest = periods.split(rest, when)
            pieces += [Interval(gpu, start, end, state, cause) for start, end in taken]
    joined: list[Interval] = []
    for piece in sorted(pieces, key=lambda piece: piece.since):
        if joined and (joined[-1].until, joined[-1].state, joined[-1].cause) == (piece.since, piece.state, piece.cause):
            joined[-1] = joined[-1]._replace(until=piece.until)
        else:
            joined.append(piece)
    return joined


def _by_driver(pieces: Iterable[Interval], history: History) -> Iterator[Interval]:
    # An outage that unloads the driver belongs to the version that was running.
    loaded = [setting for setting in history.drivers if setting.value != "none"]
    changes = [after for before, after in pairwise(loaded) if before.value != after.value]
    driver, position = loaded[0].value if loaded else None, 0
    for piece in pieces:
        start = piece.since
        while position < len(changes) and changes[position].since < piece.until:
            at, version = changes[position]
            if at > start:
                yield piece._replace(since=start, until=at, driver=driver)
            start, driver, position = max(start, at), version, position + 1
        yield Interval(piece.gpu, start, piece.until, piece.state, piece.cause, driver)


def _with_outages(pieces: list[Interval], arrivals: set[Micros]) -> list[Interval]:
    """An outage runs from a failure until the GPU is available again, through any reboot or maintenance."""
    began: int | None = None
    for position, piece in enumerate(pieces):
        if piece.state == "unavailable" and began is None:
            began = position
        elif piece.state == "available" and began is not None:
            pieces[began], began = pieces[began]._replace(repaired=piece.since), None
    if began is not None:
        # Replacing the card is a repair too. Leaving the fleet is not.
        pieces[began] = pieces[began]._replace(repaired=pieces[-1].until if pieces[-1].until in arrivals else FOREVER)
    return pieces
