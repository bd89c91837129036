"""The map of the whole fleet. Each cell's glyph says as much as its colour."""

from itertools import groupby
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.binding import Binding, BindingType
from textual.strip import Strip
from textual.widget import Widget

from fleetview_core import schemas
from fleetview_core.util.text import printable

_STATES = {
    "o": ("▪", "green", "ok"),
    "w": ("▲", "yellow", "warning"),
    "c": ("✖", "bold red", "critical"),
    "u": ("?", "cyan", "unknown"),
    "m": ("◆", "blue", "maintenance"),
}
_LEVELS = "▁▂▃▄▅▆▇█"
# One hue, from faint to strong, on a dark and on a light background.
_RAMPS = {
    True: ("#3d6a96", "#437cb0", "#4a8fca", "#55a2e2", "#6bb4f0", "#88c6f7", "#aad8fb", "#d0ebff"),
    False: ("#9dc3e6", "#7fb0dd", "#619cd2", "#4587c4", "#2e72b2", "#1d5c9b", "#10467f", "#073061"),
}
_SCALES = {"utilization": (0, 100, "%"), "temperature": (25, 90, "°C"), "power": (0, 0, "W")}
_LONGEST_POOL, _LONGEST_NAME = 10, 20
_DIM = Style(dim=True)


class FleetMap(Widget, can_focus=True):
    """Its first line is the legend."""

    DEFAULT_CSS = "FleetMap { padding: 0 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "move(1, 0)"),
        Binding("left,h", "move(-1, 0)"),
        Binding("down,j", "move(0, 1)"),
        Binding("up,k", "move(0, -1)"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._map = schemas.FleetMap(per_gpu=True, hosts_per_block=1, hosts=[], pools=[], states=[], values=[])
        self._metric: schemas.MapMetric = "state"
        # The blocks on each line.
        self._lines: list[range] = []
        self._cursor = self._top = self._gutter = self._name_width = 0
        self._scale = (0.0, 1.0, "")
        # How many cells to ask for; other threads read it.
        self.cells = 0

    @property
    def selected(self) -> str | None:
        return self._map["hosts"][self._cursor] if self._map["hosts"] else None

    def show(self, found: schemas.FleetMap, metric: schemas.MapMetric) -> None:
        if (found, metric) == (self._map, self._metric):
            return
        selected, self._map, self._metric = self.selected, found, metric
        last = max(0, len(found["hosts"]) - 1)
        self._cursor = found["hosts"].index(selected) if selected in found["hosts"] else min(self._cursor, last)
        low, high, unit = _SCALES.get(metric, (0, 1, ""))
        self._scale = low, high or max((value or 1 for block in found["values"] for value in block), default=1), unit
        self.on_resize()

    def on_resize(self) -> None:
        pools, names = set(self._map["pools"]), self._map["hosts"]
        self._gutter = min(_LONGEST_POOL, max((cell_len(pool) for pool in pools if pool), default=-1)) + 1
        # Hosts are named where there is room for it.
        for self._name_width in (min(_LONGEST_NAME, max(map(cell_len, names), default=0)) + 1, 0):
            self._lines = self._wrapped()
            if len(self._lines) < self.size.height:
                break
        rows = max(1, self.size.height - 1 - max(0, len(pools) - 1) // 2)
        self.cells = max(1, (self.size.width - self._gutter + 1) // 9 * 9 * rows)
        self.action_move(0, 0)

    def action_move(self, across: int, down: int) -> None:
        if self._lines:
            self._cursor = max(0, min(self._cursor + across, self._lines[-1][-1]))
            row = next(number for number, line in enumerate(self._lines) if self._cursor in line)
            target = max(0, min(row + down, len(self._lines) - 1))
            self._cursor = self._lines[target][min(self._cursor - self._lines[row][0], len(self._lines[target]) - 1)]
            self._top = max(0, min(self._top, target), target - self.size.height + 2)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        row = self._top + y - 1
        segments = self._legend() if y == 0 else self._line(self._lines[row]) if row < len(self._lines) else []
        return Strip(segments).simplify().adjust_cell_length(self.size.width).apply_style(self.rich_style)

    def _wrapped(self) -> list[range]:
        lines, first = [], 0
        spacing = self._name_width + bool(self._name_width) + (self._map["per_gpu"] or bool(self._name_width))
        for _, members in groupby(self._map["pools"]):
            end = first + len(list(members))
            width = max(map(len, self._map["states"][first:end])) + spacing
            each = max(1, (self.size.width - self._gutter + bool(spacing)) // width)
            lines += [range(start, min(end, start + each)) for start in range(first, end, each)]
            first = end
        return lines

    def _legend(self) -> list[Segment]:
        found, together = self._map, self._map["hosts_per_block"]
        if not found["hosts"]:
            return []
        unit = "GPUs" if found["per_gpu"] else "Hosts" if together == 1 else f"Worst of each {together} hosts"
        title = printable(self.selected or "") if self.has_focus else unit
        segments = [Segment(f"{title}  ", Style(bold=True))]
        if self._metric == "state":
            letters = set("".join(found["states"]))
            for glyph, style, name in (entry for letter, entry in _STATES.items() if letter in letters):
                segments += [Segment(glyph, Style.parse(style)), Segment(f" {name}  ", _DIM)]
        else:
            (low, high, unit), ramp = self._scale, _RAMPS[self.app.current_theme.dark]
            own = [value for value in found["values"][self._cursor] if value is not None and self.has_focus]
            segments += [Segment(f"{max(own):,} {unit}  ")] if own else []
            segments.append(Segment(f"{self._metric}  {low:,.0f} ", _DIM))
            segments += [Segment(glyph, Style(color=colour)) for glyph, colour in zip(_LEVELS, ramp, strict=True)]
            segments.append(Segment(f" {high:,.0f} {unit}  ? no reading  ", _DIM))
        hidden = len(self._lines) - self._top - self.size.height + 1
        return [*segments, Segment(f"↓{hidden}" if hidden > 0 else "", _DIM)]

    def _line(self, blocks: range) -> list[Segment]:
        found, pool = self._map, self._map["pools"][blocks[0]]
        starts_pool = blocks[0] == 0 or found["pools"][blocks[0] - 1] != pool
        label = set_cell_size(printable(pool or "") * starts_pool, max(0, self._gutter - 1))
        segments, width = (
            [Segment(label + " " * bool(self._gutter), _DIM)],
            max(len(found["states"][n]) for n in blocks),
        )
        for block in blocks:
            cursor = Style(reverse=True) if self.has_focus and block == self._cursor else Style.null()
            if self._name_width:
                name = set_cell_size(printable(found["hosts"][block]), self._name_width - 1)
                segments += [Segment(name, _DIM + cursor), Segment(" ")]
            segments += [Segment(glyph, Style.parse(style) + cursor) for glyph, style in self._cells(block)]
            spacing = 2 if self._name_width else found["per_gpu"]
            segments.append(Segment(" " * (width - len(found["states"][block]) + spacing)))
        return segments

    def _cells(self, block: int) -> list[tuple[str, str]]:
        if self._metric == "state":
            return [_STATES[letter][:2] for letter in self._map["states"][block]]
        (low, high, _), ramp = self._scale, _RAMPS[self.app.current_theme.dark]
        levels = (
            None if value is None else max(0, min(7, int(8 * (value - low) / (high - low))))
            for value in self._map["values"][block] or [None]
        )
        return [("?", "dim") if level is None else (_LEVELS[level], ramp[level]) for level in levels]
