"""Uploads sealed readings, and keeps each day's index of them."""

import asyncio
import contextlib
import io
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from fleetview_collector.archive import export, layout
from fleetview_collector.archive.bucket import Bucket, Missing
from fleetview_collector.archive.layout import READINGS, Damaged, Manifest, Part, SampleFile
from fleetview_core.model.facts import stable_id

# Runs a function of a cursor in the store's thread.
InStore = Callable[..., Awaitable[Any]]


class SampleUploads:
    """For one update."""

    def __init__(self, bucket: Bucket, in_store: InStore, before: Manifest, scratch: Path, afresh: bool) -> None:
        self._bucket, self._in_store, self._before = bucket, in_store, before
        self._scratch, self._afresh = scratch, afresh
        # The names of the sealed files that the indexes now cover.
        self.uploaded: list[str] = []

    async def run_all(self, update: export.Update) -> dict[str, dict[str, Part]]:
        """Returns each day's index, by table."""
        return {table: await self._run(update, table) for table in READINGS}

    async def _run(self, update: export.Update, table: str) -> dict[str, Part]:
        before = self._before
        days, present = before.parts(table), await self._present(table) if self._afresh else {}
        new: defaultdict[str, list[export.Waiting]] = defaultdict(list)
        for one in (one for one in update.samples if one.kind.view == table):
            new[one.name.partition("/")[0]].append(one)
        gone = set(map(before.sample_path, update.replaced))
        changed = new.keys() | {name.partition("/")[0] for name in update.replaced}
        for day in sorted(changed | present.keys() | (days.keys() if self._afresh else set())):
            files = await self._indexed(days.pop(day, None))
            for one in new[day]:
                files |= {file.path: file for file in [await self._upload(one)] if file}
            if self._afresh:
                files = await self._as_they_are(files, present.get(day, set()), new[day])
            kept = (file for file in files.values() if file.path not in gone)
            if index := sorted(kept, key=lambda file: (file.since, file.path)):
                content = msgspec.json.encode(index)
                path = before.version_path(table, day, stable_id(content.decode())[:16])
                days[day] = Part(path, sum(file.rows for file in index), index[0].since, max(f.until for f in index))
                await self._bucket.put(path, content)
        return days

    def _path(self, one: export.Waiting, collector: str | None = None) -> str:
        return self._before.sample_path(one.name, collector, one.kind.view)

    async def _indexed(self, index: Part | None) -> dict[str, SampleFile]:
        try:
            listed = layout.index_from(index.path, await self._bucket.get_listed(index.path)) if index else []
        except Damaged:
            if not self._afresh:
                raise
            listed = []
        return {file.path: file for file in listed}

    async def _upload(self, one: export.Waiting) -> SampleFile | None:
        file: SampleFile | None = await self._in_store(export.describe, one, self._path(one))
        if file is None:
            # A rewritten one comes with the next update.
            if one.file.path.exists():
                one.file.set_aside()
            return None
        self.uploaded.append(one.name)
        for predecessor in self._before.predecessors:
            if await self._bucket.has(self._path(one, predecessor)):
                return None
        if file.rows and (self._afresh or not await self._bucket.has(file.path)):
            await self._bucket.put(file.path, await self._in_store(export.samples, one, self._scratch))
        return file if file.rows else None

    async def _present(self, table: str) -> dict[str, set[str]]:
        """This collector's files, by day."""
        found: dict[str, set[str]] = {}
        for path in await self._bucket.paths(self._before.readings(table)):
            if path.endswith(f"-{self._before.collector}.parquet"):
                found.setdefault(path.split("/")[-2].removeprefix("date="), set()).add(path)
        return found

    async def _as_they_are(
        self, files: dict[str, SampleFile], present: set[str], new: list[export.Waiting]
    ) -> dict[str, SampleFile]:
        """Without those that the archive has lost, and with those that only the index had lost."""
        there = present | {self._path(one) for one in new}
        found = {path: file for path, file in files.items() if path in there}
        for path in present - found.keys():
            with contextlib.suppress(Missing, pl.exceptions.PolarsError, ValueError):
                found[path] = await asyncio.to_thread(_described, path, await self._bucket.get(path))
        return found


def _described(path: str, content: bytes) -> SampleFile:
    frame, time = pl.read_parquet(io.BytesIO(content), columns=["ts", "imported"]), pl.col("ts").dt.epoch("us")
    since, until, imported = frame.select(time.min(), time.max().alias("until"), pl.col("imported").sum()).row(0)
    return SampleFile(path, len(frame), since, until, int(path.split("-")[-3]), imported)
