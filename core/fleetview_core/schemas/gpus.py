"""One GPU: its present state, its history and its charts."""

from typing import Any, Literal, NotRequired, TypedDict

from fleetview_core.schemas.availability import AvailabilityFigures
from fleetview_core.schemas.common import Change, TimelineEntry
from fleetview_core.schemas.events import Event
from fleetview_core.schemas.incidents import Incident

GpuState = Literal["available", "unavailable", "unknown", "maintenance"]
CudaState = Literal["ok", "failed", "skipped", "inconclusive", "not checked"]


class GpuCounts(TypedDict):
    total: int
    available: int
    unavailable: int
    unknown: int
    maintenance: int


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
