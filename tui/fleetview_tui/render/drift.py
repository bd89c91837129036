"""Drift and differences as Rich text."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fleetview_core.schemas import drift as drift_schemas
from fleetview_core.schemas.drift import Difference, Drift, DriftGroup, Risk
from fleetview_core.util import hostlists
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render import common
from fleetview_tui.render.common import labelled, marked, plain

GROUPINGS = ("pool", "model", "host", "key", "kind", "risk", "site")

_RISK_STYLES: dict[Risk, str] = {"high": "bold yellow", "medium": "yellow", "low": "dim"}
_MAX_SIDES = 8
_LONG_VALUE = 60


def headline(rows: list[Drift], hosts: int, lowest: Risk = "low") -> Text:
    """`hosts` is how many hosts were checked, for risks from `lowest` up."""
    drift = [row for row in rows if drift_schemas.is_drift(row)]
    above = "" if lowest == "low" else f" of {lowest} risk or above"
    if not drift:
        return marked("ok", f"No drift{above} on {counted(hosts, 'host')}")
    rollouts = len(drift_schemas.lines(row for row in drift if row["kind"] == "rollout"))
    drifting = {row["host"] for row in drift if row["kind"] != "rollout"}
    parts = [f"Drift on {len(drifting):,} of {counted(hosts, 'host')}"] if drifting else []
    parts += [f"{counted(rollouts, 'rollout')} under way"] if rollouts else []
    return marked("warning" if drifting else "info", "; ".join(parts))


def drift(rows: list[Drift], now: Micros, group_by: str | None = None) -> list[RenderableType]:
    """One block for each line, under a heading for each group."""
    if group_by is None:
        return [line(one, now) for one in drift_schemas.lines(rows)]
    groups = defaultdict(list)
    for row in rows:
        groups[dict(row).get(group_by)].append(row)
    parts: list[RenderableType] = []
    for name, found in groups.items():
        parts.append(plain(f"No {group_by}" if name is None else f"{group_by.capitalize()} {name}", "bold underline"))
        parts += drift(found, now)
    return parts


def line(found: DriftGroup, now: Micros) -> RenderableType:
    lead, kind = found.lead, found.lead["kind"]
    where = ", ".join(filter(None, [lead["pool"] and f"pool {lead['pool']}", lead["model"]]))
    if kind == "rollout":
        # A rollout needs no action, so only its progress and the remaining hosts are shown.
        title = Text.assemble(marked("info", "rollout"), "  ", plain(lead["summary"], "bold"))
        return Group(title, labelled([("Remaining", plain(f"{hostlists.abridged(found.hosts)}  {where}", "dim"))]))
    title = Text.assemble(
        marked("info", "changed") if kind == "change" else marked("warning", lead["risk"]),
        "  ",
        plain(hostlists.abridged(found.hosts), "bold"),
        plain(f"  {where}", "dim"),
    )
    rows: list[tuple[str, RenderableType]] = [("Pending" if kind == "pending" else "What", plain(lead["summary"]))]
    if kind == "split":
        sides = sorted(found.sides.items(), key=lambda side: -len(side[1]))
        shown = _without_shared_words([value for value, _ in sides])
        rows += [
            ("", plain(f"{value} on {hostlists.abridged(hosts)}"))
            for value, (_, hosts) in zip(shown, sides[:_MAX_SIDES], strict=False)
        ]
        rows += [("", plain(f"and {len(sides) - _MAX_SIDES:,} more values"))] if len(sides) > _MAX_SIDES else []
    if found.also:
        rows.append(("Also differs", plain(", ".join(found.also))))
    first_seen = " when first seen" if lead["previous"] is None and kind not in ("pending", "change") else ""
    rows.append(("Since", plain(common.since(found.since, now) + ("," + first_seen if first_seen else ""))))
    rows += [("Fix", plain(lead["fix"]))] if lead["fix"] else []
    return Group(title, labelled(rows))


def differences(found: list[Difference], names: tuple[str, str], now: Micros, dated: bool) -> list[RenderableType]:
    """A key that only one side reports is not counted as a difference, and is listed last."""
    known = [one for one in found if one["a"] is not None and one["b"] is not None]
    grid = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    for position, heading in enumerate(("Risk", "Key", *names, *(["Changed"] if dated else []))):
        grid.add_column(plain(heading), no_wrap=position == 0, overflow="fold")
    for one in known:
        values = _without_shared_words([one["a"] or "", one["b"] or ""])
        when = [plain(f"{common.age(one['since'], now)} ago")] if dated else []
        grid.add_row(plain(one["risk"], _RISK_STYLES[one["risk"]]), plain(one["key"]), *map(plain, values), *when)
    parts: list[RenderableType] = [grid if known else Text("No differences.")]
    for name, side in zip(names, ("a", "b"), strict=True):
        if unknown := [one["key"] for one in found if dict(one)[side] is None]:
            parts.append(plain(f"Not reported by {name}: {', '.join(unknown)}", "dim"))
    return parts


def _without_shared_words(values: list[str]) -> list[str]:
    """Long values, such as kernel command lines, are cut down to where they differ."""
    if len(values) < 2 or max(map(len, values)) < _LONG_VALUE:
        return values
    shared = set.intersection(*(set(value.split()) for value in values))
    rests = [[word for word in value.split() if word not in shared] for value in values]
    return [" ".join(["...", *rest]) for rest in rests] if shared and any(rests) else values
