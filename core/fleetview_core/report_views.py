"""The JSON of `report`. Every other format is made from it."""

from typing import NotRequired, TypedDict

from fleetview_core import views
from fleetview_core.drift_views import Drift


class DriftPart(TypedDict):
    # The time of the report, or the moment, that it is compared with.
    compared_with: str | None
    hosts: int
    new: list[Drift]
    fixed: list[Drift]
    still_open: list[Drift]


class AvailabilityPart(views.Availability):
    by_cause: list[views.AvailabilityGroup]
    by_host: list[views.AvailabilityGroup]
    # In a report from an archive.
    by_site: NotRequired[list[views.AvailabilityGroup]]
    drops: list[views.Incident]


class XidPart(TypedDict):
    # The share of the period in which the GPUs were being watched.
    observed: float
    by_code: list[views.XidRate]
    by_model: list[views.XidRate]
    by_driver: list[views.XidRate]
    repeat_offenders: list[views.Incident]


class Report(TypedDict):
    kind: str
    generated: str
    since: str
    until: str
    # The host list that it is limited to.
    hosts: str | None
    simulated: bool
    # In a report from an archive: the time up to which it has each site.
    sites: NotRequired[dict[str, str]]
    availability: NotRequired[AvailabilityPart]
    drift: NotRequired[DriftPart]
    xid: NotRequired[XidPart]
