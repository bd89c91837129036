"""Feeds each host's new minutes to the anomaly rules. After late data or a restart it replays from a checkpoint."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.anomalies import minutes, wording
from fleetview_analysis.anomalies.state import AnomalyState, advance
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.samples import anomaly_readings, anomaly_state
from fleetview_collector.store.samples.anomaly_readings import Source, Wanted
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import incidents
from fleetview_collector.store.store import Store
from fleetview_core.util.times import MINUTE, SECOND, Micros

DEVICES_AT_ONCE = 5000
REWOUND_AT_ONCE = 512
# In minutes.
CHECKPOINT_EVERY, LASTING_CHECKPOINT_EVERY = 15, 24 * 60


class AnomalyDetector:
    name = anomaly_state.CONSUMER
    every = 60 * SECOND
    reads = (ChangeKind.READINGS, ChangeKind.RECORDED_READINGS)

    def __init__(self, store: Store) -> None:
        self._store = store
        self._states: dict[Source, AnomalyState] = {}

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        earliest = {
            Source(host, kind == ChangeKind.RECORDED_READINGS): at
            for kind in self.reads
            for host, at in changes.of(kind).items()
        }
        if not self._store.database.write(anomaly_state.watermark):
            # Nothing has been judged, or a release that keeps other records has started afresh.
            earliest |= anomaly_readings.earliest_new(cursor, 0, changes.upto)
        earliest = {source: at // MINUTE for source, at in earliest.items()}
        held = self._states
        behind = {one: minute for one, minute in earliest.items() if one not in held or minute < held[one].until}
        try:
            # A few at a time, since ingest waits for the writer meanwhile.
            pairs = list(behind.items())
            for start in range(0, len(pairs), REWOUND_AT_ONCE):
                held.update(
                    self._store.database.write(anomaly_state.rewind, dict(pairs[start : start + REWOUND_AT_ONCE]))
                )
            for batch in self._batches(fleet, sorted(earliest)):
                changed = self._catch_up(cursor, fleet, batch)
                # Only now, so that a replay does not reopen old incidents on its way.
                self._publish(
                    cursor, fleet, [one for one in batch if one in behind or one in changed or held[one].has_open]
                )
        except BaseException:
            # They may be ahead of what is stored.
            held.clear()
            raise

    def _batches(self, fleet: FleetSnapshot, sources: list[Source]) -> Iterator[list[Source]]:
        """Hosts that are hours from the rest go last and apart, so that the rest need no old readings."""
        usual = median_low([self._states[source].until for source in sources] or [0])
        cohorts = defaultdict(list)
        for source in sources:
            cohorts[source.imported, (abs(usual - self._states[source].until) // 60).bit_length()].append(source)
        for _, cohort in sorted(cohorts.items()):
            batch, devices = [], 0
            for source in cohort:
                batch.append(source)
                devices += len(fleet.registry.hosts[source.host].devices)
                if devices >= DEVICES_AT_ONCE or source == cohort[-1]:
                    yield batch
                    batch, devices = [], 0

    def _wanted(self, fleet: FleetSnapshot, source: Source) -> Wanted:
        host = fleet.registry.hosts[source.host]
        keys = {gpu: device.key for gpu, device in host.devices.items()}
        # Live readings beyond the newest date from a clock that has since been put back.
        last = int(fleet.registry.latest.highest[list(keys.values())].max()) if source.imported else host.newest
        return Wanted(keys, self._states[source].until * MINUTE, last)

    def _catch_up(self, cursor: Cursor, fleet: FleetSnapshot, sources: list[Source]) -> set[Source]:
        """Returns those with an anomaly that ended."""
        registry, held = fleet.registry, self._states
        states = {number: held[source] for number, source in enumerate(sources)}
        changed: set[Source] = set()
        for samples in anomaly_readings.finished_minutes(
            cursor, [self._wanted(fleet, one) for one in sources], sources[0].imported
        ):
            before = [state.until for state in states.values()]
            advanced = advance(states, minutes.summarise(samples), lambda key: registry.devices[key].gpu.model)
            ended = [(sources[number], anomaly) for number, anomaly in advanced]
            checkpoints = [
                (source, held[source], _crossed(source, start, held[source].until, LASTING_CHECKPOINT_EVERY))
                for source, start in zip(sources, before, strict=True)
                if _crossed(source, start, held[source].until, CHECKPOINT_EVERY)
            ]
            self._store.database.write(anomaly_state.save, checkpoints, ended)
            changed.update(source for source, _ in ended)
        return changed

    def _publish(self, cursor: Cursor, fleet: FleetSnapshot, sources: list[Source]) -> None:
        if not sources:
            return
        hosts, imported = [source.host for source in sources], sources[0].imported
        ended = anomaly_state.ended_anomalies(cursor, hosts, imported)
        found = []
        for source in sources:
            gpus = {device.key: device.gpu for device in fleet.registry.hosts[source.host].gpus}
            anomalies = ended[source.host] + self._states[source].open_anomalies()
            found += wording.incidents_of(source.host, anomalies, gpus, imported)
        stored = [one for one in incidents.of_detector(cursor, self.name, hosts) if one.incident.imported == imported]
        self._store.replace_incidents(self.name, stored, found)


def _crossed(source: Source, start: int, end: int, every: int) -> bool:
    """Each host has its own phase, so that the fleet's checkpoints do not all fall in one round."""
    phase = zlib.crc32(source.host.encode())
    return (start + phase) // every != (end + phase) // every
