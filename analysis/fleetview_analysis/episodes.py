"""An incident as analysis sees it: what happened, to which GPUs, from when to when, and the fix."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from fleetview_analysis.event_rules import UNNAMED_GPU
from fleetview_analysis.faults import Fault, Role
from fleetview_analysis.folding import Group
from fleetview_analysis.history import History
from fleetview_core import causes, pci, views
from fleetview_core.causes import Action, Confidence, Owner, Severity
from fleetview_core.text import counted
from fleetview_core.times import Micros

MAX_EVIDENCE_LINES = 20


class Impact(Struct, frozen=True):
    """One GPU's part in an incident. `gpu` is None for a host with no GPU to name."""

    gpu: str | None
    pci: str | None
    since: Micros
    until: Micros | None
    # Whether it takes the GPU out of service.
    critical: bool
    # Given in an incident of several hosts.
    host: str | None = None


# The `host` of an incident that spans several.
FLEET = ""


class Episode(Struct):
    host: str
    cause: str
    severity: Severity
    owner: Owner
    confidence: Confidence
    opened: Micros
    closed: Micros | None
    impacts: list[Impact]
    summary: str
    evidence: list[str]
    fix: str
    # Found in files, so it says nothing about the host as it is now.
    imported: bool
    # Tells incidents of one cause on the same GPUs apart: an Xid, a counter, a configuration key.
    topic: str = ""
    # The ids of the incidents that hang under it.
    children: list[str] = []
    # The cause of those among them that it speaks for.
    common_cause: str | None = None
    # The time of the latest thing that keeps it open, where an operator's later word may close it.
    last_evidence: Micros | None = None
    codes: list[int] = []
    # Where it differs from the cause's own.
    remedy_given: Action | None = None
    # Whether nothing but the driver's log keeps it open, so that an operator's word can close it.
    only_logged: bool = False

    @property
    def remedy(self) -> Action:
        return (self.remedy_given or causes.CAUSES[self.cause].remedy).at(self.severity)

    @property
    def hosts(self) -> list[str]:
        """Every host that it has touched."""
        return [self.host] if self.host else sorted({impact.host for impact in self.impacts if impact.host})

    @property
    def present_impacts(self) -> list[Impact]:
        """While it is open, those not yet over."""
        return [impact for impact in self.impacts if self.closed is not None or impact.until is None]

    @property
    def present_hosts(self) -> list[str]:
        return sorted({impact.host or self.host for impact in self.present_impacts}) or self.hosts

    def ended(self, at: Micros) -> "Episode":
        at = max(at, self.opened)
        impacts = [replace(impact, until=min(impact.until or at, at)) for impact in self.impacts]
        return replace(self, closed=min(self.closed or at, at), impacts=impacts)

    def as_of(self, at: Micros) -> "Episode":
        """Its words stay those of its whole course."""
        impacts = [
            replace(i, until=i.until if i.until and i.until <= at else None) for i in self.impacts if i.since <= at
        ]
        closed = self.closed if self.closed and self.closed <= at else None
        return replace(self, closed=closed, impacts=impacts or self.impacts)

    def finding(self) -> views.Finding:
        places = dict.fromkeys((hit.host or self.host, hit.gpu, hit.pci) for hit in self.present_impacts)
        return views.Finding(
            cause=self.cause,
            severity=self.severity.value,
            owner=self.owner.value,
            confidence=self.confidence.value,
            subjects=[views.Subject(host=host, gpu=gpu, pci=address) for host, gpu, address in places],
            hosts=self.present_hosts,
            gpus=list(dict.fromkeys(gpu for _, gpu, _ in places if gpu)),
            summary=self.summary,
            evidence=self.evidence,
            codes=self.codes,
            remedy=self.remedy.value,
            fix=self.fix,
            verify=causes.CAUSES[self.cause].verify,
        )


