"""Writes the pages of docs/ that restate a catalogue. With --check, fails if one is out of date."""

import sys
from collections import defaultdict
from pathlib import Path

from fleetview_core.catalog.causes import CAUSES, Remedy
from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.catalog.xids import SXIDS, XIDS
from fleetview_core.util import hostlists

DOCS = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by `make docs`. Edit the catalogue in core/fleetview_core instead. -->"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def causes():
    sections = [
        f"## `{cause.id}`\n\n{cause.title}. Owner: {cause.owner}. Usually {cause.severity}, "
        f"with the remedy `{cause.remedy.at(cause.severity)}`.\n\n"
        f"**Fix.** {cause.fix.replace('{gpus}', 'GPU')}\n\n**Verify.** {cause.verify}\n\n**Clears.** {cause.clears}"
        for cause in CAUSES.values()
    ]
    intro = (
        "Critical means that a GPU cannot be trusted with a job. [Incidents](../guides/incidents.md) gives the rules."
    )
    remedies = table(
        ("Remedy", "Counts as a host to drain", "Means"),
        [(f"`{one}`", "yes" if one.drains else "no", one.fix.replace("{gpus}", "GPU")) for one in Remedy],
    )
    about = (
        "Each incident has a *remedy*: one word for the work that it calls for. The evidence can make it differ from "
        "its cause's usual one. A host's remedy is the last in this table that any of its open incidents has."
    )
    return "\n\n".join(["# Causes", NOTICE, intro, about, remedies, *sections])


def metrics():
    rows = [
        (
            f"`{metric.wire_name}`",
            "`{}={}`".format(*metric.selector) + (" (default)" if metric.default else "") if metric.selector else "",
            f"`{metric.unit.wire}`",
            f"`{metric.column}`",
            metric.label,
        )
        for metric in GPU_METRICS
    ]
    intro = (
        "Values are stored in NVML's integer units: percent, bytes, milliwatts, millijoules, degrees and megahertz. "
        "A `_percent` column travels as a fraction. NULL means no value; `fleetview host NAME --json` says why."
    )
    headings = ("OTLP name", "Attribute", "Unit", "Column in `samples`", "Meaning")
    return "\n\n".join(["# Metrics", NOTICE, intro, table(headings, rows)])


def codes():
    def grouped(meanings):
        numbers = defaultdict(list)
        for code, meaning in sorted(meanings.items()):
            numbers[meaning].append(f"x{code}")
        rows = [
            (hostlists.fold(found).strip("x[]").replace(",", ", "), m.name, m.xid_class, m.cause, m.severity, m.action)
            for m, found in numbers.items()
        ]
        return table(("Code", "Meaning", "Class", "Cause", "Severity", "Action"), rows)

    intro = (
        "An `info` code is listed by `fleetview events` and opens no incident. A code that is not here opens a "
        "warning. For NVLink and NVSwitch codes, the line's own `Fatal` or `Nonfatal` decides the severity. "
        "[Settings](settings.md) can override any row."
    )
    return "\n\n".join(["# Xid and SXid codes", NOTICE, intro, "## Xid", grouped(XIDS), "## SXid", grouped(SXIDS)])


def main():
    for name, page in (("causes.md", causes()), ("metrics.md", metrics()), ("xids.md", codes())):
        if "--check" not in sys.argv:
            (DOCS / name).write_text(page + "\n")
        elif (DOCS / name).read_text() != page + "\n":
            sys.exit(f"docs/{name} is out of date: run `make docs`.")


if __name__ == "__main__":
    main()
