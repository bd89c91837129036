"""How often each Xid occurs, for the time that GPUs were watched."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl

from fleetview_analysis.availability import totals as availability
from fleetview_analysis.fleet.xid_hits import ONE_OCCURRENCE, Hit
from fleetview_analysis.model.configuration import HostConfig
from fleetview_core import schemas
from fleetview_core.catalog.causes import Severity
from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.xids import RECOVERY_ACTION_XID, XidClass, XidTable
from fleetview_core.util.times import DAY, SECOND, Micros

# A rate per 1,000 GPU-days needs this many GPU-days behind it, and more where it rests on one or two occurrences.
FEWEST_DAYS, FEWEST_OCCURRENCES, FEWEST_DAYS_FOR_A_RARITY = 1, 3, 30

Code = tuple[str, int]
_Key = tuple[str | None, str, int]


class Exposure(NamedTuple):
    """By group: the GPU-seconds watched in the period, and in the one of the same length before."""

    seconds: dict[str | None, float]
    earlier: dict[str | None, float]


def exposure(intervals: pl.DataFrame, since: Micros, until: Micros, by: schemas.XidGrouping) -> Exposure:
    periods = ((since, until), (since - (until - since), since))
    return Exposure(*(availability.observed_seconds(intervals, *one, None if by == "code" else by) for one in periods))


def summed(parts: Iterable[Exposure]) -> Exposure:
    whole = Exposure({}, {})
    for part in parts:
        for total, own in zip(whole, part, strict=True):
            total.update({name: total.get(name, 0) + seconds for name, seconds in own.items()})
    return whole


def onsets(hits: Iterable[Hit], since: Micros, table: XidTable) -> dict[Code, dict[str, Micros]]:
    """For each code that matters: when each live host first logged it in the period."""
    found: defaultdict[Code, dict[str, Micros]] = defaultdict(dict)
    for hit in sorted(hits, key=lambda hit: hit.at):
        if hit.last >= since and not hit.imported:
            found[hit.kind, hit.code].setdefault(hit.host, hit.at)
    return {
        (kind, code): began
        for (kind, code), began in found.items()
        if table.explain(EventKind(kind), code).severity != Severity.INFO
    }


def rates(
    hits: Iterable[tuple[Hit, str | None]],
    watched_for: Exposure,
    since: Micros,
    by: schemas.XidGrouping,
    table: XidTable,
    attributions: Mapping[Code, str],
) -> list[schemas.XidRate]:
    """Worst code first. Each hit comes with its group; those before `since` are to compare with."""
    seconds, earlier = {name: watched for name, watched in watched_for.seconds.items() if watched}, watched_for.earlier
    groups: defaultdict[_Key, list[Hit]] = defaultdict(list)
    before = Counter[_Key]()
    for hit, group in _without_verdicts(list(hits), table):
        if hit.last >= since:
            groups[group, hit.kind, hit.code].append(hit)
        else:
            before[group, hit.kind, hit.code] += 1
    rows = []
    for kind, code in {key[1:] for key in groups}:
        meaning = table.explain(EventKind(kind), code)
        # A driver or model on which it never occurs is half of the answer.
        names = {key[0] for key in groups if key[1:] == (kind, code)} | (seconds.keys() if by != "host" else set())
        for name in names:
            own, days = groups.get((name, kind, code), []), seconds.get(name, 0) * SECOND / DAY
            watched = sum(not hit.imported for hit in own)
            is_enough = days >= (FEWEST_DAYS_FOR_A_RARITY if 0 < watched < FEWEST_OCCURRENCES else FEWEST_DAYS)
            rows.append(
                schemas.XidRate(
                    group=name,
                    kind=kind,
                    code=code,
                    meaning=meaning.name,
                    severity=meaning.severity.value,
                    owner=meaning.owner.value,
                    occurrences=len(own),
                    lines=sum(hit.lines for hit in own),
                    gpus=len({(hit.host, hit.gpu or hit.pci) for hit in own}),
                    hosts=sorted({hit.host for hit in own}),
                    gpu_days=round(days, 3) if days else None,
                    per_1000_gpu_days=round(1000 * watched / days, 3) if is_enough and (watched or not own) else None,
                    occurrences_before=before[name, kind, code] or (0 if earlier.get(name) else None),
                    contrast=attributions.get((kind, code)),
                )
            )
    totals = Counter[tuple[str, int]]()
    for row in rows:
        totals[row["kind"], row["code"]] += row["occurrences"]

    def order(row: schemas.XidRate) -> tuple[object, ...]:
        code = row["kind"], row["code"]
        return -Severity(row["severity"]).rank, -totals[code], code, -row["occurrences"], row["group"] or ""

    return sorted(rows, key=order)


def _without_verdicts(hits: list[tuple[Hit, str | None]], table: XidTable) -> list[tuple[Hit, str | None]]:
    """Xid 154 only says what to do about the fault beside it, and can be logged for every GPU of the host."""
    faults = defaultdict(list)
    for hit, _ in hits:
        meaning = table.explain(EventKind(hit.kind), hit.code)
        if meaning.xid_class != XidClass.RECOVERY_ACTION and meaning.severity != Severity.INFO:
            faults[hit.host].append((hit.at - ONE_OCCURRENCE, hit.last + ONE_OCCURRENCE))
    return [
        (hit, group)
        for hit, group in hits
        if (hit.kind, hit.code) != (EventKind.XID, RECOVERY_ACTION_XID)
        or not any(first <= hit.at <= last for first, last in faults[hit.host])
    ]


def group_of(hit: Hit, config: HostConfig, site: str | None, by: schemas.XidGrouping) -> str | None:
    if by == "driver":
        known = [one for one in config.drivers if one.value != "none"]
        return next((one.value for one in reversed(known) if one.since <= hit.at), known[0].value if known else None)
    if by == "model":
        return next((gpu.model for gpu in config.gpus if gpu.id == hit.gpu and gpu.model), config.model)
    return {"pool": config.pool, "host": hit.host, "site": site}.get(by)
