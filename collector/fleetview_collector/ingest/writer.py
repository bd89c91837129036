"""Commits deliveries: many hosts' in one transaction."""

import shutil
from dataclasses import dataclass, field

import numpy as np

from fleetview_collector.ingest.host_clocks import HostClocks
from fleetview_collector.model.batch import IngestBatch
from fleetview_collector.store.db.database import Database, get_meta, scalar, transaction
from fleetview_collector.store.samples import inventory, readings
from fleetview_collector.store.samples.readings import KEY, TIME, Table
from fleetview_collector.store.state import records
from fleetview_collector.store.state.registry import Device, Host, Registry
from fleetview_core import schemas
from fleetview_core.model.facts import SOFTWARE_TOPICS, Topic
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import FOREVER, Micros

RESERVE_BYTES = 256 * 2**20

_JUDGED_TOPICS = (*SOFTWARE_TOPICS, Topic.CONFIG)

_Admitted = tuple[IngestBatch, Host, dict[str, Device]]


@dataclass
class Commit:
    arrived: Micros
    new: schemas.Imported
    # Hosts with new readings.
    read: set[Host] = field(default_factory=set)
    # By host: the earliest time that its data speaks of.
    earliest: dict[Host, Micros] = field(default_factory=dict)
    # Hosts with anything else that rules look at: events, late readings, other GPUs.
    changed: set[Host] = field(default_factory=set)
    # Empty unless one of their events is new.
    with_events: set[Host] = field(default_factory=set)


class Writer:
    """Not thread-safe: one thread does all the committing."""

    def __init__(self, database: Database) -> None:
        self.cursor, self._folder = database.cursor(), database.folder
        inventory.catch_up(self.cursor, database.folder)
        self.registry, self._clocks = Registry(self.cursor), HostClocks()
        self.last_arrival: Micros = max(
            scalar(self.cursor, f"SELECT max(arrived) FROM {table}") or 0
            for table in ("reading", "frozen_reading", "sealed_file", "driver_event", "snapshot")
        )
        # What was analysed may since have expired.
        self.last_arrival = max(self.last_arrival, int(get_meta(self.cursor, "spans_upto") or 0))

    def commit(self, batches: list[IngestBatch]) -> Commit:
        self._check_room()
        # Analysis finds new rows by their arrival, so that must rise even if the clock does not.
        arrived = max(times.now(), self.last_arrival + 1)
        with transaction(self.cursor):
            admitted = [(batch, *self.registry.admit(batch)) for batch in batches if self._is_new(batch)]
            for host, until in self.registry.readdressed.items():
                records.name_cards(self.cursor, host.name, until)
            changed = self.registry.save(self.cursor)
            # A GPU that has gained its UUID has a new name in all of its past.
            earliest = dict.fromkeys(changed, 0)
            retimed = {
                host: at
                for batch, host, _ in admitted
                if not batch.imported and (at := self._clocks.correct(self.cursor, host, batch, arrived))
            }
            earliest, changed = retimed | earliest, changed | retimed.keys()
            incoming = _table(admitted)
            written = readings.write(self.cursor, incoming, self.registry.highest, arrived) if incoming else None
            events = self._write_events(admitted, arrived)
            keyed = [(devices[s.gpu].key, s) for batch, _, devices in admitted for s in batch.facts.snapshots]
            snapshots = records.write_snapshots(self.cursor, keyed, arrived)
        self.registry.saved()
        self.registry.readdressed.clear()
        self.last_arrival = arrived
        if written:
            self.registry.note_readings(
                written.rows.head[:, KEY], written.rows.head[:, TIME], written.rows.values, arrived
            )
            changed.update(self.registry.devices[key].host for key in written.late_keys)
        self._note_hosts(admitted)
        software = {host for one, host, _ in admitted if any(s.topic in _JUDGED_TOPICS for s in one.facts.snapshots)}
        for batch, host, _ in admitted:
            earliest[host] = min(earliest.get(host, FOREVER), _earliest(batch))
        with_events = {host for batch, host, _ in admitted if batch.facts.events}
        return Commit(
            arrived,
            schemas.Imported(readings=written.new if written else 0, events=events, snapshots=snapshots),
            read={host for batch, host, _ in admitted if batch.rows},
            earliest=earliest,
            changed=changed | software | with_events,
            with_events=with_events if events else set(),
        )

    def _check_room(self) -> None:
        """A disk that fills in the middle of a checkpoint takes the database down, so stop short of that."""
        disk = shutil.disk_usage(self._folder)
        if disk.free < min(RESERVE_BYTES, disk.total // 20):
            raise OSError(f"the disk of {self._folder} is nearly full ({disk.free >> 20} MiB are left)")

    def _is_new(self, batch: IngestBatch) -> bool:
        """False for readings that are already stored under other times."""
        if not (batch.fingerprint and batch.rows):
            return True
        key, first = [batch.facts.host, batch.fingerprint], int(batch.rows.times.min())
        stored = scalar(
            self.cursor, "SELECT first_reading FROM import_fingerprint WHERE host = ? AND fingerprint = ?", key
        )
        if stored is None:
            self.cursor.execute("INSERT INTO import_fingerprint VALUES (?, ?, ?)", [*key, first])
        elif stored != first and batch.retime:
            raise FleetviewError(
                f"its readings are already stored for {batch.facts.host}, from {times.to_iso(stored)[:19]}Z on. "
                "To load them under other times, give another --host."
            )
        return stored in (None, first)

    def _write_events(self, admitted: list[_Admitted], arrived: Micros) -> int:
        for batch, _, devices in admitted:
            for event in batch.facts.events:
                if event.gpu in devices:
                    event.gpu = devices[event.gpu].gpu.id
        return sum(
            records.write_events(
                self.cursor,
                ((host.name, event) for one, host, _ in admitted if one.retime == retime for event in one.facts.events),
                arrived,
                retime,
            )
            for retime in (False, True)
        )

    def _note_hosts(self, admitted: list[_Admitted]) -> None:
        now = times.now()
        for batch, host, _ in admitted:
            if batch.rows and not batch.imported:
                host.note_reading(max(batch.rows.times.tolist()), batch.facts.interval, now)
            for snapshot in batch.facts.snapshots:
                if snapshot.topic == Topic.SOURCES:
                    self.registry.note_sources(host, snapshot)
                host.config_revision += snapshot.topic == Topic.CONFIG


def _earliest(batch: IngestBatch) -> Micros:
    if batch.retime:
        return 0
    moments = [fact.at for facts in (batch.facts.events, batch.facts.snapshots) for fact in facts]
    return min([*moments, min(batch.rows.times.tolist()) if batch.rows else FOREVER])


def _table(admitted: list[_Admitted]) -> Table | None:
    """Made in one go, since a commit has hundreds of deliveries of a few rows each."""
    parts = [(one.rows, one, devices) for one, _, devices in admitted if one.rows]
    if not parts:
        return None
    sizes = [len(rows.times) for rows, _, _ in parts]
    head = np.array([(0, 0, one.facts.interval, one.imported, n) for n, (_, one, _) in enumerate(parts)], np.int64)
    head = head.repeat(sizes, axis=0)
    keys = np.array([devices[gpu].key for rows, _, devices in parts for gpu in rows.gpus])
    starts = np.cumsum([0, *(len(rows.gpus) for rows, _, _ in parts[:-1])]).repeat(sizes)
    head[:, KEY] = keys[starts + np.concatenate([rows.gpu_index for rows, _, _ in parts])]
    head[:, TIME] = np.concatenate([rows.times for rows, _, _ in parts])
    return Table(head, np.concatenate([rows.values for rows, _, _ in parts]))
