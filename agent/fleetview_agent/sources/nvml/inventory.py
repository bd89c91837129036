"""Turns the worker's messages into facts, and remembers what has been said so that only changes are sent."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fleetview_agent.system.processes import WorkloadResolver
from fleetview_core.catalog.nvml_codes import NvmlError
from fleetview_core.model.facts import Gpu, HostFacts, Reading, Snapshot, Topic
from fleetview_core.util.folders import write_atomically
from fleetview_core.util.times import MINUTE, Micros

# A process's memory changes all the time, so that alone is sent at most this often.
MEMORY_REFRESH = 5 * MINUTE
_BY_INDEX, _BY_ADDRESS = "gpus.json", "slots.json"


class Observations:
    def __init__(self, state: Path | None, owners: WorkloadResolver) -> None:
        self._state, self._owners = state, owners
        # By index and by PCI address, and kept across restarts: a lost GPU cannot be asked who it is.
        self._inventory: dict[int, Gpu] = self._load(_BY_INDEX, dict[int, Gpu])
        self._slots: dict[str, Gpu] = _by_address(self._inventory.values()) | self._load(_BY_ADDRESS, dict[str, Gpu])
        self._described: dict[str, Gpu] = {}
        self._said: dict[tuple[Topic, str], Snapshot] = {}

    def add_reading(
        self, gpus: list[dict[str, Any]], at: Micros, facts: HostFacts, on_the_bus: Sequence[str] = ()
    ) -> bool:
        """`on_the_bus` are the addresses that the driver should list. Returns whether it lacks any."""
        identified = self._identified(gpus)
        unlisted = [
            ({"values": {"nvml_error": int(NvmlError.NOT_FOUND)}}, gpu)
            for gpu in self._unlisted(identified, on_the_bus)
        ]
        for raw, gpu in (*zip(gpus, identified, strict=True), *unlisted):
            facts.readings.append(Reading(gpu.id, at, raw["values"]))
            if self._described.get(gpu.id) != gpu:
                self._described.pop(gpu.pci or "", None)
                self._described[gpu.id] = gpu
                facts.gpus.append(replace(gpu, at=at))
            for topic in (Topic.MISSING, Topic.CONFIG):
                if raw.get(topic) is not None:
                    self.add_snapshot(Snapshot(topic, gpu.id, at, raw[topic]), facts)
            self._add_processes(gpu.id, raw.get("processes", []), at, facts)
        return bool(unlisted)

    def add_bare_gpus(self, addresses: list[str], at: Micros, facts: HostFacts) -> None:
        """GPUs that no driver has ever named here."""
        for address in [] if self._inventory else addresses:
            if address not in self._described:
                self._described[address] = Gpu(address, pci=address)
                facts.gpus.append(Gpu(address, pci=address, at=at))

    def add_snapshot(self, snapshot: Snapshot, facts: HostFacts) -> bool:
        """Whether it says anything new."""
        before = self._said.get((snapshot.topic, snapshot.gpu))
        if before and before.body == snapshot.body:
            return False
        self._said[snapshot.topic, snapshot.gpu] = snapshot
        facts.snapshots.append(snapshot)
        return True

    def repeat_everything(self, at: Micros, facts: HostFacts) -> None:
        """For a collector that has not heard it."""
        facts.gpus += [replace(gpu, at=at) for gpu in self._described.values()]
        facts.snapshots += self._said.values()

    def _identified(self, gpus: list[dict[str, Any]]) -> list[Gpu]:
        present = {raw["identity"].get("id") for raw in gpus}
        identified = []
        for raw in gpus:
            index, identity = raw["index"], raw["identity"]
            remembered = self._inventory.get(index)
            if "id" in identity:
                identified.append(Gpu(index=index, **identity))
            elif remembered and remembered.id not in present and identity.get("pci") in (None, remembered.pci):
                identified.append(remembered)
            else:
                identified.append(Gpu(identity.get("pci") or str(index), index=index, **identity))
        inventory = self._inventory | dict(enumerate(identified))
        if inventory != self._inventory:
            self._inventory, self._slots = inventory, self._slots | _by_address(identified)
            self._save(_BY_INDEX, inventory)
            self._save(_BY_ADDRESS, self._slots)
        return identified

    def _unlisted(self, listed: list[Gpu], on_the_bus: Sequence[str]) -> list[Gpu]:
        addresses, ids = {gpu.pci for gpu in listed}, {gpu.id for gpu in listed}
        # A listed GPU that gives no address of the bus's still stands for one of them.
        unplaced = sum(gpu.pci not in on_the_bus for gpu in listed)
        lacking = [address for address in on_the_bus if address not in addresses][unplaced:]
        return [
            last if (last := self._slots.get(address)) and last.id not in ids else Gpu(address, pci=address)
            for address in lacking
        ]

    def _load(self, name: str, shape: Any) -> Any:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self._state / name).read_bytes() if self._state else b"{}", type=shape)
        return {}

    def _save(self, name: str, gpus: object) -> None:
        if self._state:
            with contextlib.suppress(OSError):
                write_atomically(self._state / name, msgspec.json.encode(gpus), durable=False)

    def _add_processes(self, gpu: str, processes: list[tuple[int, int | None]], at: Micros, facts: HostFacts) -> None:
        before = self._said.get((Topic.PROCESSES, gpu))
        if before and at - before.at < MEMORY_REFRESH:
            known = [(process["pid"], process.get("memory_bytes") or 0) for process in before.body["list"]]
            same_pids = [pid for pid, _ in known] == [pid for pid, _ in processes]
            if same_pids and all(
                old / 2 <= (new or 0) <= old * 2 for (_, old), (_, new) in zip(known, processes, strict=True)
            ):
                return
        listed = [
            self._owners.describe(pid) | ({} if size is None else {"memory_bytes": size}) for pid, size in processes
        ]
        if not self.add_snapshot(Snapshot(Topic.PROCESSES, gpu, at, {"list": listed}), facts) and before:
            self._said[Topic.PROCESSES, gpu] = replace(before, at=at)


def _by_address(gpus: Iterable[Gpu]) -> dict[str, Gpu]:
    return {gpu.pci: gpu for gpu in gpus if gpu.pci}
