"""What a reader is told about a file, and what it makes of it."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Literal

from msgspec.structs import replace

from fleetview_core.model.facts import MAX_GPUS_PER_HOST, Gpu, HostFacts, is_real_uuid
from fleetview_core.parsers.dcgm.previous import PreviousScrapes
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros


@dataclass(frozen=True)
class Hints:
    """What a file may lack. `saved` is when it was last written: the default end of anything undated."""

    saved: Micros
    default_host: str = "imported"
    host: str | None = None
    zone: tzinfo | None = None
    year: int | None = None
    boot_time: Micros | None = None
    start: Micros | None = None
    interval: Micros | None = None
    columns: tuple[str, ...] = ()
    date_order: Literal["dmy", "mdy"] | None = None
    # Shared by the files of one import, so that an Xid shows between two scrapes saved apart.
    exporters: PreviousScrapes = field(default_factory=PreviousScrapes, compare=False)

    def with_zone(self, zone: tzinfo) -> "Hints":
        return dataclasses.replace(self, zone=self.zone or zone)

    def with_host(self, host: str) -> "Hints":
        return dataclasses.replace(self, host=self.host or host)


@dataclass
class Recording:
    hints: Hints
    formats: list[str] = field(default_factory=list)
    hosts: dict[str, HostFacts] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped_line: dict[str, int] = field(default_factory=dict)
    # The one host that the file names, for its parts that name none.
    own_host: str | None = None
    # Whether the times of readings were guessed from when the file was saved.
    undated: bool = False

    def facts(self, named: str | None = None) -> HostFacts:
        host = self.hints.host or named or self.own_host or self.hints.default_host
        if host not in self.hosts:
            self.hosts[host] = HostFacts(host)
        return self.hosts[host]

    def found(self, format_name: str) -> None:
        if format_name not in self.formats:
            self.formats.append(format_name)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def skip(self, reason: str, line_number: int) -> None:
        self.skipped[reason] += 1
        self.first_skipped_line.setdefault(reason, line_number)

    def instant(self, moment: datetime) -> Micros:
        if moment.tzinfo is None and self.hints.zone is None:
            self.note(f"Its times name no zone; read as this machine's ({moment.astimezone().tzname()}). See --zone.")
        return times.from_datetime(moment, self.hints.zone)

    def undated_instant(self) -> Micros:
        if self.hints.start is not None:
            return self.hints.start
        self.undated = True
        self.note("It gives no time; dated by when the file was saved. See --start.")
        return self.hints.saved


def register(facts: HostFacts, gpu: Gpu) -> str:
    """Adds the GPU, or completes the one it has already met in this file. `gpu.id` may be empty or masked."""
    uuid = gpu.id if is_real_uuid(gpu.id) else None
    serial = gpu.serial if gpu.serial and gpu.serial.isalnum() and gpu.serial.strip("0xX") else None
    for position, known in enumerate(facts.gpus):
        if _same_card(known, uuid, gpu):
            facts.gpus[position] = replace(
                known,
                model=known.model or gpu.model,
                pci=known.pci or gpu.pci,
                index=gpu.index if known.index is None else known.index,
                serial=known.serial or serial,
            )
            return known.id
    if len(facts.gpus) >= MAX_GPUS_PER_HOST:
        raise FleetviewError(f"it has more than {MAX_GPUS_PER_HOST:,} GPUs on one host. Is the GPU's index right?")
    if any(known.id == uuid for known in facts.gpus):
        uuid = None
    facts.gpus.append(replace(gpu, id=uuid or gpu.pci or str(gpu.index or 0), serial=serial))
    return facts.gpus[-1].id


def _same_card(known: Gpu, uuid: str | None, other: Gpu) -> bool:
    if uuid and is_real_uuid(known.id) and known.id != uuid:
        return False
    if known.pci and other.pci:
        return known.pci == other.pci
    if known.index is not None and other.index is not None:
        return known.index == other.index
    return known.id == (uuid or other.pci or str(other.index or 0))
