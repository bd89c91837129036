"""Saved kernel logs to driver events."""

from collections import Counter

from fleetview_core.catalog.events import RESTARTS, EventKind
from fleetview_core.catalog.metrics import HOST
from fleetview_core.catalog.xids import details
from fleetview_core.model.facts import IMPORTED, DriverEvent, Gpu, HostFacts, Snapshot, Topic, stable_id
from fleetview_core.parsers.kernel.dating import date_and_merge
from fleetview_core.parsers.kernel.lines import Logged, Section
from fleetview_core.parsers.kernel.stamps import Stamp
from fleetview_core.parsers.recording import Recording, register
from fleetview_core.util.times import MINUTE, SECOND, Micros

# Past this many different lines of one code on one device in a minute, the rest are only counted.
ROWS_PER_MINUTE = 10

_VERSION_KEYS = {EventKind.BOOT: "kernel.release", EventKind.DRIVER_LOAD: "driver.version"}


def read(sections: list[Section], recording: Recording, ended: Micros) -> None:
    folder = _Folder()
    for entry in date_and_merge(sections, recording, ended):
        facts, message = recording.facts(entry.stamp.host), entry.message
        if message.version:
            facts.snapshots.append(
                Snapshot(Topic.CONFIG, HOST, entry.at, {_VERSION_KEYS[message.kind]: message.version})
            )
        if event := folder.add(facts.host, entry):
            if message.pci and message.kind != EventKind.SXID:
                event.gpu = _gpu_at(message.pci, entry, sections, facts)
            facts.events.append(event)
    if not any(event.kind not in RESTARTS for facts in recording.hosts.values() for event in facts.events):
        recording.note("It holds no NVIDIA driver errors.")


def _gpu_at(address: str, entry: Logged, sections: list[Section], facts: HostFacts) -> str:
    readers = [section.readers[host] for section in sections for host in (entry.stamp.host, None)]
    uuid = next((reader.uuids[address] for reader in readers if address in reader.uuids), "")
    serial = next((reader.serials[address] for reader in readers if address in reader.serials), None)
    return register(facts, Gpu(uuid, pci=address, serial=serial, at=entry.at))


class _Folder:
    """Folds lines into rows whose ids come from the log's own stamps, so that the same lines give the same rows
    whatever date was assumed for them, and in a longer copy of the log too."""

    def __init__(self) -> None:
        self._rows: dict[object, DriverEvent] = {}
        self._rows_in_minute: Counter[object] = Counter()
        self._latest: dict[object, DriverEvent] = {}
        self._boots: dict[str, tuple[int, Micros]] = {}

    def add(self, host: str, entry: Logged) -> DriverEvent | None:
        """The new row, unless the line was counted into an earlier one."""
        message, stamp = entry.message, entry.stamp
        device = (host, message.kind, message.code, message.pci)
        minute, second = self._as_written(host, stamp)
        key: tuple[object, ...] = (host, minute, second, message.text)
        if key not in self._rows and self._rows_in_minute[device, minute] >= ROWS_PER_MINUTE:
            said = details(message.text)
            key = (
                host,
                minute,
                message.code,
                message.pci,
                str(message.kind),
                said.fatal,
                said.recovery,
                said.caused_by,
                # Only where there is one, so that the ids of rows that are already stored stay the same.
                *([str(said.action)] if said.action else []),
            )
        row = self._rows.get(key)
        if message.is_detail and (latest := self._latest.get(device)) and entry.at - latest.last <= SECOND:
            row = latest
        if row:
            row.count += stamp.repeats
            row.last = max(row.last, entry.at)
            return None
        row = DriverEvent(
            stable_id(*key[1:]),
            entry.at,
            entry.at,
            message.kind,
            message.text,
            message.code,
            message.pci,
            count=stamp.repeats,
            source=IMPORTED,
        )
        self._rows[key] = self._latest[device] = row
        self._rows_in_minute[device, minute] += 1
        return row

    def _as_written(self, host: str, stamp: Stamp) -> tuple[str, str]:
        """The stamp's minute and second. Uptimes start again with each boot, so those are numbered."""
        if stamp.wall:
            return f"{stamp.wall:%m-%d %H:%M}", f"{stamp.wall:%S}"
        boot, previous = self._boots.get(host, (0, 0))
        uptime = stamp.uptime or 0
        boot += uptime < previous - MINUTE
        self._boots[host] = boot, uptime
        return f"{boot} {uptime // MINUTE}", str(uptime % MINUTE // SECOND)
