"""One host: its GPUs, what is wrong, what runs on it, and how it is set up."""

import contextlib
from typing import ClassVar, NamedTuple

from rich.console import Group
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Refused
from fleetview_core.schemas.drift import Drift
from fleetview_core.util.text import counted
from fleetview_tui.render import common, hosts
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.screens.events import EventsScreen
from fleetview_tui.screens.gpu import GpuScreen
from fleetview_tui.screens.incidents import IncidentsScreen
from fleetview_tui.widgets.pager import Page, Pager
from fleetview_tui.widgets.rows import Cell, Column, Rows, Sheet

_COLUMNS = (
    Column("GPU"),
    Column("PCI", optional=3),
    Column("State"),
    *(Column(title, right=True) for title in ("Util", "GiB", "Temp", "Power")),
    Column("CUDA"),
    Column("Clock", right=True, optional=4),
    Column("Problems, or jobs"),
)


class _Content(NamedTuple):
    host: schemas.HostDetail
    sheet: Sheet
    pages: tuple[Page, Page]


class HostScreen(ActionScreen):
    DEFAULT_CSS = """
    HostScreen Rows { height: 2; max-height: 45%; }
    HostScreen #setup { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "GPU", tooltip="Open the GPU's charts"),
        Binding("i", "incidents", "Past", tooltip="This host's incidents, closed ones too"),
        Binding("e", "events", "Events", tooltip="This host's driver events"),
    ]

    def __init__(self, name: str) -> None:
        super().__init__()
        self.crumb = name
        self._title, self._rows = Pager(classes="caption", can_focus=False), Rows()
        self._main, self._setup = Pager(classes="detail"), Pager(id="setup", classes="detail")
        self._host: schemas.HostDetail | None = None

    def compose(self) -> ComposeResult:
        yield from (self._title, self._rows, Horizontal(self._main, self._setup))

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        host, drift = client.host(self.crumb, at=at), list[Drift]()
        # A broken baseline is told in the heading, and must not hide the host.
        with contextlib.suppress(Refused):
            drift = client.drift(hosts=self.crumb, at=at)
        main, setup = (
            [*hosts.trouble(host), *hosts.software(host)],
            [*hosts.configuration(host, drift)],
        )
        if not self._setup.display:
            main, setup = main + setup, []
        rows = {gpu["gpu"]: _cells(gpu, host["imported"]) for gpu in host["gpus"]}
        pages = self._main.lay_out(common.spaced(main)), self._setup.lay_out(common.spaced(setup))
        return _Content(host, Sheet(_COLUMNS, rows, "No GPU has been read."), pages)

    def show(self, content: _Content) -> None:
        self._host = content.host
        title = hosts.title(content.host)
        title.no_wrap, title.overflow = True, "ellipsis"
        self._title.show(Group(title))
        self._rows.styles.height = len(content.host["gpus"]) + 1
        self._rows.show(content.sheet)
        self._main.show(content.pages[0])
        self._setup.show(content.pages[1])

    def subject(self) -> Subject | None:
        if self._host is None:
            return None
        own = [one for one in self._host["incidents"] if len(one["hosts"]) == 1]
        title = Subject.of(own[0]).title if len(own) == 1 else f"the {counted(len(own), 'incident')} on {self.crumb}"
        fix = (own or self._host["incidents"])[0]["fix"] if self._host["incidents"] else ""
        return Subject(title, [self.crumb], [one["id"] for one in own], fix)

    async def action_open(self) -> None:
        if self._host and self._rows.selected:
            await self.dashboard.open(GpuScreen(self.crumb, self._host["gpus"], self._rows.cursor))

    async def action_incidents(self) -> None:
        await self.dashboard.open(IncidentsScreen(host=self.crumb))

    async def action_events(self) -> None:
        await self.dashboard.open(EventsScreen(host=self.crumb))


def _cells(gpu: schemas.GpuDetail, imported: bool) -> list[Cell]:
    jobs = [] if gpu["stale"] and not imported else gpu["processes"]
    owners = (
        f"job {one['slurm_job']}" if "slurm_job" in one else one.get("pod") or one.get("name", "") for one in jobs
    )
    return [
        *((text.plain, str(text.style)) for text in hosts.gpu_cells(gpu, imported)),
        (common.amount(gpu["metrics"].get("sm_clock_mhz"), " MHz"), "dim" if gpu["stale"] else ""),
        ", ".join(gpu["causes"]) or (", ".join(dict.fromkeys(owners)), "dim"),
    ]
