"""Where several collectors of one site know a host, one of them is responsible for it at each time."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from fleetview_analysis.model import periods
from fleetview_analysis.model.periods import Period
from fleetview_core.util.times import FOREVER, Micros


class Coverage(NamedTuple):
    """One collector's knowledge of one host."""

    begins: Micros
    as_of: Micros
    first_seen: Micros | None
    last_seen: Micros | None


def owned_periods(coverages: Mapping[str, Coverage]) -> dict[str, list[Period]]:
    """By collector. A host's silence counts only at the collector that it reported to last."""
    edges = sorted({time for coverage in coverages.values() for time in coverage if time is not None})
    found: dict[str, list[Period]] = {name: [] for name in coverages}
    for since, until in itertools.pairwise(edges):
        if covering := [name for name, one in coverages.items() if one.begins <= since < one.as_of]:
            found[max(covering, key=lambda name: (_claim(coverages[name], since), name))].append((since, until))
    return {name: periods.union(own) for name, own in found.items()}


def _claim(coverage: Coverage, at: Micros) -> tuple[int, Micros]:
    first, last = coverage.first_seen or FOREVER, coverage.last_seen or 0
    if first <= at < last:
        # A collector that had the host before and after, such as over a move and back, did not have it in between.
        return 2, -last
    return (1, last) if first <= at else (0, coverage.as_of)
