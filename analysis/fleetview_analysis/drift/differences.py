"""Two hosts side by side, or one host then and now."""

from collections import Counter, defaultdict

from fleetview_analysis.drift import keys
from fleetview_analysis.drift.members import UNKNOWN
from fleetview_analysis.model.configuration import HostConfig, Setting
from fleetview_core.schemas.drift import Difference
from fleetview_core.util.text import counted
from fleetview_core.util.times import FOREVER, Micros, to_iso


def between(one: HostConfig, other: HostConfig, at: Micros = FOREVER) -> list[Difference]:
    found = _compare(_settings(one, at), _settings(other, at))
    if one.model != other.model:
        found.insert(0, Difference(key="gpu.model", label="GPU", risk="high", a=one.model, b=other.model, since=None))
    return found


def over_time(config: HostConfig, since: Micros) -> list[Difference]:
    """A key first reported after `since` is compared from its first value."""
    found = _compare(_settings(config, since), _settings(config, FOREVER))
    return [one for one in found if one["a"] is not None and one["b"] is not None]


def _settings(config: HostConfig, at: Micros) -> dict[str, Setting]:
    """By key, with the GPUs' values put together."""
    present, by_key = config.components, defaultdict(list)
    for (component, key), timeline in config.settings.items():
        setting = config.setting(key, at, component) or timeline[0]
        if component in present and setting.value != UNKNOWN:
            by_key[key].append(setting)
    return {key: Setting(max(one.since for one in found), _spelled(found)) for key, found in by_key.items()}


def _spelled(settings: list[Setting]) -> str:
    counts = Counter(sorted(setting.value for setting in settings)).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{value} ({counted(n, 'GPU')})" for value, n in counts)


def _compare(first: dict[str, Setting], second: dict[str, Setting]) -> list[Difference]:
    found = []
    for key in sorted(
        first.keys() | second.keys(), key=lambda key: (key not in first or key not in second, keys.rank(key))
    ):
        a, b = first.get(key), second.get(key)
        if not (a and b and a.value == b.value):
            found.append(
                Difference(
                    key=key,
                    label=keys.label_of(key),
                    risk=keys.risk_of(key),
                    a=a.value if a else None,
                    b=b.value if b else None,
                    since=to_iso(max(a.since, b.since)) if a and b else None,
                )
            )
    return found
