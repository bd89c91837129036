"""Driver events, and how often each code occurs."""

from typing import Literal, NotRequired, TypedDict

XidGrouping = Literal["code", "model", "driver", "pool", "host", "site"]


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
