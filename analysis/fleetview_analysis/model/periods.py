"""Arithmetic on periods of time."""

from bisect import bisect_right
from collections.abc import Iterable

from fleetview_core.util.times import Micros

Period = tuple[Micros, Micros]


def union(periods: Iterable[Period]) -> list[Period]:
    """Sorted, with those that overlap or touch joined."""
    joined: list[Period] = []
    for start, end in sorted(periods):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def within(periods: Iterable[Period], start: Micros, end: Micros) -> list[Period]:
    return [(max(start, first), min(end, last)) for first, last in periods if max(start, first) < min(end, last)]


def length(periods: Iterable[Period]) -> Micros:
    return sum(end - start for start, end in periods)


def split(periods: list[Period], by: list[Period]) -> tuple[list[Period], list[Period]]:
    """The parts of `periods` inside `by`, and those outside. Both must be as `union` gives them."""
    inside, outside = [], []
    position = bisect_right(by, periods[0][0], key=lambda period: period[1]) if periods else 0
    for start, end in periods:
        while position < len(by) and by[position][0] < end:
            first, last = max(start, by[position][0]), min(end, by[position][1])
            if first < last:
                outside += [(start, first)] if start < first else []
                inside.append((first, last))
                start = last
            if by[position][1] > end:
                break
            position += 1
        outside += [(start, end)] if start < end else []
    return inside, outside
