"""Tells a drop as one incident: its hosts, their common cause, and what sets them apart."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from fleetview_analysis.fleet.attribution import Attribution
from fleetview_analysis.fleet.capacity_loss import FleetSizes
from fleetview_analysis.fleet.correlated_outage import CorrelatedOutage
from fleetview_analysis.model.incidents import FLEET, Incident
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Confidence, Owner
from fleetview_core.util import hostlists
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros, spelled_duration

_SILENCE_FIX = (
    "Hosts that go silent together usually share a switch, a rack's power, or the way to the collector. Check those "
    "first; then that the hosts are up and their agents run."
)


def onsets(drop: CorrelatedOutage) -> dict[str, Micros]:
    """Of the hosts that share its cause, where it has one."""
    cause = _common_cause(drop)
    ordered = sorted(drop.losses, key=lambda loss: -loss.since)
    return {loss.host: loss.since for loss in ordered if cause in (None, loss.cause)}


def describe(
    drop: CorrelatedOutage,
    census: FleetSizes,
    children: Mapping[str, Incident],
    contrast: Attribution | None,
    latest: Micros,
) -> Incident:
    """`latest` is the time of the fleet's newest reading."""
    cause, began = _common_cause(drop), onsets(drop)
    own = [children[key] for key in dict.fromkeys(loss.incident for loss in drop.losses if loss.cause == cause)]
    pools = {census.members[host].pool for host in drop.hosts}
    scope = pools.pop() if len(pools) == 1 else None
    silent = cause == causes.HOST_SILENT.id
    all_silent = silent and len(began) == len(drop.hosts)
    lost, size = census.gpus(drop.losses), census.size(scope, max(began.values())).gpus
    summary = (
        f"{counted(len(drop.hosts), 'host')} {'went silent, with' if all_silent else 'lost'} {lost:,} of "
        f"{f'pool {scope}' if scope else 'the fleet'}'s {max(lost, size):,} GPUs"
    )
    by_cause = {
        name: sorted({loss.host for loss in drop.losses if loss.cause == name})
        for name, _ in _causes(drop).most_common()
    }
    if not all_silent:
        summary += (
            f", {'all' if len(began) == len(drop.hosts) else len(began)} to {cause}" if cause else ", to several causes"
        )
    evidence = [f"{name}: {hostlists.fold(hosts)}" for name, hosts in by_cause.items()]
    if (spread := max(began.values()) - min(began.values())) > 0:
        evidence.append(f"They failed over {spelled_duration(spread)}")
    if drop.calms:
        evidence.append(f"It is flapping: it cleared and came back {counted(len(drop.calms), 'time')}")
    if own and not silent:
        evidence.append(f"{own[0].host}: {own[0].summary}")
    fix = _SILENCE_FIX if silent else _shared_fix(own, cause)
    if contrast:
        summary += f". {contrast.sentence('went silent' if silent else 'failed')}"
        evidence.insert(0, contrast.sentence("went silent" if silent else "failed"))
        if contrast.came_just_before:
            fix = f"Stop rolling out that change, and try undoing it on one host. {fix}"
    return Incident(
        host=FLEET,
        cause=causes.AVAILABILITY_DROP.id,
        severity=causes.AVAILABILITY_DROP.severity,
        owner=own[0].owner if own and not (contrast and contrast.came_just_before) else Owner.HOST,
        confidence=Confidence.CONFIRMED,
        opened=drop.opened,
        closed=drop.closed if drop.confirmed_closed <= latest or not drop.calms else None,
        impacts=[replace(hit, critical=False, host=loss.host) for loss in drop.losses for hit in loss.impacts],
        summary=summary,
        evidence=evidence,
        fix=fix,
        imported=False,
        children=list(dict.fromkeys(loss.incident for loss in drop.losses)),
        common_cause=cause,
        codes=list(dict.fromkeys(code for child in own for code in child.codes)),
        remedy_given=max((child.remedy for child in own), key=lambda remedy: remedy.rank, default=None),
    )


def _causes(drop: CorrelatedOutage) -> Counter[str]:
    """Each host counts for the cause that hit it first."""
    first = {loss.host: loss.cause for loss in sorted(drop.losses, key=lambda loss: -loss.since)}
    return Counter(dict.fromkeys((loss.cause for loss in drop.losses), 0) | Counter(first.values()))


def _common_cause(drop: CorrelatedOutage) -> str | None:
    cause, hosts = _causes(drop).most_common(1)[0]
    return cause if hosts * 2 > len(drop.hosts) else None


def _shared_fix(children: list[Incident], cause: str | None) -> str:
    if cause is None:
        return causes.AVAILABILITY_DROP.fix
    fixes = {child.fix for child in children}
    return fixes.pop() if len(fixes) == 1 else causes.fill_fix(causes.CAUSES[cause].fix, ())
