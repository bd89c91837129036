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
    history: History, tenures: dict[str, list[Period]], episodes: list[Incident], gaps: list[Gap]
) -> list[Interval]:
    """By GPU, then time."""
    faulty: defaultdict[str | None, list[_Layer]] = defaultdict(list)
    for episode in episodes:
        for impact in episode.impacts:
            if impact.critical:
                faulty[impact.gpu].append((episode.cause, [(impact.since, impact.until or FOREVER)]))
    maintenance, dark = (
        periods.union([*history.declared.maintenance, *history.paused]),
        list(_dark(history, episodes, gaps)),
    )
    reports = not gaps or gaps[-1].resumed is not None
    found, arrivals = [], {start for tenure in tenures.values() for start, _ in tenure}
    for gpu, tenure in tenures.items():
        covered = list(_covered(history, history.spans_by_gpu.get(gpu, []), reports))
        failing = (period for span, period in covered if span.answered and span.signals.get("cuda_available") == 0)
        unknown = (period for span, period in covered if span.signals.get("cuda_unknown"))
        holds: dict[Condition, list[_Layer]] = {
            Condition.IN_MAINTENANCE: [(None, maintenance)],
            Condition.NOT_REPORTING: dark,
            Condition.FAULTY: [*faulty[gpu], (causes.CUDA_UNAVAILABLE.id, periods.union(failing))],
            Condition.CUDA_UNKNOWN: [(CUDA_UNKNOWN, periods.union(unknown))],
            Condition.ANSWERS: [(None, periods.union(period for span, period in covered if span.answered))],
        }
        found += _with_outages(list(_by_driver(_painted(gpu, tenure, holds), history)), arrivals)
    return found


def spliced(stored: list[Interval], fresh: list[Interval], horizon: Micros) -> list[Interval]:
    """`stored` up to the horizon and `fresh` from it on."""
    crossing = {old.gpu: old._replace(until=horizon) for old in stored if old.since < horizon <= old.until}
    joined = []
    for new in (new for new in fresh if new.until > horizon):
        old = crossing.get(new.gpu)
        if old and new.since <= horizon and (old.state, old.cause, old.driver) == (new.state, new.cause, new.driver):
            joined.append(crossing.pop(new.gpu)._replace(until=new.until, repaired=old.repaired and new.repaired))
        else:
            joined.append(new if new.since >= horizon else new._replace(since=horizon))
    return [*crossing.values(), *joined]


def _dark(history: History, episodes: list[Incident], gaps: list[Gap]) -> Iterator[_Layer]:
    if not gaps:
        return
    watched = history.watched
    if watched and watched[-1][1] >= (history.quiet_until or 0) - longest_gap(gaps[-1].interval):
        # Someone is listening now.
        watched = [*watched[:-1], (watched[-1][0], FOREVER)]
    noticed, unnoticed = periods.split(periods.union(gap.period for gap in gaps), watched)
    silent = periods.union(
        (impact.since, impact.until or FOREVER)
        for episode in episodes
        if episode.cause == causes.HOST_SILENT.id
        for impact in episode.impacts
    )
    yield COLLECTOR_DOWN, unnoticed
    yield causes.HOST_SILENT.id, periods.split(noticed, silent)[0]
    yield NOT_READ, noticed


def _covered(history: History, spans: list[StateRun], host_reports: bool) -> Iterator[tuple[StateRun, Period]]:
    """A reading speaks until the next, unless three are missed."""
    for span, after in pairwise(spans):
        bridged = after.first - span.last <= longest_gap(max(span.interval, after.interval))
        yield span, (span.first, after.first if bridged else span.last + span.interval)
    for span in spans[-1:]:
        behind = history.last_reading - span.last
        current = host_reports and behind <= longest_gap(span.interval)
        if current and behind > span.interval // 2:
            history.look_again(span.last + longest_gap(span.interval) + 1)
        yield span, (span.first, FOREVER if current else span.last + span.interval)


def _painted(gpu: str, tenure: list[Period], holds: dict[Condition, list[_Layer]]) -> list[Interval]:
    """Each moment takes the first layer that covers it."""
    layers = [(state, *layer) for condition, state in STATES.items() for layer in holds[condition]]
    pieces, rest = [], tenure
    for state, cause, when in [*layers, (OTHERWISE, NOT_READ, tenure)]:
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
