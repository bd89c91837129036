"""Finds the GPUs whose faults keep coming back."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from fleetview_analysis.fleet import xid_hits
from fleetview_analysis.fleet.xid_hits import Hit
from fleetview_analysis.model.incidents import Impact, Incident
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Confidence, Owner, Severity, Trait
from fleetview_core.model.facts import Gpu
from fleetview_core.util.text import counted
from fleetview_core.util.times import DAY, FOREVER, Micros, spelled_duration, to_iso

RETURNS_WITHIN = 30 * DAY
QUIET = 7 * DAY
FEWEST_JOBS, FEWEST_ALIKE_JOBS = 3, 5

_SHARED_PART_FIX = (
    "Resets have not fixed it, and it hits several GPUs at once: drain the host, and have its baseboard, risers and "
    "power checked. `fleetview gpu UUID` prints each card's history for the vendor."
)
_ACROSS_JOBS_FIX = (
    "Unrelated jobs seldom share a bug on one GPU alone. When it is idle, run `fleetview check --active` and the "
    "vendor's diagnostics on it; if the Xid goes on after a reset, have it replaced."
)


@dataclass
class Record:
    """One host's past, live or imported."""

    host: str
    imported: bool
    gpus: Mapping[str, Gpu]
    # The time of its newest data.
    latest: Micros
    # Its own incidents, oldest first, less those that were part of a correlated outage or began in maintenance.
    incidents: list[Incident] = field(default_factory=list)
    # Its applications' Xids, oldest first, less those of jobs that raised the same on other hosts.
    hits: list[Hit] = field(default_factory=list)
    # By GPU (None for all): when it was reset, or its host rebooted.
    resets: Mapping[str | None, list[Micros]] = field(default_factory=dict)
    # When each card that has gone left.
    removed: Mapping[str, Micros] = field(default_factory=dict)

    def closing(self, gpus: list[str], since: Micros, last: Micros) -> Micros | None:
        closed = min(last + QUIET, max(since, *(self.removed.get(gpu, FOREVER) for gpu in gpus)))
        return closed if closed <= self.latest else None

    def name(self, gpu: str) -> str:
        return self.gpus.get(gpu, Gpu(gpu)).name


def find(record: Record) -> list[Incident]:
    return [*_returning(record), *_across_jobs(record)]


def has_repeats(incidents: list[Incident]) -> bool:
    breaking = [one.cause for one in incidents if Trait.BREAKS_GPU in causes.CAUSES[one.cause].traits]
    return len(set(breaking)) < len(breaking)


def _returning(record: Record) -> Iterator[Incident]:
    by_card: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for number, incident in enumerate(record.incidents):
        if Trait.BREAKS_GPU in causes.CAUSES[incident.cause].traits:
            for gpu in {impact.gpu for impact in incident.impacts if impact.critical and impact.gpu}:
                by_card[gpu, incident.cause].append(number)
    # GPUs that fail in the very same incidents are one recurring fault.
    chains: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for (gpu, _), numbers in sorted(by_card.items()):
        chain: list[int] = []
        for earlier, later in pairwise(numbers):
            before, after = record.incidents[earlier], record.incidents[later]
            if chain and after.opened - (before.closed or FOREVER) > QUIET:
                chains[tuple(chain)].append(gpu)
                chain = []
            if chain or _came_back(record, gpu, before, after):
                chain = [*(chain or [earlier]), later]
        if chain:
            chains[tuple(chain)].append(gpu)
    for members, gpus in chains.items():
        yield _recurring_fault(record, [record.incidents[number] for number in members], gpus)


def _came_back(record: Record, gpu: str, before: Incident, after: Incident) -> bool:
    if before.closed is None or not 0 <= after.opened - before.closed <= RETURNS_WITHIN:
        return False
    resets = [*record.resets.get(None, []), *record.resets.get(gpu, [])]
    # A lost GPU cannot come back without one.
    return before.cause == causes.GPU_LOST.id or any(before.opened < at <= after.opened for at in resets)


