"""The filter language as SQL conditions. What the operator typed travels only in parameters."""

from collections.abc import Callable
from typing import Any

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.evaluation.detectors.detector import Lookups
from fleetview_collector.store.db import schema
from fleetview_core.catalog.events import MILESTONES, EventKind
from fleetview_core.schemas.filters import HOST_FIELDS, Term

Condition = tuple[str, dict[str, Any]]


def for_incidents(cursor: Cursor, bench: Lookups, terms: list[Term], is_open: str) -> Condition:
    texts = {
        None: "concat_ws(' ', id, cause, severity, episode->>'owner', episode->>'summary')",
        "cause": "cause",
        "severity": "severity",
        "owner": "(episode->>'owner')",
        "state": f"CASE WHEN {is_open} THEN 'open' ELSE 'closed' END",
    }

    def by_text(term: Term, name: str) -> Condition:
        if term.field == "code":
            return f"list_has_any({schema.CODES}::VARCHAR[], ${name}::VARCHAR[])", {name: list(term.words)}
        if term.field == "remedy":
            return f"list_contains(${name}::VARCHAR[], {schema.REMEDY})", {name: list(term.words)}
        return _contains(texts[term.field], name), {name: list(term.words)}

    return _combined(cursor, bench, terms, "list_has_any(hosts, ${}::VARCHAR[])", by_text)


def for_events(cursor: Cursor, bench: Lookups, terms: list[Term]) -> Condition:
    kinds = cursor.execute("SELECT DISTINCT kind, code FROM driver_event").fetchall() if terms else []
    errors = ((kind, code) for kind, code in kinds if EventKind(kind) not in MILESTONES)
    meanings = {f"{kind} {code or ''}": (code, bench.xids.explain(EventKind(kind), code)) for kind, code in errors}

    def by_text(term: Term, name: str) -> Condition:
        fitting = []
        for key, (code, meaning) in meanings.items():
            fields = {"code": str(code), "cause": meaning.cause, "severity": meaning.severity, "owner": meaning.owner}
            fields["remedy"] = meaning.action
            if term.is_in([fields.get(term.field)] if term.field else [key, meaning.name, meaning.cause]):
                fitting.append(key)
        known = f"list_contains(${name}::VARCHAR[], concat(kind, ' ', code))"
        if term.field:
            return known, {name: fitting}
        said = _contains("concat_ws(' ', message, pci, gpu)", f"{name}_words")
        return f"{known} OR {said}", {name: fitting, f"{name}_words": list(term.words)}

    return _combined(cursor, bench, terms, "host IN (SELECT unnest(${}::VARCHAR[]))", by_text)


def _contains(text: str, name: str) -> str:
    return f"len(list_filter(${name}::VARCHAR[], lambda word: contains(lower({text}), word))) > 0"


def _combined(
    cursor: Cursor, bench: Lookups, terms: list[Term], on_hosts: str, by_text: Callable[[Term, str], Condition]
) -> Condition:
    conditions, parameters = ["true"], {}
    for number, term in enumerate(terms):
        either = []
        if term.field is None or term.field in HOST_FIELDS:
            either.append(on_hosts.format(f"hosts{number}"))
            parameters[f"hosts{number}"] = _hosts(cursor, bench, term)
        if term.field not in HOST_FIELDS:
            condition, more = by_text(term, f"text{number}")
            either.append(condition)
            parameters |= more
        conditions.append(f"{'NOT ' * term.negated}({' OR '.join(either)})")
    return " AND ".join(conditions), parameters


def _hosts(cursor: Cursor, bench: Lookups, term: Term) -> list[str]:
    """By what they are like now."""
    found = []
    for config in bench.configurations.of(cursor):
        driver = config.setting("driver.version")
        fields = {"pool": config.pool, "driver": driver.value if driver else None}
        value = config.model if term.field == "model" else fields.get(term.field or "", config.host)
        found += [config.host] if config.host in term.hosts or term.is_in([value]) else []
    return found
