"""Groups runs of driver events into rows that a person can read."""

from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.times import MINUTE

# Lines further apart than this get rows of their own.
_UNRELATED = 5 * MINUTE


def grouped(events: list[schemas.Event]) -> list[list[schemas.Event]]:
    """Rows, oldest first. Harmless and application events share a row across hosts. A fault has a row for each GPU."""
    rows: list[list[schemas.Event]] = []
    latest: dict[object, list[schemas.Event]] = {}
    for event in events:
        is_shared = event["severity"] == "info" or event["owner"] == "application"
        key = (event["kind"], event["code"], event["severity"], None if is_shared else (event["host"], event["pci"]))
        row = latest.get(key)
        if row is None or times.from_iso(event["ts"]) - times.from_iso(row[-1]["last"]) > _UNRELATED:
            row = latest[key] = []
            rows.append(row)
        row.append(event)
    return rows
