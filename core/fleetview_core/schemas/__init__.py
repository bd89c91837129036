"""The JSON that the API, `--json` and `fleetview.connect()` all give. Times are ISO 8601 in UTC."""

from typing import Any, Generic, Literal, NotRequired, TypedDict, TypeVar

GpuState = Literal["available", "unavailable", "unknown", "maintenance"]
HostState = Literal["critical", "unknown", "warning", "maintenance", "ok"]
CudaState = Literal["ok", "failed", "skipped", "inconclusive", "not checked"]
AvailabilityGrouping = Literal["pool", "host", "model", "cause", "driver", "site"]
XidGrouping = Literal["code", "model", "driver", "pool", "host", "site"]
HostOrder = Literal["worst", "name", "pool", "utilization", "temperature", "power", "seen"]
MapMetric = Literal["state", "utilization", "temperature", "power"]
ActionKind = Literal["ack", "silence", "resolve", "forget"]
Item = TypeVar("Item")


class Page(TypedDict, Generic[Item]):
    items: list[Item]
    total: int


class Subject(TypedDict):
    host: str
    gpu: str | None
    pci: str | None


class Finding(TypedDict):
    cause: str
    severity: str
    owner: str
    confidence: str
    subjects: list[Subject]
    hosts: list[str]
    gpus: list[str]
    summary: str
    evidence: list[str]
    # Its Xids and SXids, the first fault's first.
    codes: list[int]
    remedy: str
    fix: str
    verify: str


class CheckResult(TypedDict):
    """Of `check`, `doctor` and `compat`. The primary cause is first."""

    verdict: Literal["healthy", "problem", "unknown"]
    findings: list[Finding]
    notes: list[str]
    not_checked: list[str]
    next_steps: list[str]


class PlatformFit(TypedDict):
    build: str
    pool: str | None
    model: str | None
    capability: str | None
    driver: str | None
    hosts: list[str]
    result: Literal["runs", "fails", "unknown"]
    cause: str | None
    reason: str | None
    would_run: str | None


class Compatibility(CheckResult):
    groups: list[PlatformFit]


class Change(TypedDict):
    """One change, on one host or alike on several. `ts` is its first time."""

    ts: str
    hosts: list[str]
    kind: str
    key: str | None
    before: str | None
    after: str | None
    summary: str


class OperatorAction(TypedDict):
    """Something that an operator did."""

    id: str
    kind: ActionKind
    ts: str
    by: str
    comment: str
    hosts: list[str]
    incident: str | None
    gpu: str | None
    # These are of a silence.
    cause: str | None
    maintenance: bool
    until: str | None
    ended_by: str | None


class Incident(Finding):
    id: str
    state: str
    parent: str | None
    opened: str
    closed: str | None
    imported: bool
    children: list[str]
    # What happened on its hosts just before it, latest first.
    changes: list[Change]
    acknowledged: OperatorAction | None
    silenced: OperatorAction | None
    resolved: OperatorAction | None
    # Here and below, given in an answer that covers several sites.
    site: NotRequired[str]


class TimelineEntry(TypedDict):
    ts: str
    kind: str
    summary: str


class IncidentDetail(Incident):
    timeline: list[TimelineEntry]


class ActionResult(TypedDict):
    """Of an action: what was recorded, and the incidents that it concerned, as they now stand."""

    actions: list[OperatorAction]
    incidents: list[Incident]


class Event(TypedDict):
    ts: str
    last: str
    host: str
    gpu: str | None
    pci: str | None
    kind: str
    code: int | None
    count: int
    message: str
    meaning: str
    severity: str
    owner: str
    pid: int | None
    process: str | None
    source: str
    job: str | None
    user: str | None
    fix: str
    site: NotRequired[str]


class GpuCounts(TypedDict):
    total: int
    available: int
    unavailable: int
    unknown: int
    maintenance: int


class HostSummary(TypedDict):
    host: str
    pool: str | None
    state: HostState
    imported: bool
    simulated: bool
    last_seen: str | None
    stale: bool
    driver_state: str | None
    model: str | None
    driver: str | None
    silenced: bool
    gpu_counts: GpuCounts
    causes: list[str]
    # Of its open incidents: the weightiest remedy, and their Xids and SXids.
    remedy: str
    codes: list[int]
    blind_spots: list[str]
    utilization_percent: float | None
    temperature_celsius: float | None
    power_watts: float | None


class Process(TypedDict):
    pid: int
    name: NotRequired[str]
    user: NotRequired[str]
    memory_bytes: NotRequired[int]
    slurm_job: NotRequired[str]
    pod: NotRequired[str]
    container: NotRequired[str]


class GpuDetail(TypedDict):
    gpu: str
    index: int | None
    pci: str | None
    model: str | None
    serial: str | None
    state: GpuState
    causes: list[str]
    cuda: CudaState
    cuda_detail: str | None
    last_seen: str | None
    stale: bool
    metrics: dict[str, int | float]
    missing: dict[str, str]
    config: dict[str, Any]
    processes: list[Process]


