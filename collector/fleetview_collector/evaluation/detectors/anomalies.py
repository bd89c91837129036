"""Feeds each host's new minutes to the anomaly rules. After late data or a restart it replays from a checkpoint."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.anomalies import minutes, wording
from fleetview_analysis.anomalies.state import AnomalyState, advance
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.store.samples import anomaly_readings, anomaly_state
from fleetview_collector.store.samples.anomaly_readings import Source, Wanted
from fleetview_collector.store.state import incidents
from fleetview_core.util.times import MINUTE, SECOND, Micros

DEVICES_AT_ONCE = 5000
# In minutes.
CHECKPOINT_EVERY, LASTING_CHECKPOINT_EVERY = 15, 24 * 60


class AnomalyDetector:
    name = "anomalies"
    every = 60 * SECOND

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._memories: dict[Source, AnomalyState] = {}

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        after = anomaly_state.watermark(cursor)
        if upto <= after:
            return
        earliest = {source: at // MINUTE for source, at in anomaly_readings.earliest_new(cursor, after, upto).items()}
        held = self._memories
        behind = {one: minute for one, minute in earliest.items() if one not in held or minute < held[one].until}
        try:
            held.update(anomaly_state.rewind(cursor, behind))
            for batch in self._batches(sorted(earliest)):
                changed = self._catch_up(cursor, batch)
                # Only now, so that a replay does not reopen old incidents on its way.
                self._publish(cursor, [one for one in batch if one in behind or one in changed or held[one].has_open])
        except BaseException:
            # They may be ahead of what is stored.
            held.clear()
            raise
        anomaly_state.set_watermark(cursor, upto)

    def _batches(self, sources: list[Source]) -> Iterator[list[Source]]:
        """Hosts that are hours from the rest go last and apart, so that the rest need no old readings."""
        usual = median_low([self._memories[source].until for source in sources] or [0])
        cohorts = defaultdict(list)
        for source in sources:
            cohorts[source.imported, (abs(usual - self._memories[source].until) // 60).bit_length()].append(source)
        for _, cohort in sorted(cohorts.items()):
            batch, devices = [], 0
            for source in cohort:
                batch.append(source)
                devices += len(self._bench.registry.hosts[source.host].devices)
                if devices >= DEVICES_AT_ONCE or source == cohort[-1]:
                    yield batch
                    batch, devices = [], 0

    def _wanted(self, source: Source) -> Wanted:
        host = self._bench.registry.hosts[source.host]
        keys = {gpu: device.key for gpu, device in host.devices.items()}
        # Live readings beyond the newest date from a clock that has since been put back.
        last = int(self._bench.registry.highest[list(keys.values())].max()) if source.imported else host.newest
        return Wanted(keys, self._memories[source].until * MINUTE, last)

    def _catch_up(self, cursor: Cursor, sources: list[Source]) -> set[Source]:
        """Returns those with a stretch that ended."""
        registry, held = self._bench.registry, self._memories
        memories = {number: held[source] for number, source in enumerate(sources)}
        changed: set[Source] = set()
        for samples in anomaly_readings.finished_minutes(cursor, list(map(self._wanted, sources)), sources[0].imported):
            before = [memory.until for memory in memories.values()]
            advanced = advance(memories, minutes.summarise(samples), lambda key: registry.devices[key].gpu.model)
            ended = [(sources[number], stretch) for number, stretch in advanced]
            checkpoints = [
                (source, held[source], _crossed(source, start, held[source].until, LASTING_CHECKPOINT_EVERY))
                for source, start in zip(sources, before, strict=True)
                if _crossed(source, start, held[source].until, CHECKPOINT_EVERY)
            ]
            anomaly_state.save(cursor, checkpoints, ended)
            changed.update(source for source, _ in ended)
        return changed

    def _publish(self, cursor: Cursor, sources: list[Source]) -> None:
        if not sources:
            return
        hosts, imported = [source.host for source in sources], sources[0].imported
        ended = anomaly_state.ended_stretches(cursor, hosts, imported)
        found = []
        for source in sources:
            gpus = {device.key: device.gpu for device in self._bench.registry.hosts[source.host].gpus}
            stretches = ended[source.host] + self._memories[source].open_stretches()
            found += wording.episodes_of(source.host, stretches, gpus, imported)
        stored = [one for one in incidents.of_job(cursor, self.name, hosts) if one.incident.imported == imported]
        self._bench.ledger.update(cursor, self.name, stored, found)


def _crossed(source: Source, start: int, end: int, every: int) -> bool:
    """Each host has its own phase, so that the fleet's checkpoints do not all fall in one round."""
    phase = zlib.crc32(source.host.encode())
    return (start + phase) // every != (end + phase) // every
