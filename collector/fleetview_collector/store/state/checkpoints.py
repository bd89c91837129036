"""Keeps what evaluation has concluded about each host, so that a start need not read its history again."""

import contextlib
from collections.abc import Container, Mapping
from dataclasses import replace

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.evaluation import HostEvalState
from fleetview_collector.store.db.database import replace_rows

TABLE = "host_evaluation"
_DECODER = msgspec.json.Decoder(HostEvalState)


def load(cursor: Cursor, hosts: Container[str]) -> dict[str, HostEvalState]:
    found = {}
    for host, state in cursor.execute(f"SELECT host, state FROM {TABLE}").fetchall():
        # Another release's may not fit. The host is then diagnosed from its whole history.
        with contextlib.suppress(msgspec.DecodeError):
            if host in hosts:
                found[host] = _DECODER.decode(state)
    return found


def save(cursor: Cursor, before: Mapping[str, HostEvalState], after: Mapping[str, HostEvalState]) -> None:
    """Call it in the transaction that stores these hosts' incidents."""
    rows = [
        {"host": host, "state": msgspec.json.encode(state).decode()}
        for host, state in after.items()
        if host not in before or _has_changed(before[host], state)
    ]
    replace_rows(cursor, TABLE, "host", rows)


def _has_changed(before: HostEvalState, after: HostEvalState) -> bool:
    """Three fields move at every diagnosis. An old value in one of them costs at most one more diagnosis."""
    return after != replace(
        before, diagnosed=after.diagnosed, last_seen=after.last_seen, fleet_reported_until=after.fleet_reported_until
    )
