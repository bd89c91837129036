"""Several sites side by side."""

from collections import Counter

from rich.console import RenderableType

from fleetview_core import schemas
from fleetview_core.client.multi_site import CONNECTING
from fleetview_core.format.wording import NO_VALUE
from fleetview_core.util import times
from fleetview_tui.render import common
from fleetview_tui.render.common import mark, plain

HEADINGS = ("Site", "Usable", "GPUs", "To drain", "Data age", "Problems")


def cells(site: schemas.SiteStatus) -> list[tuple[str, str]]:
    """Each with its style."""
    status = site["status"]
    if status is None:
        return [mark("unknown", site["site"]), *[(NO_VALUE, "dim")] * 4, (f"{site['error']}: {site['url']}", "bold")]
    causes = dict.fromkeys(one["cause"] for one in status["problems"] if not one["silenced"])
    problems = ["collector error"] * bool(status["collector_errors"]) + list(causes)
    figures = (status["gpus"]["available"], status["gpus"]["total"], schemas.hosts_to_drain(status))
    age = common.age(status["last_reading"], times.from_iso(status["time"]))
    return [
        mark(common.fleet_state(status), site["site"]),
        *((f"{figure:,}", "") for figure in figures),
        (age, "dim"),
        (", ".join(problems[:2]) + (f", {len(problems) - 2} more" if len(problems) > 2 else ""), ""),
    ]


def table(status: schemas.Status) -> RenderableType:
    grid = common.table(HEADINGS, ([plain(*cell) for cell in cells(site)] for site in status["sites"]))
    for column in grid.columns[1:-1]:
        column.justify = "right"
    return grid


def collector_errors(status: schemas.Status) -> list[str]:
    """Of the sites that answered. The table shows the errors of the others."""
    answers = ((site["site"], site["status"]) for site in status["sites"])
    return [f"{name}: {error}" for name, own in answers if own for error in own["collector_errors"]]


def other_sites(status: schemas.Status, here: str | None) -> str:
    """What an operator who is looking at one site should know of the others."""
    others = (site for site in status["sites"] if site["site"] != here and site["error"] != CONNECTING)
    states = Counter(common.fleet_state(site["status"]) if site["status"] else "unreachable" for site in others)
    return ", ".join(f"{states[state]} {state}" for state in ("critical", "unreachable", "unknown") if states[state])
