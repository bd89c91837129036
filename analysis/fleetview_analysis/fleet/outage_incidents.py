"""Tells a correlated outage as one incident: its hosts, their common cause, and what sets them apart."""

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

_NOT_REPORTING_FIX = (
    "Hosts that stop reporting together usually share a switch, a rack's power, or the way to the collector. Check "
    "those first; then that the hosts are up and their agents run."
)


def onsets(outage: CorrelatedOutage) -> dict[str, Micros]:
    """Of the hosts that share its cause, where it has one."""
    cause = _common_cause(outage)
    ordered = sorted(outage.losses, key=lambda loss: -loss.since)
    return {loss.host: loss.since for loss in ordered if cause in (None, loss.cause)}


def describe(
    outage: CorrelatedOutage,
    sizes: FleetSizes,
    children: Mapping[str, Incident],
    attributed: Attribution | None,
    latest: Micros,
) -> Incident:
    """`latest` is the time of the fleet's newest reading."""
    cause, began = _common_cause(outage), onsets(outage)
    own = [children[key] for key in dict.fromkeys(loss.incident_id for loss in outage.losses if loss.cause == cause)]
    pools = {sizes.members[host].pool for host in outage.hosts}
    scope = pools.pop() if len(pools) == 1 else None
    not_reporting = cause == causes.HOST_SILENT.id
    all_not_reporting = not_reporting and len(began) == len(outage.hosts)
    lost, size = sizes.gpus(outage.losses), sizes.size(scope, max(began.values())).gpus
    verb = "stopped reporting, with" if all_not_reporting else "lost"
    summary = (
        f"{counted(len(outage.hosts), 'host')} {verb} {lost:,} of "
        f"{f'pool {scope}' if scope else 'the fleet'}'s {max(lost, size):,} GPUs"
    )
    by_cause = {
        name: sorted({loss.host for loss in outage.losses if loss.cause == name})
        for name, _ in _causes(outage).most_common()
    }
    if not all_not_reporting:
        summary += (
            f", {'all' if len(began) == len(outage.hosts) else len(began)} to {cause}"
            if cause
            else ", to several causes"
        )
    evidence = [f"{name}: {hostlists.fold(hosts)}" for name, hosts in by_cause.items()]
    if (spread := max(began.values()) - min(began.values())) > 0:
        evidence.append(f"They failed over {spelled_duration(spread)}")
    if outage.calms:
        evidence.append(f"It is flapping: it cleared and came back {counted(len(outage.calms), 'time')}")
    if own and not not_reporting:
        evidence.append(f"{own[0].host}: {own[0].summary}")
    fix = _NOT_REPORTING_FIX if not_reporting else _shared_fix(own, cause)
    if attributed:
        summary += f". {attributed.sentence('stopped reporting' if not_reporting else 'failed')}"
        evidence.insert(0, attributed.sentence("stopped reporting" if not_reporting else "failed"))
        if attributed.came_just_before:
            fix = f"Stop rolling out that change, and try undoing it on one host. {fix}"
    return Incident(
        host=FLEET,
        cause=causes.AVAILABILITY_DROP.id,
        severity=causes.AVAILABILITY_DROP.severity,
        owner=own[0].owner if own and not (attributed and attributed.came_just_before) else Owner.HOST,
        confidence=Confidence.CONFIRMED,
        opened=outage.opened,
        closed=outage.closed if outage.confirmed_closed <= latest or not outage.calms else None,
        impacts=[replace(hit, critical=False, host=loss.host) for loss in outage.losses for hit in loss.impacts],
        summary=summary,
        evidence=evidence,
        fix=fix,
        imported=False,
        children=list(dict.fromkeys(loss.incident_id for loss in outage.losses)),
        common_cause=cause,
        codes=list(dict.fromkeys(code for child in own for code in child.codes)),
        remedy_given=max((child.remedy for child in own), key=lambda remedy: remedy.rank, default=None),
    )


def _causes(outage: CorrelatedOutage) -> Counter[str]:
    """Each host counts for the cause that hit it first."""
    first = {loss.host: loss.cause for loss in sorted(outage.losses, key=lambda loss: -loss.since)}
    return Counter(dict.fromkeys((loss.cause for loss in outage.losses), 0) | Counter(first.values()))


def _common_cause(outage: CorrelatedOutage) -> str | None:
    cause, hosts = _causes(outage).most_common(1)[0]
    return cause if hosts * 2 > len(outage.hosts) else None


def _shared_fix(children: list[Incident], cause: str | None) -> str:
    if cause is None:
        return causes.AVAILABILITY_DROP.fix
    fixes = {child.fix for child in children}
    return fixes.pop() if len(fixes) == 1 else causes.fill_fix(causes.CAUSES[cause].fix, ())
