"""One host: its GPUs, what is wrong, what runs on it, and how it is set up."""

import contextlib
from typing import ClassVar, NamedTuple

from rich.console import Group
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from fleetview_core import schemas
from fleetview_core.client.collector import Refused
from fleetview_core.schemas.drift import Drift
from fleetview_core.util.text import counted
from fleetview_tui.render import common, hosts
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.screens.base import Request
from fleetview_tui.widgets.pager import Page, Pager
from fleetview_tui.widgets.rows import Cell, Column, Rows, Sheet

_COLUMNS = (
    Column("GPU"),
    Column("PCI", optional=3),
    Column("State"),
    *(Column(title, right=True) for title in ("Util", "GiB", "Temp", "Power")),
    Column("CUDA"),
    Column("Clock", right=True, optional=4),
    Column("Problems or jobs"),
)


class _Content(NamedTuple):
    host: schemas.HostDetail
    sheet: Sheet
    pages: tuple[Page, Page]


class HostScreen(ActionScreen):
    DEFAULT_CSS = """
    HostScreen Rows { height: 2; max-height: 45%; }
    HostScreen #main { width: 3fr; }
    HostScreen #setup { width: 2fr; display: none; }
    HostScreen.-wide #setup { display: block; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "GPU", tooltip="charts for the selected GPU"),
        Binding("i", "incidents", "Incidents", tooltip="of this host, including closed ones"),
        Binding("e", "events", "Events", tooltip="from this host's driver"),
    ]

    def __init__(self, name: str) -> None:
        super().__init__()
        self.title = self._host_name = name
        self._caption, self._rows = Pager(classes="caption", can_focus=False), Rows()
        self._main, self._setup = Pager(id="main", classes="detail"), Pager(id="setup", classes="detail")
        self._host: schemas.HostDetail | None = None

    def compose_body(self) -> ComposeResult:
        yield from (self._caption, self._rows, Horizontal(self._main, self._setup))

    def fetch(self, request: Request) -> _Content:
        client, at = request.client, request.at
        host, drift = client.host(self._host_name, at=at), list[Drift]()
        # A broken baseline is reported under the heading, and must not hide the host.
        with contextlib.suppress(Refused):
            drift = client.drift(hosts=self._host_name, at=at)
        main, setup = [*hosts.problems(host), *hosts.software(host)], [*hosts.configuration(host, drift)]
        if not self._setup.display:
            main, setup = main + setup, []
        rows = {gpu["gpu"]: _cells(gpu, host["imported"]) for gpu in host["gpus"]}
        pages = self._main.lay_out(common.spaced(main)), self._setup.lay_out(common.spaced(setup))
        return _Content(host, Sheet(_COLUMNS, rows, "This host has reported no GPU."), pages)

    def show(self, content: _Content) -> None:
        self._host = content.host
        title = hosts.title(content.host)
        title.no_wrap, title.overflow = True, "ellipsis"
        self._caption.show(Group(title))
        self._rows.styles.height = len(content.host["gpus"]) + 1
        self._rows.show(content.sheet)
        self._main.show(content.pages[0])
        self._setup.show(content.pages[1])

    def subject(self) -> Subject | None:
        if self._host is None:
            return None
        own = [one for one in self._host["incidents"] if len(one["hosts"]) == 1]
        title = (
            Subject.of(own[0]).title if len(own) == 1 else f"the {counted(len(own), 'incident')} on {self._host_name}"
        )
        fix = (own or self._host["incidents"])[0]["fix"] if self._host["incidents"] else ""
        return Subject(title, [self._host_name], [one["id"] for one in own], fix)

    def action_open(self) -> None:
        if self._host and self._rows.selected:
            self.open("gpu", self._host_name, self._host["gpus"], self._rows.cursor)

    def action_incidents(self) -> None:
        self.open("incidents", host=self._host_name)

    def action_events(self) -> None:
        self.open("events", host=self._host_name)


def _cells(gpu: schemas.GpuDetail, imported: bool) -> list[Cell]:
    processes = [] if gpu["stale"] and not imported else gpu["processes"]
    owners = (
        f"job {one['slurm_job']}" if "slurm_job" in one else one.get("pod") or one.get("name", "") for one in processes
    )
    return [
        *((text.plain, str(text.style)) for text in hosts.gpu_cells(gpu, imported)),
        (common.amount(gpu["metrics"].get("sm_clock_mhz"), " MHz"), "dim" if gpu["stale"] else ""),
        ", ".join(gpu["causes"]) or (", ".join(dict.fromkeys(owners)), "dim"),
    ]
