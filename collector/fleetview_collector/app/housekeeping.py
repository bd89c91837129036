"""Seals readings, expires old ones and checks the sealed files, in a thread of its own."""

import asyncio
import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fleetview_collector.evaluation.loops import Evaluation
from fleetview_collector.model.health import ARCHIVE, SEALING, Health
from fleetview_collector.store import upkeep
from fleetview_collector.store.db import feed, layout
from fleetview_collector.store.db.database import get_meta, set_meta
from fleetview_collector.store.samples import inventory, retention, sealed, sealing
from fleetview_collector.store.state import archive_progress
from fleetview_collector.store.store import Store
from fleetview_core.config.settings import Settings
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted
from fleetview_core.util.times import DAY, SECOND, Micros

ROUND_SECONDS = 20
# An hour is sealed once its stragglers have stopped coming.
QUIET = 30 * SECOND
# A read that began before a file was let go may still need it.
LINGER_SECONDS = 120
FILES_CHECKED_A_ROUND = 16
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
            retention.unlisted(self._cursor, self._data)[0], -LINGER_SECONDS
        )
        self._unchecked: list[sealed.File] = []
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
        over = self._write(retention.expire, self._data, kept, self._age(), is_archiving)
        what = "with the readings that are not yet archived" if is_archiving else "alone"
        too_large = f"The database {what} exceeds retention.disk_gib ({kept.disk_gib:g}). Raise it."
        self._health.report("budget", too_large if over else None)
        now = time.monotonic()
        discarded, unknown = retention.unlisted(self._cursor, self._data)
        self._lingering = {path: self._lingering.get(path, now) for path in discarded}
        retention.set_aside(self._data, unknown)
        self._write(
            retention.remove, {path for path, since in self._lingering.items() if now - since >= LINGER_SECONDS}
        )
        # Last, so that a full disk does not stop the steps that make room.
        self._write(feed.trim, self._evaluation.consumers)
        self._write(set_meta, "aged_upto", self._aged[0])
        # A folder from an earlier release has sealed files, and no copy of their names yet.
        if not (self._data / layout.INVENTORY).exists() and sealed.listed(self._cursor, rollups=True):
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

    def _check_some_files(self) -> None:
        listed = {file for rollups in (False, True) for file in sealed.listed(self._cursor, rollups=rollups)}
        self._unchecked = self._unchecked or random.sample(sorted(listed), len(listed))
        chosen, self._unchecked = self._unchecked[:FILES_CHECKED_A_ROUND], self._unchecked[FILES_CHECKED_A_ROUND:]
        aside = {path.name for path in self._data.glob("damaged/*")}
        chosen += [file for file in listed if file.path.name in aside]
        for file in (file for file in listed.intersection(chosen) if not file.is_sound()):
            file.set_aside()
            self._write(upkeep.unlist, file)
