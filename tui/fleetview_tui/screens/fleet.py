"""The first screen: what is broken, why, and how the whole fleet looks."""

import time
from typing import ClassVar, NamedTuple, get_args

from rich.console import Group
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.util import hostlists, times
from fleetview_core.util.times import DAY
from fleetview_tui.render import common, history
from fleetview_tui.render.common import mark
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.screens.incident import IncidentScreen
from fleetview_tui.screens.incidents import IncidentsScreen
from fleetview_tui.widgets.fleet_map import FleetMap
from fleetview_tui.widgets.pager import Page, Pager
from fleetview_tui.widgets.rows import Cell, Column, Rows, Sheet

CHART_SECONDS = 10

_COLUMNS = (
    Column("Problem"),
    Column("Hosts", most=28),
    Column("For", right=True),
    Column("Owner", optional=1),
    Column("Why"),
)


class _Content(NamedTuple):
    status: schemas.Status
    problems: dict[str, schemas.Problem]
    sheet: Sheet
    map: tuple[schemas.FleetMap, schemas.MapMetric]
    chart: Page


class FleetScreen(ActionScreen):
    crumb = "Fleet"
    DEFAULT_CSS = """
    FleetScreen Rows { min-height: 4; }
    FleetScreen #why { height: 5; }
    FleetScreen #overview { height: 10; }
    FleetScreen FleetMap { height: 6; }
    FleetScreen #chart { height: 4; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open the problem, or the host under the map's cursor"),
        Binding("v", "next_metric", "Map", tooltip="Colour the map by state, utilisation, temperature or power"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._rows, self._map = Rows(), FleetMap()
        self._why, self._chart = Pager(id="why", classes="detail", can_focus=False), Pager(id="chart", can_focus=False)
        self._metric: schemas.MapMetric = "state"
        self._content: _Content | None = None
        self._availability: tuple[object, float, schemas.Availability] | None = None

    def compose(self) -> ComposeResult:
        yield from (self._rows, self._why, Vertical(self._map, self._chart, id="overview"))

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        now, metric, (width, height) = times.from_iso(status["time"]), self._metric, self._chart.room
        problems: dict[str, schemas.Problem] = {}
        for problem in status["problems"]:
            problems[_key(problem) + " silenced" * (_key(problem) in problems)] = problem
        rows: dict[str, list[Cell]] = {key: _cells(problem, now) for key, problem in problems.items()}
        for source, hosts in status["blind_spots"].items():
            rows[source] = [mark("unknown", "blind spot"), hostlists.fold(hosts), "", "", common.blind_spot(source)]
        empty = "● Nothing is wrong." if status["hosts"]["total"] else ""
        asked, known = (at, width, status["gpus"]), self._availability
        if not known or known[0] != asked or time.monotonic() - known[1] > CHART_SECONDS:
            found = client.availability(
                since=times.to_iso(max(0, now - DAY)), until=status["time"], points=max(2, width)
            )
            known = self._availability = asked, time.monotonic(), found
        chart = self._chart.lay_out(history.usable_chart(known[2], height, status["gpus"]))
        found_map = client.fleet_map(cells=self._map.cells, metric=metric, at=at)
        return _Content(status, problems, Sheet(_COLUMNS, rows, empty), (found_map, metric), chart)

    def show(self, content: _Content) -> None:
        self._content = content
        self._rows.show(content.sheet)
        self._map.show(*content.map)
        self._chart.show(content.chart)
        self.on_rows_moved()

    def on_rows_moved(self) -> None:
        if self._content is None:
            return
        status = self._content.status
        if problem := self._problem():
            self._why.show(common.why_and_fix(problem, indent=0))
        elif status["hosts"]["total"] or status["past"]:
            self._why.show(Group(*common.caveats(status), common.coverage(status)))
        else:
            self._why.show(Group(common.how_to_add_a_host(self.dashboard.client.url), *common.caveats(status)))

    def subject(self) -> Subject | None:
        if self._map.has_focus or (problem := self._problem()) is None:
            return None
        title = f"{problem['cause']} on {hostlists.abridged(problem['hosts'], 60)}"
        targets = problem["ids"] if len(problem["ids"]) == problem["incidents"] else problem["hosts"]
        return Subject(title, problem["hosts"], targets, problem["fix"], problem["cause"])

    async def action_open(self) -> None:
        problem, blind = self._problem(), self._content.status["blind_spots"] if self._content else {}
        if self._map.has_focus and self._map.selected:
            await self.dashboard.open_host(self._map.selected)
        elif problem and problem["incidents"] == 1:
            await self.dashboard.open(IncidentScreen(problem["ids"][0], problem["cause"]))
        elif problem:
            await self.dashboard.open(IncidentsScreen(problem["cause"]))
        elif self._rows.selected in blind:
            await self.dashboard.open_host(blind[self._rows.selected or ""][0])

    def action_next_metric(self) -> None:
        metrics = get_args(schemas.MapMetric)
        self._metric = metrics[(metrics.index(self._metric) + 1) % len(metrics)]
        self.dashboard.action_refresh()

    def _problem(self) -> schemas.Problem | None:
        return self._content.problems.get(self._rows.selected or "") if self._content else None


def _key(problem: schemas.Problem) -> str:
    """The same for as long as the line is about the same thing."""
    alone = problem["incidents"] == 1 and len(problem["hosts"]) > 1
    return f"{problem['cause']} {problem['severity']} {problem['ids'][0] if alone else ''}"


def _cells(problem: schemas.Problem, now: times.Micros) -> list[Cell]:
    handling = common.handling(problem["acknowledged"], problem["silenced"])
    style = "dim" if handling else ""
    return [
        mark("silenced" if problem["silenced"] else problem["severity"], problem["cause"]),
        (hostlists.fold(problem["hosts"]), style or "bold"),
        common.age(problem["since"], now),
        (problem["owner"], "dim"),
        (f"({handling}) " * bool(handling) + common.brief(problem["summary"]), style),
    ]
