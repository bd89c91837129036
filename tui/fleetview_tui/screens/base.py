"""What every screen has, and what the lists share."""

from typing import TYPE_CHECKING, Any, ClassVar, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widget import Widget
from textual.widgets import Input

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Listing
from fleetview_tui.render.common import plain
from fleetview_tui.widgets.pager import Pager
from fleetview_tui.widgets.rows import Rows

if TYPE_CHECKING:
    from fleetview_tui.app.dashboard import Dashboard

ROWS_AT_ONCE = 200


class BaseScreen(Vertical):
    crumb = ""
    # The past time that it shows, if any, and when it was last filled.
    shown_at: int | None = None
    answered = 0
    _last_focused: Widget | None = None

    @property
    def dashboard(self) -> "Dashboard":
        return cast("Dashboard", self.app)

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> Any:
        """Runs off the interface thread, and does there all that it can. `at` is None for the present."""
        raise NotImplementedError

    def show(self, content: Any) -> None:
        raise NotImplementedError

    def undo(self) -> bool:
        """Whether Esc had something to clear here."""
        return False

    def enter(self) -> None:
        self.display = True
        if not self.has_focus_within and self.app.screen is self.screen:
            self.screen.set_focus(self._last_focused or self.first_pane(), scroll_visible=False)

    def first_pane(self) -> Widget | None:
        return next((pane for pane in self.query("Rows, Pager") if pane.can_focus), None)

    def leave(self) -> None:
        self._last_focused = self.screen.focused if self.has_focus_within else None
        self.screen.set_focus(None)
        self.display = False

    def hints(self) -> list[tuple[str, str, str]]:
        """Those that work now: each key, its hint, and what it does."""
        bindings = (
            one for kind in type(self).__mro__ for one in vars(kind).get("BINDINGS", ()) if issubclass(kind, BaseScreen)
        )
        return [
            (one.key_display or one.key, one.description, one.tooltip)
            for one in sorted((one for one in bindings if one.description), key=lambda one: one.key != "enter")
            if self.check_action(one.action.partition("(")[0], ())
        ]


class ListScreen(BaseScreen):
    """A table with a filter. It holds a few screens of rows, and asks for more as the cursor nears their end."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("slash", "filter", "Filter", key_display="/", tooltip="Filter")]

    def __init__(self, text: str = "", follows_top: bool = False) -> None:
        super().__init__()
        self.rows, self.caption = Rows(follows_top), Pager(classes="caption", can_focus=False)
        self._input = Input(text, "text, gpu[001-064], pool:, cause:, driver:", id="filter", select_on_focus=False)
        self.filter, self.limit = text, ROWS_AT_ONCE
        self._unloaded = 0

    def compose(self) -> ComposeResult:
        yield from (self._input, self.caption, self.rows)

    def describe(self, found: Listing[Any], words: str) -> None:
        self._unloaded = found.total - len(found)
        self.caption.show(Text.assemble(plain(f"/{self.filter}  " * bool(self.filter), "bold"), plain(words, "dim")))

    def reorder(self) -> None:
        self.limit = ROWS_AT_ONCE
        self.rows.start_over()
        self.dashboard.action_refresh()

    def action_filter(self) -> None:
        self._input.display = True
        self.screen.set_focus(self._input)

    def undo(self) -> bool:
        was_typing, had_text = self._input.has_focus, bool(self.filter)
        self._input.value = self.filter = ""
        self.on_input_submitted()
        if had_text:
            self.dashboard.action_refresh()
        return was_typing or had_text

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.value != self.filter:
            self.filter = event.value
            self.reorder()

    def on_input_submitted(self) -> None:
        if self._input.display:
            self.screen.set_focus(self.rows)
            self._input.display = False

    def explain_selected(self, from_the_top: bool) -> None:
        """For lists with a pane about the row under the cursor."""

    def on_rows_moved(self, event: Rows.Moved) -> None:
        self.explain_selected(from_the_top=True)
        if self._unloaded and event.rows_left < ROWS_AT_ONCE // 4:
            self.limit, self._unloaded = self.limit * 2, 0
            self.dashboard.action_refresh()
