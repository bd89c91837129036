"""A line chart in braille dots, as a Rich renderable that fills the room it is given."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR, MINUTE, Micros

# A cell is two dots wide and four high.
_DOT_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_TICKS = (
    *(n * MINUTE for n in (1, 2, 5, 15, 30)),
    *(n * HOUR for n in (1, 2, 6, 12)),
    *(n * DAY for n in (1, 2, 7, 14)),
)
_GUTTER = 6
_DIM = Style(dim=True)

_Cell = tuple[str, Style | None]


@dataclass(frozen=True)
class Line:
    values: Sequence[float | None]
    style: str


@dataclass(frozen=True)
class Chart:
    since: Micros
    step: Micros
    # Later ones are drawn over earlier ones.
    lines: Sequence[Line]
    # Values further apart than this are not joined.
    gap: Micros
    # When something happened, with its glyph and style. They stand on the time axis.
    marks: Sequence[tuple[Micros, str, str]] = ()
    # The scale covers at least this much, so that noise does not look like trouble.
    least_range: float = 1
    ceiling: float = math.inf
    height: int = 8

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        width, rows = max(4, options.max_width - _GUTTER), max(1, self.height - 1)
        low, high = self._scale()
        grid: list[list[_Cell]] = [[(" ", None)] * width for _ in range(rows)]
        for line in self.lines:
            style = Style.parse(line.style)
            for (row, column), bits in self._dots(line, width, rows, low, high).items():
                grid[row][column] = chr(0x2800 + bits), style
        if not any(value is not None for line in self.lines for value in line.values):
            grid[rows // 2][1:] = [(letter, _DIM) for letter in "no readings".ljust(width)[: width - 1]]
            labels = {}
        else:
            middle = (rows - 1) // 2
            labels = (
                {middle: round(high - (high - low) * (middle + 0.5) / rows, 1 if high - low < 10 else 0)}
                if rows > 4
                else {}
            )
            labels |= {rows - 1: low, 0: high}
        for row, cells in enumerate(grid):
            yield Segment(f"{labels[row]:>5.5g}┤"[-_GUTTER:] if row in labels else "     │", _DIM)
            yield from Segment.simplify(Segment(*cell) for cell in cells)
            yield Segment.line()
        yield Segment("     └", _DIM)
        yield from Segment.simplify(Segment(*cell) for cell in self._axis(width))
        yield Segment.line()

    @property
    def _length(self) -> Micros:
        return max(1, self.step * (max((len(line.values) for line in self.lines), default=1) - 1))

    def _scale(self) -> tuple[float, float]:
        known = [value for line in self.lines for value in line.values if value is not None] or [0]
        spare = max(0, self.least_range - (max(known) - min(known)))
        high = max(*known, min(self.ceiling, max(known) + spare / 2))
        low = max(min(0, *known), min(*known, high - self.least_range))
        unit = 10 ** math.floor(math.log10(max(high - low, self.least_range) / 2))
        low = math.floor(low / unit) * unit
        return low, max(math.ceil(high / unit) * unit, low + self.least_range)

    def _dots(self, line: Line, width: int, rows: int, low: float, high: float) -> dict[tuple[int, int], int]:
        across, down = (2 * width - 1) * self.step / self._length, (4 * rows - 1) / (high - low)
        points = [(n, round(n * across), round((high - v) * down)) for n, v in enumerate(line.values) if v is not None]
        dots = {(x, y) for _, x, y in points}
        for (first, x0, y0), (second, x1, y1) in pairwise(points):
            if (second - first) * self.step <= self.gap:
                length = max(x1 - x0, abs(y1 - y0))
                dots.update(
                    (x0 + round((x1 - x0) * n / length), y0 + round((y1 - y0) * n / length)) for n in range(1, length)
                )
        cells: dict[tuple[int, int], int] = {}
        for x, y in dots:
            cells[y // 4, x // 2] = cells.get((y // 4, x // 2), 0) | _DOT_BITS[x % 2][y % 4]
        return cells

    def _axis(self, width: int) -> list[_Cell]:
        cells: list[_Cell] = [("─", _DIM)] * width

        def column(at: Micros) -> int:
            return min(width - 1, max(0, round((at - self.since) * (2 * width - 1) / self._length) // 2))

        marked = {column(at): (glyph, Style.parse(style)) for at, glyph, style in self.marks}
        every = next((tick for tick in _TICKS if tick * width >= 9 * self._length), _TICKS[-1])
        local = times.to_datetime(self.since).astimezone().utcoffset()
        first = self.since - (self.since + round(local.total_seconds() * 1e6 if local else 0)) % every + every
        for at in range(first, self.since + self._length, every):
            moment, start = times.to_datetime(at).astimezone(), column(at)
            label = f"┴{moment:%b %d}" if every >= DAY else f"┴{moment:%H:%M}"
            if start + len(label) <= width and marked.keys().isdisjoint(range(start, start + len(label))):
                cells[start : start + len(label)] = [(letter, _DIM) for letter in label]
        return [marked.get(position, cell) for position, cell in enumerate(cells)]
