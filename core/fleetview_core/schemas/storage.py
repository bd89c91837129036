"""The collector's stored data: imports, saved reports and the archive."""

from typing import TypedDict


class Imported(TypedDict):
    """How much of an import was new."""

    readings: int
    events: int
    snapshots: int


class KeptReport(TypedDict):
    id: str
    schedule: str
    generated: str
    format: str
    bytes: int


class ArchiveStatus(TypedDict):
    url: str
    site: str
    # The archive has the events, configuration, availability and incidents as they stood then.
    as_of: str | None
    files_waiting: int
    error: str | None
