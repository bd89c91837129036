"""What the store remembers of its archive, so that retention knows what is safe while the archive is away."""

import secrets
from collections.abc import Sequence

import msgspec
from duckdb import DuckDBPyConnection as Cursor
from msgspec import Struct

from fleetview_collector.store.db.database import get_meta, set_meta, transaction
from fleetview_core.util.times import Micros

_KEY = "archive"


class Progress(Struct):
    # Tells this store's files from those of the site's other collectors.
    collector: str
    destination: str
    # Of the last manifest that is known to have been written.
    generation: str = ""
    as_of: Micros = 0
    # Other generations of its own: one that may have been written, and those of earlier destinations.
    attempted: str = ""
    elsewhere: list[str] = []
    predecessors: list[str] = []
    begins: Micros = 0
    # By Hive path: the version that it holds.
    published: dict[str, str] = {}
    # The archive has all that was committed before this position in the change feed.
    position: Micros = 0

    def wrote(self, generation: str) -> bool:
        return generation in (self.generation, self.attempted, *self.elsewhere)

    def succeed_itself(self, at: Micros) -> None:
        """What the archive has under its old name stays as it is."""
        self.predecessors.append(self.collector)
        self.collector, self.begins, self.generation = _new_name(), at, ""


def stored(cursor: Cursor) -> Progress | None:
    text = get_meta(cursor, _KEY)
    return msgspec.json.decode(text, type=Progress) if text else None


def _new_name() -> str:
    return secrets.token_hex(6)


def load(cursor: Cursor, destination: str) -> Progress:
    """With no destination, it has stopped archiving."""
    progress = stored(cursor) or Progress(_new_name(), "")
    if progress.destination != destination:
        progress.elsewhere += filter(None, (progress.generation, progress.attempted))
        progress.destination, progress.generation, progress.attempted, progress.as_of = destination, "", "", 0
        forget(cursor, progress)
    return progress


def forget(cursor: Cursor, progress: Progress) -> None:
    """Every sealed file waits again, until the archive is seen to have it."""
    progress.published.clear()
    progress.position = 0
    with transaction(cursor):
        cursor.execute("DELETE FROM archived_file")
        set_meta(cursor, _KEY, msgspec.json.encode(progress).decode())


def save(cursor: Cursor, progress: Progress, uploaded: Sequence[str] = (), removed: Sequence[str] = ()) -> None:
    with transaction(cursor):
        cursor.execute("INSERT INTO archived_file SELECT unnest(?::VARCHAR[])", [list(uploaded)])
        cursor.execute("DELETE FROM archived_file WHERE name NOT IN (SELECT name FROM sealed_file WHERE raw)")
        cursor.execute("DELETE FROM replaced_file WHERE name IN (SELECT unnest(?::VARCHAR[]))", [list(removed)])
        set_meta(cursor, _KEY, msgspec.json.encode(progress).decode())
