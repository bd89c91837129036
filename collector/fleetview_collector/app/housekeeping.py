"""Seals readings, expires old ones and checks the sealed files, in a thread of its own."""

import asyncio
import contextlib
import logging
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.store.db import layout
from fleetview_collector.store.db.database import Database, get_meta, scalar, set_meta
from fleetview_collector.store.samples import inventory, retention, sealed, sealing
from fleetview_collector.store.state import archive_progress
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError, first_line
from fleetview_core.util.text import counted
from fleetview_core.util.times import DAY, HOUR, MINUTE, SECOND, Micros

log = logging.getLogger(__name__)

ROUND_SECONDS = 20
# An hour is sealed once its stragglers have stopped coming.
QUIET = 30 * SECOND
LONGEST_UNSEALED, MOST_UNSEALED_ROWS = 65 * MINUTE, 30_000_000
# A read that began before a file was let go may still need it.
LINGER_SECONDS = 120
FILES_CHECKED_A_ROUND = 16
# A longer pause between two runs may be a wrong clock.
LONGEST_DOWNTIME = DAY


class Housekeeper:
    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        self._cursor, self._data, self._pipeline = database.cursor(), database.folder.resolve(), pipeline
        self._thread, self._stop, self._lock = ThreadPoolExecutor(1, "housekeeper"), threading.Event(), asyncio.Lock()
        # When each file was found to be no longer wanted. At a start nobody is reading.
        self._lingering: dict[Path, float] = dict.fromkeys(
            retention.unlisted(self._cursor, self._data)[0], -LINGER_SECONDS
        )
        self._unchecked: list[sealed.File] = []
        stopped = int(get_meta(self._cursor, "aged_upto") or times.now())
        self._aged = min(times.now(), stopped + LONGEST_DOWNTIME), time.monotonic()

    async def run_forever(self) -> None:
        while True:
            with contextlib.suppress(FleetviewError):
                await self.round(seal_everything=False)
            await asyncio.sleep(ROUND_SECONDS)

    async def round(self, seal_everything: bool) -> None:
        loop, pipeline = asyncio.get_running_loop(), self._pipeline
        async with self._lock:
            try:
                # First, since it makes room, and sealing needs some.
                await loop.run_in_executor(self._thread, self._tidy)
                # What a crash left frozen goes first.
                for _ in range(2):
                    if seal_everything or await loop.run_in_executor(self._thread, self._is_due):
                        await pipeline.in_writers_thread(sealing.freeze)
                    if not await loop.run_in_executor(self._thread, self._is_analysed):
                        await pipeline.analyze()
                    await loop.run_in_executor(self._thread, sealing.seal, self._cursor, self._data, self._stop)
                    if not seal_everything:
                        break
            except Exception as error:
                message = f"Sealing fails: {first_line(error)}"
                if pipeline.complaints.get("sealing") != message:
                    log.error("%s", message)
                pipeline.complaints["sealing"] = message
                raise FleetviewError(message) from None
            pipeline.complaints.pop("sealing", None)

    def close(self) -> None:
        self._stop.set()
        self._thread.shutdown(cancel_futures=True)

    def _is_due(self) -> bool:
        now = times.now()
        self._cursor.execute(
            """SELECT count(*), count(*) FILTER (ts < $hour), min(arrived), max(arrived) FILTER (ts < $hour)
            FROM reading""",
            {"hour": now // HOUR * HOUR},
        )
        rows, of_past_hours, first, straggler = self._cursor.fetchall()[0]
        if rows and (rows >= MOST_UNSEALED_ROWS or now - first >= LONGEST_UNSEALED):
            return True
        return bool(of_past_hours * 2 > rows and now - straggler >= QUIET)

    def _is_analysed(self) -> bool:
        """Analysis finds new readings by their arrival, which sealed ones do not keep."""
        arrived = scalar(self._cursor, "SELECT max(arrived) FROM frozen_reading") or 0
        return all(int(get_meta(self._cursor, key) or 0) >= arrived for key in ("spans_upto", "anomalies_upto"))

    def _tidy(self) -> None:
        kept, complaints = self._pipeline.bench.settings.retention, self._pipeline.complaints
        complaints.pop("budget", None)
        is_archiving = self._is_archiving()
        if retention.expire(self._cursor, self._data, kept, self._age(), is_archiving):
            what = "with the readings that are not yet archived" if is_archiving else "alone"
            complaints["budget"] = f"The database {what} exceeds retention.disk_gib ({kept.disk_gib:g}). Raise it."
        now = time.monotonic()
        discarded, unknown = retention.unlisted(self._cursor, self._data)
        self._lingering = {path: self._lingering.get(path, now) for path in discarded}
        retention.set_aside(self._data, unknown)
        retention.remove(
            self._cursor, {path for path, since in self._lingering.items() if now - since >= LINGER_SECONDS}
        )
        # Last, so that a full disk does not stop the steps that make room.
        set_meta(self._cursor, "aged_upto", self._aged[0])
        # A folder from an earlier release has sealed files, and no copy of their names yet.
        if not (self._data / layout.INVENTORY).exists() and scalar(self._cursor, "SELECT count(*) FROM sealed_file"):
            inventory.save(self._cursor, self._data)
        self._check_some_files()
        complaints.pop("unknown", None)
        if strays := len(list(self._data.glob(f"{layout.UNKNOWN}/*/*"))):
            complaints["unknown"] = (
                f"Moved {counted(strays, 'sealed file')} that the database does not know to "
                f"{self._data / layout.UNKNOWN}. To take their readings back, stop the collector and run "
                "`fleetview collector --rebuild`."
            )
        complaints.pop("damaged", None)
        if damaged := sorted(self._data.glob("damaged/*")):
            complaints["damaged"] = (
                f"Set aside {counted(len(damaged), 'damaged file')} of readings, such as {damaged[0]}. The rest still "
                "answers. Check the disk, then empty that folder."
            )

    def _is_archiving(self) -> bool:
        """A forgotten flag must not cost the readings that wait."""
        if self._pipeline.bench.settings.archive.url:
            return True
        before = archive_progress.stored(self._cursor)
        if not (before and before.destination):
            return False
        self._pipeline.complaints["archive"] = (
            f"It has archived to {before.destination.rpartition(' ')[0]}, and now has no --archive. Readings are kept "
            "until it has again, or until you run `fleetview archive stop`."
        )
        return True

    def _age(self) -> Micros:
        """The time by which readings age. A clock that jumps ahead is followed at only twice the speed of time."""
        (before, ticks), now = self._aged, time.monotonic()
        self._aged = before + max(0, min(times.now() - before, round(2 * (now - ticks) * SECOND))), now
        return min(self._aged[0], times.now())

    def _check_some_files(self) -> None:
        listed = {file for rollups in (False, True) for file in sealed.listed(self._cursor, rollups=rollups)}
        self._unchecked = self._unchecked or random.sample(sorted(listed), len(listed))
        chosen, self._unchecked = self._unchecked[:FILES_CHECKED_A_ROUND], self._unchecked[FILES_CHECKED_A_ROUND:]
        aside = {path.name for path in self._data.glob("damaged/*")}
        chosen += [file for file in listed if file.path.name in aside]
        for file in (file for file in listed.intersection(chosen) if not file.is_sound()):
            file.set_aside()
            name, is_rollup = f"{file.path.parent.name}/{file.path.name.partition('.')[0]}", ".rollup" in file.path.name
            gone = "rollup_bytes = 0" if is_rollup else "raw = false"
            self._cursor.execute(f"UPDATE sealed_file SET {gone} WHERE name = ?", [name])
