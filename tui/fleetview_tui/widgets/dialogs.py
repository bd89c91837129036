"""What opens over a screen: a question to confirm, and the list of keys."""

from collections.abc import Callable, Mapping
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Checkbox, Input, KeyPanel, Static

from fleetview_core.util.errors import FleetviewError
from fleetview_tui.render.common import plain
from fleetview_tui.widgets.memory import FreesDrawnLines

Answers = dict[str, str | bool]


class PlainCheckbox(Checkbox):
    """Shows its state by a letter. Textual's own checkbox uses colour alone."""

    def watch_value(self) -> None:
        self.BUTTON_INNER = "X" if self.value else " "
        super().watch_value()

    def on_mount(self) -> None:
        self.watch_value()


class Question(ModalScreen[Answers | None], FreesDrawnLines):
    DEFAULT_CSS = """
    Question { align: center middle; }
    Question > Vertical { width: 72; max-width: 100%; height: auto; padding: 0 1; border: round $primary; }
    Question Static { max-height: 6; }
    Question .label { margin-top: 1; color: $text-muted; }
    Question Input { background: $foreground 10%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss"), Binding("enter", "confirm", priority=True)]

    def __init__(
        self, title: str, explanation: str, fields: Mapping[str, str | bool], check: Callable[[Answers], object] = bool
    ) -> None:
        """`fields` gives each one's label and first value. It stays open while `check` raises FleetviewError."""
        super().__init__()
        self._title, self._explanation, self._check = title, Static(plain(explanation)), check
        self._fields = {
            label: PlainCheckbox(f"{label} (space)", value, compact=True, classes="label")
            if isinstance(value, bool)
            else Input(value, max_length=2000, compact=True)
            for label, value in fields.items()
        }

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(plain(self._title, "bold"))
            yield self._explanation
            for label, field in self._fields.items():
                yield from [Static(label, classes="label"), field] if isinstance(field, Input) else [field]
            yield Static(
                "Enter confirms · Esc cancels" + " · Tab goes to the next field" * (len(self._fields) > 1),
                classes="label",
            )

    def action_confirm(self) -> None:
        answers: Answers = {label: field.value for label, field in self._fields.items()}
        try:
            self._check(answers)
        except FleetviewError as error:
            self._explanation.update(plain(f"✖ {error}", "bold"))
        else:
            self.dismiss(answers)


class Help(KeyPanel, FreesDrawnLines, can_focus=True, inherit_bindings=False):
    """Textual's list of the keys that work now. It takes the focus, so that it can be scrolled on a small terminal."""

    DEFAULT_CSS = """
    Help { split: initial; layer: help; dock: right; width: 80; max-width: 100%; background: $surface; }
    """
    BINDING_GROUP_TITLE = "Moving"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "scroll_down", "Down"),
        Binding("up,k", "scroll_up", "Up"),
        Binding("pagedown", "page_down", "Down a page"),
        Binding("pageup", "page_up", "Up a page"),
        Binding("home,g", "scroll_home", "To the top"),
        Binding("end,G", "scroll_end", "To the bottom"),
        Binding("question_mark", "close", "Close this help"),
    ]

    def on_mount(self) -> None:  # type: ignore[override]
        self._focused_before = self.screen.focused
        self.screen.set_focus(self)

    async def recompose(self) -> None:
        """The keys do not change while it is open, so the list is not built again."""

    def on_key(self, event: events.Key) -> None:
        """No other key may act on the screen behind. These are not bindings, or they would hide the screen's own."""
        if not ((active := self.screen.active_bindings.get(event.key)) and active.node is self):
            event.stop()
            if event.key in ("escape", "q", "enter"):
                self.action_close()

    def action_close(self) -> None:
        self.screen.set_focus(self._focused_before)
        self.remove()
