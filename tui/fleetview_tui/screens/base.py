"""What every screen has, and the messages by which it asks the application for something."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, NamedTuple, TypeVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Static

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.util import times
from fleetview_core.util.times import Micros
from fleetview_tui.widgets import theme
from fleetview_tui.widgets.memory import FreesDrawnLines
from fleetview_tui.widgets.pager import Pager

Value = TypeVar("Value")
# Puts fetched data on the screen. It is called on the interface thread.
Update = Callable[[], None]


@dataclass
class Open(Message):
    """Opens the screen that has this name in the registry, passing it the arguments."""

    name: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]


class Reload(Message):
    """Fetches the current screen's data again at once."""


class Request(NamedTuple):
    """What a screen is given to fetch its data with."""

    client: Client
    status: schemas.Status
    # The past time to show, or None for the present.
    at: str | None

    @property
    def now(self) -> Micros:
        """The time being shown, by the collector's clock."""
        return times.from_iso(self.status["time"])


class BaseScreen(Screen[None], FreesDrawnLines, inherit_bindings=False):
    """A heading, a body and a line of key hints. A subclass fills the body."""

    # Follows the screen's title in the help and in the command palette.
    DESCRIPTION = ""
    BINDING_GROUP_TITLE = "This screen"
    AUTO_FOCUS = "Rows, Pager"
    DEFAULT_CSS = """
    BaseScreen { layers: base help; }
    BaseScreen #heading { height: 2; background: $panel; }
    BaseScreen #hints { height: 1; background: $panel; }
    BaseScreen #notice { height: auto; max-height: 4; padding: 0 1; display: none; }
    BaseScreen .stale { opacity: 55%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "Move to the next pane", show=False),
        Binding("shift+tab", "app.focus_previous", system=True, show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.heading, self.hints = Pager(id="heading", can_focus=False), Pager(id="hints", can_focus=False)
        self.body, self._notice = Vertical(), Static(id="notice")
        # The past time that the body shows, if any, and when it was last filled.
        self.shown_at: Micros | None = None
        self.filled: Micros = 0
        # False with a viewer's token, and while the past is shown.
        self.may_act = False

    def compose_body(self) -> ComposeResult:
        raise NotImplementedError

    def fetch(self, request: Request) -> Update:
        """Runs in a background thread, so it should do all the slow work and must not change any widget."""
        raise NotImplementedError

    def clear_filter(self) -> bool:
        """Returns whether there was a filter to clear."""
        return False

    def compose(self) -> ComposeResult:
        # Textual sets this class only after a first layout, which would then be done twice.
        self.set_class(self.app.size.width >= theme.WIDE, "-wide")
        yield from (self.heading, self._notice)
        with self.body:
            yield from self.compose_body()
        yield self.hints

    def open(self, name: str, *arguments: object, **keywords: object) -> None:
        self.app.post_message(Open(name, arguments, keywords))

    def reload(self) -> None:
        self.app.post_message(Reload())

    def on_screen_resume(self) -> None:
        # Only once it is laid out does a screen know how much data it has room for.
        self.call_after_refresh(self.reload)

    def show_notices(self, lines: list[Text]) -> None:
        if lines:
            self._notice.update(Group(*lines))
        self._notice.display = bool(lines)

    def set_body_visible(self, visible: bool) -> None:
        self.body.visible = visible
        if visible and self.focused is None:
            self.focus_next()

    def key_hints(self) -> list[tuple[str, str]]:
        """This screen's keys that work now, with their descriptions. Enter is first."""
        own = [one.binding for one in self.active_bindings.values() if one.node is self and one.binding.show]
        own.sort(key=lambda binding: binding.key != "enter")
        return list(dict.fromkeys((binding.key_display or binding.key, binding.description) for binding in own))


class PageScreen(BaseScreen):
    """A screen that shows one scrolling page."""

    def __init__(self) -> None:
        super().__init__()
        self.pager = Pager()

    def page(self, request: Request) -> RenderableType:
        """Runs in a background thread."""
        raise NotImplementedError

    def compose_body(self) -> ComposeResult:
        yield self.pager

    def fetch(self, request: Request) -> Update:
        return partial(self.pager.show, self.pager.lay_out(self.page(request)))


class Cache(Generic[Value]):
    """Keeps one result that is too costly to fetch at every refresh."""

    _entry: tuple[object, Value, float] | None = None

    def get(self, key: object, seconds: float, fetch: Callable[[], Value]) -> Value:
        entry = self._entry
        if entry is None or entry[0] != key or time.monotonic() - entry[2] > seconds:
            entry = self._entry = key, fetch(), time.monotonic()
        return entry[1]
