"""Frees what removed widgets have drawn."""

from textual.widget import Widget


class FreesDrawnLines(Widget):
    """Textual keeps the drawn lines of its last 1,024 widgets, even removed ones. A refresh drops those lines."""

    def on_mount(self) -> None:
        self._family = [self, *self.query("*")]

    def on_unmount(self) -> None:
        for widget in self._family:
            widget.refresh()
