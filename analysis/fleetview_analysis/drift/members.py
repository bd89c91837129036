"""A host's configuration in the form that is compared: one timeline a key, with its GPUs' values side by side."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from fleetview_analysis.drift import keys
from fleetview_analysis.model.configuration import HostConfig, Setting, Timeline
from fleetview_core.catalog.components import GPU, THE_HOST, Component
from fleetview_core.config.baseline import Baseline, Expectation
from fleetview_core.util.times import Micros

UNKNOWN = "unknown"

# Each value with how many GPUs have it, the commonest first. Empty while it is unknown.
Values = tuple[tuple[str, int], ...]


class KeySeries(NamedTuple):
    key: str
    # Given only for a GPU's key on a host with several models, whose GPUs are compared model by model.
    model: str = ""


class KeyValue(NamedTuple):
    since: Micros
    values: Values
    # The host's commonest value before it took on this one, and when it did.
    before: str | None = None
    moved: Micros = 0


class PeerGroup(NamedTuple):
    pool: str | None
    model: str | None


def step_at(steps: list[KeyValue], at: Micros) -> KeyValue | None:
    position = bisect_right(steps, at, key=lambda step: step.since)
    return steps[position - 1] if position and steps[position - 1].values else None


class ComparedHost:
    """Never changed once made. After `left` a host that no longer reports has no say and no drift."""

    def __init__(self, config: HostConfig, left: Micros | None = None) -> None:
        self.config, self.left, self.host = config, left, config.host
        self.group = PeerGroup(config.pool, config.model)
        mixed = len({gpu.model for gpu in config.gpus if gpu.model}) > 1
        models = {THE_HOST: ""} | {GPU(gpu.id): (gpu.model or "") if mixed else "" for gpu in config.gpus}
        self._timelines: defaultdict[KeySeries, dict[Component, Timeline]] = defaultdict(dict)
        for (component, key), timeline in config.settings.items():
            if component in models:
                # A driver is unloaded for a moment at every boot; one that stays so is `driver-not-loaded`.
                loaded = tuple(one for one in timeline if one.value != "none") if key == keys.DRIVER else timeline
                self._timelines[KeySeries(key, models[component])][component] = loaded
        self.steps_by_series = {series: self._steps(timelines) for series, timelines in self._timelines.items()}

    def settings(self, series: KeySeries, at: Micros) -> dict[Component, Setting]:
        found = {}
        for component, timeline in self._timelines.get(series, {}).items():
            position = bisect_right(timeline, at, key=lambda setting: setting.since)
            if position and timeline[position - 1].value != UNKNOWN:
                found[component] = timeline[position - 1]
        return found

    def _steps(self, timelines: dict[Component, Timeline]) -> list[KeyValue]:
        first, *others = timelines.values()
        moments: Iterable[tuple[Micros, Values]]
        if all(other == first for other in others):
            moments = ((at, () if value == UNKNOWN else ((value, len(timelines)),)) for at, value in first)
        else:
            moments = _merged(timelines)
        steps: list[KeyValue] = []
        usual, before, moved = None, None, 0
        for at, values in moments:
            if values and usual not in (None, values[0][0]):
                before, moved = usual, at
            usual = values[0][0] if values else usual
            if not steps or steps[-1].values != values:
                steps.append(KeyValue(at, values, before, moved))
        return [*steps, KeyValue(self.left, ())] if self.left and steps and steps[-1].since < self.left else steps


def _merged(timelines: dict[Component, Timeline]) -> Iterable[tuple[Micros, Values]]:
    held: dict[Component, str] = {}
    changes = [
        (setting.since, component, setting.value) for component, timeline in timelines.items() for setting in timeline
    ]
    for at, together in groupby(sorted(changes, key=lambda change: change[0]), key=lambda change: change[0]):
        held.update((component, value) for _, component, value in together)
        counts = Counter(value for value in held.values() if value != UNKNOWN)
        yield at, tuple(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])))


class Terms:
    """What a baseline says to the hosts that the same sections cover."""

    def __init__(self, covering: Baseline) -> None:
        self._baseline = covering
        self._measures: dict[str, Expectation | bool] = {}

    def ignores(self, key: str) -> bool:
        return self._baseline.ignores(key)

    def measure(self, key: str) -> Expectation | bool:
        """What the key is held to: an expectation, its peers (True), or nothing."""
        if key not in self._measures:
            about, baseline = keys.about(key), self._baseline
            settled = about.follows_driver and (baseline.ignores(keys.DRIVER) or baseline.expectation(keys.DRIVER))
            by_peers = not (about.upcoming or settled)
            self._measures[key] = not baseline.ignores(key) and (baseline.expectation(key) or by_peers)
        return self._measures[key]


def terms_by_host(baseline: Baseline, members: Iterable[ComparedHost]) -> dict[str, Terms]:
    shared: dict[tuple[int, ...], Terms] = {}
    found = {}
    for member in members:
        covering = baseline.covering(member.host, *member.group)
        identity = tuple(map(id, covering.sections))
        found[member.host] = shared.get(identity) or shared.setdefault(identity, Terms(covering))
    return found
