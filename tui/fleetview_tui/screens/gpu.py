"""One GPU's charts, against its siblings."""

from typing import ClassVar, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.client.collector import Client
from fleetview_core.model.facts import is_real_uuid
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR, MINUTE, SECOND, Micros
from fleetview_tui.render import common, history, hosts
from fleetview_tui.render.chart import Chart, Line
from fleetview_tui.render.common import mark, marked, plain
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.widgets import theme
from fleetview_tui.widgets.pager import Page, Pager

PERIODS = (15 * MINUTE, HOUR, 6 * HOUR, DAY, 7 * DAY, 30 * DAY)

# Each with the least range that its chart shows. A small terminal gets the first four.
_CHARTED = {
    "utilization_percent": 20,
    "power_watts": 50,
    "temperature_celsius": 10,
    "sm_clock_mhz": 200,
    "memory_used_bytes": 4,
    "memory_temperature_celsius": 10,
}
_BY_COLUMN = {metric.column: metric for metric in GPU_METRICS}
_PAUSE_FOR_LONG_PERIODS = 30 * SECOND


class _Content(NamedTuple):
    label: str
    page: Page


class GpuScreen(BaseScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "record", "History", tooltip="The card's whole record, on every host"),
        Binding("minus", "zoom(1)", "Longer", key_display="-", tooltip="A longer period, up to 30 days"),
        Binding(
            "plus,equals_sign", "zoom(-1)", "Shorter", key_display="+", tooltip="A shorter one, down to 15 minutes"
        ),
        Binding("right,l", "sibling(1)", "Next GPU", key_display="→", tooltip="The host's next GPU; ← the one before"),
        Binding("left,h", "sibling(-1)"),
    ]

    def __init__(self, host: str, gpus: list[schemas.GpuDetail], position: int) -> None:
        super().__init__()
        self._host, self._gpus, self._position, self._period = host, gpus, position, 0
        self.crumb = f"GPU {hosts.gpu_label(gpus[position])}"
        self._pager = Pager()
        self._kept: tuple[object, Micros, schemas.Series] | None = None

    def compose(self) -> ComposeResult:
        yield self._pager

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        gpu, period, now = self._gpus[self._position], PERIODS[self._period], times.from_iso(status["time"])
        host, (width, height) = client.host(self._host, at=at), self._pager.room
        gpu = next((one for one in host["gpus"] if one["gpu"] == gpu["gpu"]), gpu)
        # A recording has no present, so its charts end where it does.
        until = times.from_iso(gpu["last_seen"]) if host["imported"] and gpu["last_seen"] else now
        columns = list(_CHARTED)[: 6 if width >= theme.WIDE - 2 and height >= 30 else 4]
        asked, kept = (gpu["gpu"], period, at, width, columns), self._kept
        if not kept or kept[0] != asked or now - kept[1] > min(period // 300, _PAUSE_FOR_LONG_PERIODS):
            since, points = times.to_iso(max(0, until - period)), max(2, width - 14)
            found = client.series(
                self._host, gpu["gpu"], since=since, until=times.to_iso(until), points=points, metrics=columns
            )
            kept = self._kept = asked, now, found
        page = _page(gpu, host["imported"], kept[2], period, now, height)
        return _Content(f"GPU {hosts.gpu_label(gpu)}", self._pager.lay_out(page))

    def show(self, content: _Content) -> None:
        self.crumb = content.label
        self._pager.show(content.page)

    def action_zoom(self, steps: int) -> None:
        self._period = max(0, min(self._period + steps, len(PERIODS) - 1))
        self.dashboard.action_refresh()

    def action_sibling(self, steps: int) -> None:
        self._position = (self._position + steps) % len(self._gpus)
        self.dashboard.action_refresh()

    async def action_record(self) -> None:
        gpu = self._gpus[self._position]
        slot = gpu["pci"] or gpu["index"]
        await self.dashboard.open(
            GpuHistoryScreen(gpu["gpu"] if slot is None or is_real_uuid(gpu["gpu"]) else f"{self._host}:{slot}")
        )


class GpuHistoryScreen(BaseScreen):
    crumb = "Whole record"

    def __init__(self, name: str) -> None:
        super().__init__()
        self._card, self._pager = name, Pager()

    def compose(self) -> ComposeResult:
        yield self._pager

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> Page:
        return self._pager.lay_out(history.card(client.gpu(self._card), everything=False))

    def show(self, content: Page) -> None:
        self._pager.show(content)


def _page(
    gpu: schemas.GpuDetail, imported: bool, series: schemas.Series, period: Micros, now: Micros, height: int
) -> Group:
    title = Text.assemble(
        marked("recording" if imported else gpu["state"]),
        plain(f"  {', '.join(gpu['causes'])}" * bool(gpu["causes"]), "bold"),
        plain(f"  last {times.format_duration(period)}  ", "bold"),
        ("⠒⠒ this GPU", "bold cyan"),
        ("  ⠒⠒ siblings' range", "dim"),
        plain(f"  {gpu['model'] or ''}  {gpu['gpu']}", "dim"),
        no_wrap=True,
        overflow="ellipsis",
    )
    marks = [
        Text.assemble(
            _mark(one),
            plain(f"{times.format_local(times.from_iso(one['ts']), now)} ", "dim"),
            plain(one["summary"]),
            no_wrap=True,
            overflow="ellipsis",
        )
        for one in reversed(series["marks"])
    ]
    charts = list(series["metrics"].items())
    each = max(4, (height - 1 - min(len(marks), height // 8)) // (len(charts) // 2))
    grid = Table.grid(expand=True, padding=(0, 1))
    grid.add_column(ratio=1)
    grid.add_column(ratio=1)
    for pair in zip(charts[::2], charts[1::2], strict=True):
        grid.add_row(*(_chart(column, curve, series, gpu, each) for column, curve in pair))
    return Group(title, grid, *marks)


def _chart(
    column: str, curve: schemas.Curve, series: schemas.Series, gpu: schemas.GpuDetail, height: int
) -> RenderableType:
    metric = _BY_COLUMN[column]
    scale, unit = (2**30, "GiB") if metric.unit.shown == "B" else (1, metric.unit.shown)
    lines = [
        Line([None if value is None else value / scale for value in values], style)
        for values, style in (
            (curve["siblings_low"], "dim"),
            (curve["siblings_high"], "dim"),
            (curve["own"], "bold cyan"),
        )
    ]
    value = None if gpu["stale"] else gpu["metrics"].get(column)
    chart = Chart(
        times.from_iso(series["since"]),
        round(series["step_seconds"] * SECOND),
        lines,
        round(series["gap_seconds"] * SECOND),
        [(times.from_iso(one["ts"]), _mark(one)[0][0], _mark(one)[1]) for one in series["marks"]],
        least_range=_CHARTED[column],
        ceiling=100 if unit == "%" else float("inf"),
        height=height - 1,
    )
    now = unit if value is None else common.amount(value / scale, f" {unit}")
    return Group(Text.assemble((metric.label, "bold"), f"  {now}", no_wrap=True), chart)


def _mark(step: schemas.TimelineEntry) -> tuple[str, str]:
    return {"change": ("◇ ", "blue"), "info": ("○ ", "")}.get(step["kind"]) or mark(step["kind"], "")
