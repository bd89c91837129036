"""Shows a Rich renderable, and scrolls it.

Its lines can be laid out in a background thread. Textual's Static does that on the interface thread, and delays keys.
"""

from typing import ClassVar, NamedTuple

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from textual.binding import Binding, BindingType
from textual.strip import Strip

from fleetview_tui.widgets.lines import LineWidget

_CONSOLE = Console(markup=False, highlight=False, emoji=False, legacy_windows=False)


class Page(NamedTuple):
    content: RenderableType
    width: int
    lines: list[list[Segment]]


def laid_out(content: RenderableType, width: int) -> Page:
    options = _CONSOLE.options.update_width(max(1, width))
    options.encoding = "utf-8"
    return Page(content, width, _CONSOLE.render_lines(content, options) if width else [])


class Pager(LineWidget):
    DEFAULT_CSS = """
    Pager { height: 1fr; padding: 0 1; }
    Pager.caption { height: 1; }
    Pager.detail { border-top: solid $panel; }
    Pager.detail:focus { border-top: solid $primary; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("space", "page(1)")]

    def __init__(self, *, id: str | None = None, classes: str | None = None, can_focus: bool = True) -> None:
        super().__init__(id=id, classes=classes)
        self.can_focus = can_focus
        self._page, self._top = Page("", 0, []), 0
        # For other threads to read.
        self.room = (0, 0)

    def lay_out(self, content: RenderableType) -> Page:
        """Any thread may call it."""
        return laid_out(content, self.room[0])

    def show(self, content: Page | RenderableType, from_the_top: bool = False) -> None:
        """What has not changed is not drawn again, which matters over ssh."""
        before, self._page = self._page, content if isinstance(content, Page) else laid_out(content, self.size.width)
        if (from_the_top and self._top) or (before.width, before.lines) != (self._page.width, self._page.lines):
            self._top = 0 if from_the_top else self._top
            self.refresh()

    def action_move(self, lines: int) -> None:
        self._top = max(0, self._top + lines)
        self.refresh()

    def on_resize(self) -> None:
        self.room = (self.size.width, self.size.height)

    def render_line(self, y: int) -> Strip:
        width, height, base = self.size.width, self.size.height, self.rich_style
        if self._page.width != width:
            self._page = laid_out(self._page.content, width)
        lines = self._page.lines
        self._top = max(0, min(self._top, len(lines) - height))
        if self._top + y >= len(lines):
            return Strip.blank(width, base)
        line = Strip(lines[self._top + y])
        if y == height - 1 and (hidden := len(lines) - self._top - height) > 0:
            more = f" ↓{hidden}{' tab' if self.can_focus and not self.has_focus else ''}"
            line = Strip([*line.crop(0, width - len(more)), Segment(more, Style(dim=True))])
        return line.apply_style(base)
