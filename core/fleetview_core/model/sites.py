"""Names across sites. One host name at two sites is two hosts, each written `SITE/HOST`."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from fleetview_core.util import times
from fleetview_core.util.times import HOUR, Micros

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z"
# An archive is brought up to date hourly.
_USUAL_LAG = 2 * HOUR

Row = TypeVar("Row", bound=Mapping[str, Any])


def full_name(site: str, host: str) -> str:
    return f"{site}/{host}"


def hosts_at(site: str, names: list[str] | None) -> list[str] | None:
    """A bare name stands for that host at every site."""
    return None if names is None else [name.removeprefix(f"{site}/") for name in names]


def with_full_names(rows: Iterable[Row]) -> list[Row]:
    """For showing rows that may have a `site` beside their `host` or `hosts`."""

    def renamed(row: dict[str, Any]) -> dict[str, Any]:
        if "site" in row and "host" in row:
            row["host"] = full_name(row["site"], row["host"])
        if "site" in row and "hosts" in row:
            row["hosts"] = [full_name(row["site"], host) for host in row["hosts"]]
        return row

    return [cast(Row, renamed(dict(row))) for row in rows]


def behind(ends: Mapping[str, str], until: str, allowed: Micros = _USUAL_LAG) -> dict[str, str]:
    """The sites whose archive ends well before that time."""
    oldest = times.from_iso(until) - min(allowed, _USUAL_LAG)
    return {site: end for site, end in ends.items() if times.from_iso(end) < oldest}