class HostDetail(HostSummary):
    time: str
    gpus: list[GpuDetail]
    config: dict[str, Any]
    sources: dict[str, str]
    containers: list[dict[str, Any]]
    container_toolkit: dict[str, Any]
    environments: list[dict[str, Any]]
    incidents: list[Incident]
    silences: list[OperatorAction]


class Problem(TypedDict):
    """The open incidents of one cause and severity."""

    cause: str
    severity: str
    owner: str
    incidents: int
    # Of the first hundred.
    ids: list[str]
    # Whether all of them are.
    acknowledged: bool
    silenced: bool
    hosts: list[str]
    gpus: int
    since: str
    summary: str
    # The weightiest of theirs.
    remedy: str
    fix: str
    site: NotRequired[str]


class HostCounts(TypedDict):
    total: int
    critical: int
    unknown: int
    warning: int
    maintenance: int
    ok: int
    imported: int


class Status(TypedDict):
    time: str
    headline: str
    simulated: bool
    last_reading: str | None
    gpus: GpuCounts
    cuda_not_checked: int
    hosts: HostCounts
    problems: list[Problem]
    # The hosts whose remedy takes them out of service, and the number of hosts by remedy.
    hosts_to_drain: int
    remedies: dict[str, int]
    blind_spots: dict[str, list[str]]
    imported_incidents: int
    collector_errors: list[str]
    # Whether `time` is one that was asked for.
    past: bool
    # The caller's.
    role: str
    # Of several sites: the rest is then the sum of those that answered, with a `site` in each problem.
    sites: NotRequired[list["SiteStatus"]]


class SiteStatus(TypedDict):
    site: str
    url: str
    # One of the two is null.
    status: Status | None
    error: str | None


class ArchiveStatus(TypedDict):
    url: str
    site: str
    # The archive has the events, configuration, availability and incidents as they stood then.
    as_of: str | None
    files_waiting: int
    error: str | None


class FleetMap(TypedDict):
    """Blocks of cells, by pool and name. A block is a host, or `hosts_per_block` of them named by the worst."""

    per_gpu: bool
    hosts_per_block: int
    hosts: list[str]
    pools: list[str | None]
    # A letter for each cell: ok, warning, critical, unknown, maintenance.
    states: list[str]
    values: list[list[float | None]]


class Curve(TypedDict):
    """A value for each step; null where there was no reading."""

    own: list[float | None]
    siblings_low: list[float | None]
    siblings_high: list[float | None]


class Series(TypedDict):
    since: str
    step_seconds: float
    # Values further apart than this have readings missing between them.
    gap_seconds: float
    metrics: dict[str, Curve]
    marks: list[TimelineEntry]


class AvailabilityFigures(TypedDict):
    """In GPU-seconds. A ratio or a mean with nothing under it is null."""

    available_seconds: float
    unavailable_seconds: float
    unknown_seconds: float
    maintenance_seconds: float
    # The part of `unknown_seconds` in which nobody was listening.
    collector_down_seconds: float
    availability: float | None
    usable: float | None
    gpu_hours_lost: float
    # Each GPU's going out of service, and the same with those of one host that went together counted once.
    failures: int
    host_outages: int
    mtbf_seconds: float | None
    mttr_seconds: float | None


class AvailabilityGroup(AvailabilityFigures):
    group: str | None


class AvailabilityPoint(TypedDict):
    ts: str
    availability: float | None
    usable: float | None


class Availability(AvailabilityFigures):
    since: str
    until: str
    by: str
    # The share of the period in which the GPUs were being watched.
    observed: float
    groups: list[AvailabilityGroup]
    timeline: list[AvailabilityPoint]


class ArchivedAvailability(Availability):
    # The time up to which each site is in the archive.
    sites: dict[str, str]


class XidRate(TypedDict):
    """Of one code within one group."""

    group: str | None
    kind: str
    code: int
    meaning: str
    severity: str
    owner: str
    occurrences: int
    lines: int
    gpus: int
    hosts: list[str]
    gpu_days: float | None
    per_1000_gpu_days: float | None
    # In the period of the same length before; null if nothing was watched then.
    occurrences_before: int | None
    contrast: str | None


class Placement(TypedDict):
    host: str
    gpu: str
    pci: str | None
    index: int | None
    first_seen: str | None
    last_seen: str | None


class Comparison(TypedDict):
    metric: str
    value: float
    siblings_low: float
    siblings_high: float


class LastAnswer(TypedDict):
    time: str
    metrics: dict[str, float]


class GpuHistory(GpuDetail):
    """A GPU as it is now, with its whole past on every host."""

    time: str
    host: str
    imported: bool
    placements: list[Placement]
    # For a GPU that now gives only an error: its reading before that.
    last_answer: LastAnswer | None
    siblings: list[Comparison]
    availability: AvailabilityFigures
    incidents: list[Incident]
    events: list[Event]
    changes: list[Change]


class KeptReport(TypedDict):
    id: str
    schedule: str
    generated: str
    format: str
    bytes: int


class Imported(TypedDict):
    """How much of an import was new."""

    readings: int
    events: int
    snapshots: int


def hosts_to_drain(status: Status) -> int:
    """A collector from an earlier release does not say."""
    return status.get("hosts_to_drain", status["hosts"]["critical"])
