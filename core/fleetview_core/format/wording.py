"""How figures read, in the terminal and in reports alike."""

import math

from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.text import counted

NO_VALUE = "-"


def percent(share: float | None) -> str:
    """Rounded down, so that only a perfect record reads 100%."""
    if share is None:
        return NO_VALUE
    return "100%" if share == 1 else f"{math.floor(share * 100_000 + 1e-6) / 1000:.3f}%"


def hours(seconds: float) -> str:
    amount = seconds / 3600
    return "0" if not seconds else "<0.1" if amount < 0.05 else f"{amount:,.{1 if amount < 100 else 0}f}"


def duration(seconds: float | None) -> str:
    return NO_VALUE if seconds is None else times.format_duration(round(seconds * times.SECOND))


def rate(value: float | None) -> str:
    return NO_VALUE if value is None else f"{value:,.{2 if 0 < value < 10 else 0}f}"


def code_name(kind: str, code: int | None) -> str:
    return {"xid": f"Xid {code}", "sxid": f"SXid {code}"}.get(kind, kind)


def availability_table(by: str, groups: list[schemas.AvailabilityGroup]) -> list[list[str]]:
    """The headings, then a row for each group."""
    rows = [[by.capitalize(), "Available", "Lost GPU-h", "Unseen GPU-h", "Outages", "MTBF", "MTTR"]] + [
        [
            group["group"] or "(none)",
            percent(group["availability"]),
            hours(group["unavailable_seconds"]),
            hours(group["unknown_seconds"]),
            f"{group.get('host_outages', group['failures']):,}",
            duration(group["mtbf_seconds"]),
            duration(group["mttr_seconds"]),
        ]
        for group in groups
    ]
    if by != "cause":
        return rows
    return [[cell for column, cell in enumerate(row) if column not in (1, 5)] for row in rows]


def outages(figures: schemas.AvailabilityFigures) -> str:
    """One bad driver takes out all of a host's GPUs, and that is one outage."""
    count, gpus = figures.get("host_outages", figures["failures"]), figures["failures"]
    return counted(count, "outage") + (f", which hit {counted(gpus, 'GPU')}" if gpus != count else "")


def was_observed(found: schemas.Availability) -> bool:
    return bool(found["available_seconds"] or found["unavailable_seconds"] or found["maintenance_seconds"])


def nothing_found(said: str, found: schemas.Availability) -> str:
    """`said` is the answer where someone was looking."""
    return f"{said} {observed(found)}" if was_observed(found) else f"No data. {observed(found)}"


def observed(found: schemas.Availability) -> str:
    """For any answer about a period: finding nothing means little if nobody was looking."""
    length = times.format_duration(times.from_iso(found["until"]) - times.from_iso(found["since"]))
    if not was_observed(found):
        return "No live host was observed in this period."
    # A collector from an earlier release does not say.
    share = found.get("observed", found["usable"] or 0)
    return f"The GPUs were observed for {share_observed(share)} of this period of {length}."


def share_observed(share: float) -> str:
    return "none" if not share else "under 1%" if share < 0.01 else f"{math.floor(share * 100 + 0.05)}%"


def availability_notes(figures: schemas.AvailabilityFigures) -> list[str]:
    notes = []
    if figures["unknown_seconds"]:
        note = f"{hours(figures['unknown_seconds'])} GPU-hours were not observed"
        if figures["collector_down_seconds"]:
            note += f", {hours(figures['collector_down_seconds'])} of them while the collector was not listening"
        notes.append(f"{note}. With all of those counted as lost, {percent(figures['usable'])} was usable.")
    if figures["maintenance_seconds"]:
        notes.append(f"{hours(figures['maintenance_seconds'])} GPU-hours of maintenance are left out.")
    return notes


def xid_table(by: str, rates: list[schemas.XidRate]) -> list[list[str]]:
    """The headings, then a row for each code and group."""
    return [["Code", "Meaning" if by == "code" else by.capitalize(), "Times", "Before", "GPUs", "Per 1k GPU-days"]] + [
        [
            code_name(row["kind"], row["code"]),
            row["meaning"] if by == "code" else row["group"] or "(none)",
            f"{row['occurrences']:,}",
            NO_VALUE if row["occurrences_before"] is None else f"{row['occurrences_before']:,}",
            f"{row['gpus']:,}",
            rate(row["per_1000_gpu_days"]),
        ]
        for row in rates
    ]


def xid_notes(rates: list[schemas.XidRate]) -> list[str]:
    notes = (f"{code_name(row['kind'], row['code'])}: {row['contrast']}." for row in rates if row["contrast"])
    brief = any(row["gpu_days"] and row["occurrences"] and row["per_1000_gpu_days"] is None for row in rates)
    return list(dict.fromkeys(notes)) + ["A rate is left out where too little was observed to give one."] * brief
