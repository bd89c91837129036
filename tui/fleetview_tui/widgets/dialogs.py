"""What opens over a view: a question to confirm, and the list of keys."""

from collections.abc import Callable, Mapping
from typing import ClassVar

from rich.console import RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Checkbox, Input, Static

from fleetview_core.util.errors import FleetviewError
from fleetview_tui.render.common import plain
from fleetview_tui.widgets.pager import Pager

Answers = dict[str, str | bool]


class Tick(Checkbox):
    """Textual's own shows its state by colour alone."""

    def watch_value(self) -> None:
        self.BUTTON_INNER = "X" if self.value else " "
        super().watch_value()

    def on_mount(self) -> None:
        self.watch_value()


class Question(ModalScreen[Answers | None]):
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
            label: Tick(f"{label} (space)", value, compact=True, classes="label")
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
            yield Static("Enter confirms · Esc cancels" + " · Tab moves on" * (len(self._fields) > 1), classes="label")

    def action_confirm(self) -> None:
        answers: Answers = {label: field.value for label, field in self._fields.items()}
        try:
            self._check(answers)
        except FleetviewError as error:
            self._explanation.update(plain(f"✖ {error}", "bold"))
        else:
            self.dismiss(answers)


class Help(ModalScreen[None]):
    DEFAULT_CSS = """
    Help { align: center middle; }
    Help Pager { width: 78; max-width: 100%; max-height: 34; border: round $primary; background: $background; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q,enter", "dismiss")]

    def __init__(self, content: RenderableType) -> None:
        super().__init__()
        self._content = content

    def compose(self) -> ComposeResult:
        pager = Pager()
        pager.show(self._content)
        yield pager
