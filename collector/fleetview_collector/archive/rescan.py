"""Runs the anomaly rules over archived readings, oldest first, a file at a time, so memory does not grow with them."""

import asyncio
import io
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from fleetview_analysis.anomalies.inputs import METRICS
from fleetview_analysis.anomalies.scan import find_anomalies
from fleetview_analysis.model.incidents import Incident
from fleetview_collector.archive import layout, replica
from fleetview_collector.archive.bucket import Bucket, Missing
from fleetview_collector.archive.layout import SAMPLES, SampleFile
from fleetview_collector.archive.replica import Source
from fleetview_collector.model.selection import Selection
from fleetview_collector.queries import listings
from fleetview_collector.store.samples.sealed import SHARD_KEYS
from fleetview_collector.store.state.incidents import reconcile
from fleetview_core import schemas
from fleetview_core.model.facts import Gpu
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError, first_line
from fleetview_core.util.times import FOREVER, Micros

_COLUMNS = ("ts", "host", "gpu", "imported", *(metric.column for metric in METRICS))


class Scanned(NamedTuple):
    hosts: set[str]
    readings: int
    anomalies: list[Incident]


def scan(source: Source, shard: int, selection: Selection) -> Scanned:
    """The hosts whose first GPU is in the shard. GPUs are compared only with their siblings."""
    with replica.opened(source) as cursor:
        rows = cursor.execute(
            f"""SELECT gpu_key, host, gpu, model, pci, gpu_index, serial FROM device WHERE gpu != ''
            QUALIFY min(gpu_key) OVER (PARTITION BY host) // {SHARD_KEYS} = ? ORDER BY gpu_key""",
            [shard],
        ).fetchall()
    chosen = None if selection.hosts is None else set(selection.hosts)
    rows = [row for row in rows if chosen is None or row[1] in chosen]
    if not rows:
        return Scanned(set(), 0, [])
    inventory: dict[str, list[Gpu]] = {}
    for _, host, *gpu in rows:
        inventory.setdefault(host, []).append(Gpu(*gpu))
    names = pl.DataFrame(
        [row[:3] for row in rows], {"gpu_key": pl.Int32, "host": pl.String, "gpu": pl.String}, orient="row"
    )
    readings = _Readings(source, names, selection)
    found = [one for kind in (False, True) for one in find_anomalies(readings.in_order(kind), inventory, kind)]
    return Scanned(readings.hosts, readings.count, found)


def incidents(source: Source, anomalies: list[Incident]) -> list[schemas.Incident]:
    """With the ids that the collector gives them, and what changed before each."""
    by_host: dict[str, list[Incident]] = {}
    for incident in anomalies:
        by_host.setdefault(incident.host, []).append(incident)
    found = [stored for own in by_host.values() for stored in reconcile([], own)]
    with replica.opened(source, ["config", "restarts", "actions"]) as cursor:
        listed = listings.incident_views(
            cursor, replica.snapshot(cursor, source.manifest), found, source.manifest.as_of
        )
    return [{**one, "site": source.manifest.site} for one in listed]


class _Readings:
    def __init__(self, source: Source, names: pl.DataFrame, selection: Selection) -> None:
        self._manifest, self._bucket, self._names = source.manifest, Bucket(source.url), names
        self._since, self._until = selection.since, selection.until
        self._shards = set(names["gpu_key"] // SHARD_KEYS)
        self.hosts: set[str] = set()
        self.count = 0

    def in_order(self, imported: bool) -> Iterator[pl.DataFrame]:
        """Files overlap in time, so a row waits until no later file can start before it."""
        held: list[pl.DataFrame] = []
        for start, frame in self._frames(imported):
            yield from self._before(start, held)
            held.append(frame)
        yield from self._before(FOREVER, held)

    def _before(self, moment: Micros, held: list[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        ready = [frame.filter(pl.col("ts") < moment) for frame in held]
        held[:] = [rest for frame in held if len(rest := frame.filter(pl.col("ts") >= moment))]
        if any(map(len, ready)):
            # A collector that was restored over its own share may have uploaded a reading twice.
            frame = pl.concat(ready, how="diagonal_relaxed").unique(["gpu_key", "ts"]).sort("gpu_key", "ts")
            frame = frame.join(self._names, on="gpu_key", maintain_order="left")
            self.hosts.update(frame["host"].unique())
            self.count += len(frame)
            yield frame

    def _frames(self, imported: bool) -> Iterator[tuple[Micros, pl.DataFrame]]:
        for day in self._manifest.parts(SAMPLES, self._since, self._until):
            files, done = self._files(day, imported), set()
            while files:
                file = files.pop(0)
                try:
                    yield file.since, self._read(file, imported)
                    done.add(file.path)
                except Missing:
                    # Late data has had it rewritten since this began.
                    path = self._manifest.path
                    self._manifest = layout.manifest_from(path, asyncio.run(self._bucket.get(path)))
                    files = [other for other in self._files(day, imported) if other.path not in done]
                    if file in files:
                        after = times.to_iso(file.until + times.SECOND)[:19]
                        raise FleetviewError(
                            f"The archive no longer has {file.path}. If old readings expire there, give a --since "
                            f"after them, such as {after}Z or later."
                        ) from None

    def _files(self, day: str, imported: bool) -> list[SampleFile]:
        index = self._manifest.parts(SAMPLES).get(day)
        return [
            file
            for file in (
                layout.index_from(index.path, asyncio.run(self._bucket.get_listed(index.path))) if index else []
            )
            if file.shard in self._shards and file.until >= self._since and file.since <= self._until
            if (file.imported_rows if imported else file.rows - file.imported_rows)
        ]

    def _read(self, file: SampleFile, imported: bool) -> pl.DataFrame:
        content = asyncio.run(self._bucket.get(file.path))
        try:
            present = pl.read_parquet_schema(io.BytesIO(content))
            frame = pl.read_parquet(io.BytesIO(content), columns=[name for name in _COLUMNS if name in present])
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise layout.Damaged(file.path, first_line(error)) from None
        frame = frame.with_columns(pl.col("ts").dt.epoch("us")).join(self._names, on=["host", "gpu"])
        frame = frame.drop("host", "gpu")
        return frame.filter(pl.col("imported") == imported, pl.col("ts").is_between(self._since, self._until))