def _recurring_fault(record: Record, chain: list[Incident], gpus: list[str]) -> Incident:
    opened, last = chain[1].opened, chain[-1]
    closed = record.closing(gpus, last.opened, last.closed or FOREVER)
    which = record.name(gpus[0]) if len(gpus) == 1 else f"{len(gpus)} GPUs"
    period = spelled_duration(last.opened - chain[0].opened)
    summary = f"{last.cause} came back after a reset or reboot; {len(chain)} times in {period}"
    fix = causes.REPEAT_OFFENDER.fix if len(gpus) == 1 else _SHARED_PART_FIX
    evidence = [f"{to_iso(one.opened)[:19]}Z {one.summary}" for one in chain[-10:]]
    evidence += [f"Serial number {card.serial}" for gpu in gpus if (card := record.gpus.get(gpu)) and card.serial]
    addresses = {impact.gpu: impact.pci for impact in last.impacts}
    return Incident(
        host=record.host,
        cause=causes.REPEAT_OFFENDER.id,
        severity=Severity.CRITICAL,
        owner=Owner.HARDWARE,
        confidence=Confidence.CONFIRMED if len(chain) > 2 else Confidence.LIKELY,
        opened=opened,
        closed=closed,
        impacts=[Impact(gpu, addresses.get(gpu), opened, closed, critical=False) for gpu in gpus],
        summary=f"{which}: {summary}",
        bare_summary=summary,
        evidence=evidence,
        fix=causes.fill_fix(fix, gpus),
        fix_template=fix,
        imported=record.imported,
        topic=last.cause,
        codes=last.codes,
        last_evidence=last.opened,
    )


def _across_jobs(record: Record) -> Iterator[Incident]:
    reach: defaultdict[tuple[int, str | None], set[str | None]] = defaultdict(set)
    for hit in record.hits:
        reach[hit.code, hit.culprit].add(hit.gpu)
    by_card = defaultdict(list)
    for hit in record.hits:
        # A job that does the same on another GPU has a bug.
        if hit.gpu and hit.culprit and len(reach[hit.code, hit.culprit]) == 1:
            by_card[hit.gpu, hit.code].append(hit)
    for (gpu, code), hits in by_card.items():
        for run in xid_hits.runs(hits, QUIET):
            if (known_at := _shown_unrelated(run)) is not None:
                yield _blamed(record, gpu, code, run, known_at)


def _shown_unrelated(hits: list[Hit]) -> Micros | None:
    """One user who submits one program again and again is debugging it. In containers everyone is root."""
    jobs, programs, anonymous = set(), set(), True
    for hit in hits:
        jobs.add(hit.culprit)
        programs.add((hit.user, hit.process))
        anonymous &= hit.user in (None, "root")
        if (len(programs) > 1 and len(jobs) >= FEWEST_JOBS) or (anonymous and len(jobs) >= FEWEST_ALIKE_JOBS):
            return hit.at
    return None


def _blamed(record: Record, gpu: str, code: int, hits: list[Hit], opened: Micros) -> Incident:
    closed, by_job = record.closing([gpu], opened, hits[-1].last), {hit.culprit: hit for hit in hits}
    jobs = counted(len(by_job), "different job")
    summary = f"Xid {code} in {jobs}, and in none of them on another GPU, which points at the hardware"
    return Incident(
        host=record.host,
        cause=causes.REPEAT_OFFENDER.id,
        severity=Severity.WARNING,
        owner=Owner.HARDWARE,
        confidence=Confidence.LIKELY,
        opened=opened,
        closed=closed,
        impacts=[Impact(gpu, hits[-1].pci, opened, closed, critical=False)],
        summary=f"{record.name(gpu)}: {summary}",
        bare_summary=summary,
        evidence=[f"{to_iso(hit.at)[:19]}Z Xid {code} in {hit.described}" for hit in list(by_job.values())[-10:]],
        fix=_ACROSS_JOBS_FIX,
        imported=record.imported,
        topic=f"Xid {code}",
        codes=[code],
        last_evidence=hits[-1].last,
    )