def describe(group: Group, history: History, expected: Callable[[Fault], list[str]]) -> Episode:
    """An open incident is described by what is still wrong; a closed one by its worst."""
    still_open = [fault for fault in group.faults if fault.closed is None]
    present = still_open or group.faults
    severity = max((fault.severity for fault in present), key=lambda severity: severity.rank)
    named = [fault for fault in present if fault.cause == group.first.cause and fault.role != Role.VERDICT] or [
        group.first
    ]
    explained = (Action.INSPECT, Action.REPAIR_HOST)
    lead = max(named, key=lambda one: (one.severity.rank, one.action == Action.REPLACE, one.action in explained))
    confidences, advice = list(Confidence), _advice(lead, present)
    return Episode(
        host=history.host,
        cause=group.first.cause.id,
        severity=severity,
        owner=lead.owner,
        confidence=min((fault.confidence for fault in named), key=confidences.index),
        opened=min(fault.opened for fault in group.faults),
        closed=None if still_open else max(fault.end for fault in group.faults),
        impacts=list(dict.fromkeys(impact for fault in group.faults for impact in _impacts(fault, history, expected))),
        summary=_summary(lead, named, present, history),
        evidence=_evidence(group, history),
        fix=_fix(advice, present),
        imported=history.imported,
        codes=list(dict.fromkeys(code for fault in (*group.faults, *group.fallout) for code in fault.codes)),
        remedy_given=advice.action or advice.cause.remedy,
        only_logged=all(fault.repeated for fault in still_open),
    )


def _impacts(fault: Fault, history: History, expected: Callable[[Fault], list[str]]) -> list[Impact]:
    critical = fault.severity == Severity.CRITICAL and fault.owner in (Owner.HOST, Owner.HARDWARE)
    gpus = [fault.gpu] if fault.gpu else expected(fault) if critical and not fault.about else []
    impacts = [
        Impact(gpu, history.gpu(gpu).pci or _logged_address(gpu, history), fault.opened, fault.closed, critical)
        for gpu in gpus
        if gpu != UNNAMED_GPU
    ]
    return impacts or [Impact(None, None, fault.opened, fault.closed, critical)]


def _logged_address(gpu: str, history: History) -> str | None:
    return pci.normalise(gpu) or next((event.pci for event in history.events if event.gpu == gpu and event.pci), None)


def _summary(lead: Fault, named: list[Fault], present: list[Fault], history: History) -> str:
    gpus = [history.gpu(gpu) for gpu in dict.fromkeys(fault.gpu for fault in named) if gpu and gpu != UNNAMED_GPU]
    what = lead.summary
    verdict = next((fault for fault in reversed(present) if fault.role == Role.VERDICT and fault is not lead), None)
    if verdict and lead.role != Role.VERDICT:
        what += f"; {verdict.summary}"
    if lead.about:
        others = len({fault.about for fault in named}) - 1
        return what[0].upper() + what[1:] + (f" (and {others} more)" if others else "")
    if len(gpus) > 1:
        indexes = sorted(gpu.index for gpu in gpus if gpu.index is not None)
        which = f"GPUs {', '.join(map(str, indexes))}" if len(indexes) == len(gpus) <= 4 else f"{len(gpus)} GPUs"
        return f"{which}: {what}"
    return f"{gpus[0].name}: {what}" if gpus else what[0].upper() + what[1:]


def _evidence(group: Group, history: History) -> list[str]:
    faults = sorted([*group.faults, *group.fallout], key=lambda fault: (fault is not group.first, fault.opened))
    several = len({fault.gpu for fault in faults}) > 1
    lines = list(
        dict.fromkeys(
            f"{history.gpu(fault.gpu).name}: {line}"
            if several and fault.gpu and not (fault.repeated or fault.about)
            else line
            for fault in faults
            for line in fault.evidence
        )
    )
    if group.returns:
        lines.insert(0, f"It is flapping: it cleared and came back {counted(group.returns, 'time')}")
    if len(lines) > MAX_EVIDENCE_LINES:
        lines[MAX_EVIDENCE_LINES - 1 :] = [f"... and {len(lines) - MAX_EVIDENCE_LINES + 1:,} more"]
    return lines


def _advice(lead: Fault, present: list[Fault]) -> Fault:
    """The driver's verdict outranks the table, but neither a reset nor a reboot mends broken hardware."""
    if lead.cause == causes.GPU_LOST:
        return lead
    verdicts = [fault for fault in present if fault.role == Role.VERDICT]
    beyond_repair = [fault for fault in present if fault.action in (Action.REPLACE, Action.INSPECT)]
    # A warning's milder advice must not stand for a critical fault that has only its cause's.
    worst = max(fault.severity.rank for fault in present)
    verdicts, gravest = ([one for one in some if one.severity.rank == worst] for some in (verdicts, [lead, *present]))
    return max(beyond_repair or verdicts or gravest, key=lambda fault: fault.action.rank if fault.action else -1)


def _fix(advice: Fault, present: list[Fault]) -> str:
    text = advice.fix or (advice.action.fix if advice.action else advice.cause.fix)
    gpus = dict.fromkeys(fault.gpu for fault in present if fault.gpu and fault.gpu != UNNAMED_GPU)
    return text.replace(" -i {gpus}", f" -i {','.join(gpus)}" if gpus else "")
