"""Seals readings, expires old data and checks the sealed files, in a thread of its own."""

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fleetview_collector.evaluation.loops import Evaluation
from fleetview_collector.model.health import ARCHIVE, SEALING, Health
from fleetview_collector.store import upkeep
from fleetview_collector.store.db import feed, layout
from fleetview_collector.store.db.database import get_meta, quoted, scalar, set_meta
from fleetview_collector.store.expiry import Expiry
from fleetview_collector.store.samples import inventory, retention, sealing
from fleetview_collector.store.state import archive_progress
from fleetview_collector.store.store import Store
from fleetview_core.config.settings import Settings
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted
from fleetview_core.util.times import DAY, FOREVER, SECOND, Micros

ROUND_SECONDS = 20
# An hour is sealed once its stragglers have stopped coming.
QUIET = 30 * SECOND
# A read that began before a file was let go may still need it.
LINGER_SECONDS = 120
# Each with its rollup.
FILES_CHECKED_A_ROUND = 8
DAYS_SEARCHED_A_ROUND = 8
# A longer pause between two runs may be a wrong clock.
LONGEST_DOWNTIME = DAY


class Housekeeper:
    def __init__(self, store: Store, settings: Settings, health: Health, evaluation: Evaluation) -> None:
        self._cursor, self._data, self._write = (
            store.database.cursor(),
            store.database.folder.resolve(),
            store.database.write,
        )
        self._database = store.database
        self._clock, self._settings, self._health, self._evaluation = store.clock, settings, health, evaluation
        self._thread, self._stop, self._lock = ThreadPoolExecutor(1, "housekeeper"), threading.Event(), asyncio.Lock()
        # When each file was found to be no longer wanted. At a start nobody is reading.
        self._lingering: dict[Path, float] = dict.fromkeys(
            retention.discarded(self._cursor, self._data), -LINGER_SECONDS
        )
        self._expiry = Expiry(store, settings, self._cursor, self._stop)
        # The last sealed file whose checksum was checked. A start at random gives each its turn despite restarts.
        self._checked = scalar(self._cursor, "SELECT name FROM sealed_file USING SAMPLE 1") or ""
        # By day: when its folder had last changed, as of its last search for unknown files.
        self._searched: dict[str, int] = {}
        stopped = int(get_meta(self._cursor, "aged_upto") or self._clock())
        self._aged = min(self._clock(), stopped + LONGEST_DOWNTIME), time.monotonic()

    async def run_forever(self) -> None:
        while True:
            with contextlib.suppress(FleetviewError):
                await self.round(seal_everything=False)
            await asyncio.sleep(ROUND_SECONDS)

    async def round(self, seal_everything: bool) -> None:
        run = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        async with self._lock:
            try:
                # First, since it makes room, and sealing needs some.
                await run(self._tidy)
                # What a crash left frozen goes first.
                for _ in range(2 if seal_everything else 1):
                    if seal_everything or await run(upkeep.is_seal_due, self._cursor, self._clock(), QUIET):
                        await run(self._write, sealing.freeze)
                    if not await run(upkeep.is_frozen_analysed, self._cursor):
                        await self._evaluation.catch_up(replay=False)
                    await run(sealing.seal, self._database, self._cursor, self._stop)
            except Exception as error:
                raise FleetviewError(self._health.failed(SEALING, "Sealing fails:", error)) from None
            self._health.report(SEALING, None)

    def close(self) -> None:
        self._stop.set()
        self._thread.shutdown(cancel_futures=True)

    def _tidy(self) -> None:
        kept, is_archiving = self._settings.retention, self._is_archiving()
        aged = self._age()
        due = retention.due(self._cursor, self._data, kept, aged, is_archiving)
        if due.thinned or due.dropped:
            self._write(retention.expire, due, retention.raw_cutoff(kept, aged))
            self._expiry.process_lists(retention.raw_cutoff(kept, aged))
        what = "with the readings that are not yet archived" if is_archiving else "alone"
        too_large = f"The database {what} exceeds retention.disk_gib ({kept.disk_gib:g}). Raise it."
        self._health.report("budget", too_large if due.over else None)
        now = time.monotonic()
        self._lingering = {
            path: self._lingering.get(path, now) for path in retention.discarded(self._cursor, self._data)
        }
        self._set_aside_unknown_files()
        retention.remove(
            self._database, {path for path, since in self._lingering.items() if now - since >= LINGER_SECONDS}
        )
        progress = archive_progress.stored(self._cursor) if is_archiving else None
        self._expiry.run(aged, progress.position if progress else FOREVER)
        # Last, so that a full disk does not stop the steps that make room.
        self._write(feed.trim, self._evaluation.consumers)
        self._write(set_meta, "aged_upto", self._aged[0])
        # A folder from an earlier release has sealed files, and no copy of their names yet.
        if not (self._data / layout.INVENTORY).exists() and scalar(self._cursor, "SELECT count(*) FROM sealed_file"):
            inventory.save(self._cursor, self._data)
        self._check_some_files()
        strays, damaged = len(list(self._data.glob(f"{layout.UNKNOWN}/*/*"))), sorted(self._data.glob("damaged/*"))
        self._health.report(
            "unknown",
            f"Moved {counted(strays, 'sealed file')} that the database does not know to {self._data / layout.UNKNOWN}. "
            "To take their readings back, stop the collector and run `fleetview collector --rebuild`."
            if strays
            else None,
        )
        self._health.report(
            "damaged",
            f"Set aside {counted(len(damaged), 'damaged file')} of readings, such as {damaged[0]}. The rest still "
            "answers. Check the disk, then empty that folder."
            if damaged
            else None,
        )

    def _is_archiving(self) -> bool:
        """A forgotten flag must not cost the readings that wait."""
        if self._settings.archive.url:
            return True
        before = archive_progress.stored(self._cursor)
        if not (before and before.destination):
            return False
        self._health.report(
            ARCHIVE,
            f"It has archived to {before.destination.rpartition(' ')[0]}, and now has no --archive. Readings are kept "
            "until it has again, or until you run `fleetview archive stop`.",
        )
        return True

    def _age(self) -> Micros:
        """The time by which readings age. A clock that jumps ahead is followed at only twice the speed of time."""
        (before, ticks), now = self._aged, time.monotonic()
        self._aged = before + max(0, min(self._clock() - before, round(2 * (now - ticks) * SECOND))), now
        return min(self._aged[0], self._clock())

    def _set_aside_unknown_files(self) -> None:
        """A folder's time changes when a file is put there."""
        if not (root := self._data / "sealed").exists():
            return
        with os.scandir(root) as entries:
            days = {entry.name: entry.stat().st_mtime_ns for entry in entries if entry.is_dir()}
        changed = [day for day, at in days.items() if self._searched.get(day) != at]
        for day in sorted(changed, key=days.__getitem__)[-DAYS_SEARCHED_A_ROUND:]:
            retention.set_aside(self._data, retention.unknown(self._cursor, root / day))
            self._searched[day] = days[day]

    def _check_some_files(self) -> None:
        following = f"SELECT name FROM sealed_file WHERE name > ? ORDER BY name LIMIT {FILES_CHECKED_A_ROUND}"
        names = [name for (name,) in self._cursor.execute(following, [self._checked]).fetchall()]
        if len(names) < FILES_CHECKED_A_ROUND:
            names += [name for (name,) in self._cursor.execute(following, [""]).fetchall()]
        if not names:
            return
        self._checked, condition = names[-1], f"name IN ({', '.join(map(quoted, names))})"
        # A query has set these aside, and they may still be listed.
        if aside := {path.name.partition(".")[0] for path in self._data.glob("damaged/*")}:
            condition += f" OR split_part(name, '/', 2) IN ({', '.join(map(quoted, aside))})"
        for file in retention.listed_among(self._cursor, condition):
            if not file.is_sound():
                file.set_aside()
                self._write(upkeep.unlist, file)
