"""How much of the time GPUs could be used."""

from typing import Literal, TypedDict

AvailabilityGrouping = Literal["pool", "host", "model", "cause", "driver", "site"]


class AvailabilityFigures(TypedDict):
    """In GPU-seconds. A ratio or a mean with nothing under it is null."""

    available_seconds: float
    unavailable_seconds: float
    unknown_seconds: float
    maintenance_seconds: float
    # The part of `unknown_seconds` in which the collector was not running.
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
