"""The fields that a filter reads of an incident and of an event. `filters` decides what matches."""

from collections.abc import Callable

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import listings
from fleetview_collector.store.state.listings import EventMatch, IncidentRow
from fleetview_core.catalog.events import EventKind
from fleetview_core.schemas import filters
from fleetview_core.schemas.filters import HOST_FIELDS, TEXT, Fields, Term


def incident_filter(cursor: Cursor, fleet: FleetSnapshot, terms: list[Term]) -> Callable[[IncidentRow], bool]:
    hosts = _hosts(cursor, fleet)

    def keep(row: IncidentRow) -> bool:
        own = [hosts[name] for name in row.hosts if name in hosts]
        fields: Fields = {
            **{field: [value for one in own for value in one[field]] for field in HOST_FIELDS},
            "state": ["open" if row.is_open else "closed"],
            "cause": [row.cause],
            "severity": [row.severity],
            "owner": [row.owner],
            "code": list(map(str, row.codes)),
            "remedy": [row.remedy],
            TEXT: [row.id, row.cause, row.severity, row.owner, row.summary, *row.hosts],
        }
        return filters.matches(terms, fields)

    return keep


def event_matches(cursor: Cursor, fleet: FleetSnapshot, terms: list[Term]) -> list[EventMatch]:
    """There are too many events to try each. But their fields follow from their host and their code."""
    if not terms:
        return []
    hosts, codes = _hosts(cursor, fleet), {pair: _code(fleet, *pair) for pair in listings.error_codes(cursor)}
    return [
        EventMatch(
            [name for name, fields in hosts.items() if term.fits(fields)],
            [pair for pair, fields in codes.items() if term.fits(fields)],
            () if term.field else term.words,
            term.negated,
        )
        for term in terms
    ]


def _hosts(cursor: Cursor, fleet: FleetSnapshot) -> dict[str, Fields]:
    """As they are now."""
    return {
        one.host: {
            "host": [one.host],
            "pool": [one.pool],
            "model": [one.model],
            "driver": [driver.value if (driver := one.setting("driver.version")) else None],
            TEXT: [one.host],
        }
        for one in fleet.configs(cursor)
    }


def _code(fleet: FleetSnapshot, kind: str, code: int | None) -> Fields:
    meaning = fleet.xids.explain(EventKind(kind), code)
    fields = {"code": str(code), "cause": meaning.cause, "severity": meaning.severity, "owner": meaning.owner}
    return {
        **{name: [value] for name, value in fields.items()},
        "remedy": [meaning.action],
        TEXT: [f"{kind} {code or ''}", meaning.name, meaning.cause],
    }
