"""Every host, worst first."""

from typing import ClassVar, NamedTuple, get_args

from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Listing
from fleetview_core.format.wording import NO_VALUE
from fleetview_core.util import times
from fleetview_core.util.text import counted, printable
from fleetview_tui.render import common
from fleetview_tui.render.common import mark
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.screens.base import ListScreen
from fleetview_tui.screens.diff import DiffScreen
from fleetview_tui.widgets.rows import Cell, Column, Sheet

_COLUMNS = (
    Column("Host", most=28),
    Column("State"),
    Column("Usable", right=True),
    Column("Pool", most=14, optional=3),
    Column("Model", most=24, optional=6),
    Column("Driver", optional=5),
    Column("Util", right=True, optional=1),
    Column("Temp", right=True, optional=1),
    Column("Power", right=True, optional=4),
    Column("Seen", right=True, optional=2),
    Column("Problems"),
)
_ORDERS = {"worst": "worst first", "seen": "longest silent first", "name": "by name", "pool": "by pool"}


class _Content(NamedTuple):
    hosts: Listing[schemas.HostSummary]
    sheet: Sheet
    caption: str


class HostsScreen(ListScreen, ActionScreen):
    crumb = "Hosts"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open the host"),
        Binding("s", "sort", "Sort", tooltip="Sort by the next column"),
        Binding("o", "only_problems", "Problems", tooltip="Show only the hosts with problems, or all"),
        Binding("d", "compare", "Diff", tooltip="Press on one host and then on another, to compare them"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._order: schemas.HostOrder = "worst"
        self._only_problems = False
        self._hosts: dict[str, schemas.HostSummary] = {}
        self._marked: str | None = None

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        order, problems, now = self._order, self._only_problems, times.from_iso(status["time"])
        hosts = client.hosts(filter=self.filter, sort=order, problems=problems, at=at, limit=self.limit)
        everyone = status["hosts"]["total"] + status["hosts"]["imported"]
        caption = f"{hosts.total:,} of " * (hosts.total != everyone) + counted(everyone, "host")
        caption += " have problems" * problems + f", {_ORDERS.get(order, f'highest {order} first')}"
        empty = "No host matches." if everyone else "No hosts. Screen 1 says how to add one."
        return _Content(hosts, Sheet(_COLUMNS, {host["host"]: _cells(host, now) for host in hosts}, empty), caption)

    def show(self, content: _Content) -> None:
        self._hosts = {host["host"]: host for host in content.hosts}
        self.rows.show(content.sheet)
        self.describe(content.hosts, content.caption)

    def subject(self) -> Subject | None:
        host = self._hosts.get(self.rows.selected or "")
        # An incident is acknowledged or resolved where it can be read.
        return Subject(host["host"], [host["host"]], []) if host else None

    async def action_open(self) -> None:
        if self.rows.selected:
            await self.dashboard.open_host(self.rows.selected)

    def action_sort(self) -> None:
        orders = get_args(schemas.HostOrder)
        self._order = orders[(orders.index(self._order) + 1) % len(orders)]
        self.reorder()

    def action_only_problems(self) -> None:
        self._only_problems = not self._only_problems
        self.dashboard.action_refresh()

    async def action_compare(self) -> None:
        first, host, self._marked = self._marked, self.rows.selected, None
        if first and host and first != host:
            await self.dashboard.open(DiffScreen(first, host))
        elif host and not first:
            self._marked = host
            self.notify(f"Press d on another host to compare it with {printable(host)}.", markup=False)


def _cells(host: schemas.HostSummary, now: times.Micros) -> list[Cell]:
    counts = host["gpu_counts"]
    problems: Cell = ", ".join(host["causes"]) or (", ".join(f"{spot}?" for spot in host["blind_spots"]), "dim")
    if host["silenced"] and host["state"] != "maintenance":
        problems = f"(silenced) {', '.join(host['causes'])}", "dim"
    return [
        host["host"],
        mark("recording" if host["imported"] else host["state"]),
        NO_VALUE if host["imported"] else f"{counts['available']}/{counts['total']}",
        (host["pool"] or NO_VALUE, "dim"),
        ((host["model"] or NO_VALUE).removeprefix("NVIDIA "), "dim"),
        (host["driver"] or NO_VALUE, "dim"),
        common.amount(host["utilization_percent"], "%"),
        common.amount(host["temperature_celsius"], "°C"),
        common.amount(host["power_watts"], " W"),
        common.age(host["last_seen"], now),
        problems,
    ]
