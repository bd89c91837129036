"""Saves and loads how far retention has gone."""

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.cutoffs import Cutoffs
from fleetview_collector.store.db.database import get_meta, set_meta


def load(cursor: Cursor, key: str = "cutoffs") -> Cutoffs:
    return msgspec.json.decode(get_meta(cursor, key) or "{}", type=Cutoffs)


def save(cursor: Cursor, cutoffs: Cutoffs, key: str = "cutoffs") -> None:
    set_meta(cursor, key, msgspec.json.encode(cutoffs).decode())
