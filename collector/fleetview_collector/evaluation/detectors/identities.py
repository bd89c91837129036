"""A host is its name. This notices where a machine's id or its GPUs say otherwise."""

from collections import defaultdict

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.registry import Host
from fleetview_collector.store.db.feed import Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state.audit_log import Detail, OperatorAction
from fleetview_collector.store.store import Store
from fleetview_core.model.facts import is_real_uuid, longest_gap
from fleetview_core.model.source_health import SourceHealth, SourceState
from fleetview_core.util.text import counted
from fleetview_core.util.times import FOREVER, MINUTE, SECOND, Micros, to_iso

AUTHOR = "fleetview"
# A machine id that changes twice within this time belongs to two machines.
_ALTERNATING = 10 * MINUTE


class IdentityDetector:
    name = "identities"
    every = 10 * SECOND
    reads = ()

    def __init__(self, store: Store) -> None:
        self._store = store

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        present = [host for host in fleet.registry.live_hosts if not fleet.evaluation(host).has_left]
        self._retire_old_names(fleet, present)
        notes: dict[str, SourceHealth] = {}
        by_machine = defaultdict(list)
        for host in present:
            by_machine[host.machine_id].append(host)
        for clones in (alike for machine, alike in by_machine.items() if machine and len(alike) > 1):
            others = counted(len(clones) - 1, "other host")
            shared = SourceHealth(SourceState.OK, f"Its machine id is also that of {others}; their histories are apart")
            notes |= {host.name: shared for host in clones}
        for host in (host for host in fleet.registry.live_hosts if fleet.evaluation(host).has_left):
            for action in fleet.audit_log.on_host(host.name, "forget")[-1:]:
                if action.detail.renamed_to:
                    notes[host.name] = SourceHealth(SourceState.OK, action.comment)
                    notes[action.detail.renamed_to] = SourceHealth(
                        SourceState.OK, f"Its earlier history is under {host.name}"
                    )
                else:
                    notes[host.name] = SourceHealth(
                        SourceState.OK, f"Forgotten by {action.author} at {to_iso(action.ts)[:19]}Z. {action.comment}"
                    )
        for host in (host for host in present if self._is_several(fleet, host, now)):
            notes[host.name] = SourceHealth(
                SourceState.OTHER, "several machines report under this name; give each agent its own --host"
            )
        if notes != fleet.identity_notes:
            self._store.set_in_memory(identity_notes=notes)

    def _is_several(self, fleet: FleetSnapshot, host: Host, now: Micros) -> bool:
        if now - host.machine_changed[1] < _ALTERNATING:
            return True
        if len({gpu.pci for gpu in host.slots[1]}) == len(host.gpus):
            return False
        fresh = host.newest - longest_gap(host.interval)
        slots = [one.gpu.pci for one in host.gpus if one.gpu.pci and fleet.registry.newest.item(one.key) >= fresh]
        return len(set(slots)) < len(slots)

    def _retire_old_names(self, fleet: FleetSnapshot, hosts: list[Host]) -> None:
        """An unreachable host whose GPUs all report under another name was renamed, and is not down."""
        stopped = [host for host in hosts if fleet.evaluation(host).has_stopped and host.newest]
        by_age = sorted(hosts, key=lambda host: host.newest) if stopped else []
        holder = {gpu.id: host for host in by_age for gpu in fleet.present_gpus(host)}
        for host in stopped:
            gpus, ended = fleet.present_gpus(host), host.newest + host.interval
            successor, *others = {holder[gpu.id] for gpu in gpus} or {host}
            # One card alone may simply have been moved.
            is_same = len(gpus) > 1 or (host.machine_id is not None and host.machine_id == successor.machine_id)
            began = fleet.evaluation(successor).first_seen
            noted = any(action.ts == ended for action in fleet.audit_log.on_host(host.name, "forget"))
            # An evaluation can be older than the readings: a host that has just reported may still seem stopped.
            follows = successor is not host and host.newest < began < FOREVER
            # Anyone with a host's own token could otherwise make an unreachable host vanish.
            is_believed = not successor.own_token
            if (
                is_same
                and follows
                and is_believed
                and not (others or noted)
                and all(is_real_uuid(gpu.id) for gpu in gpus)
            ):
                comment, detail = f"Renamed to {successor.name}", Detail(renamed_to=successor.name)
                self._store.record_actions(
                    [OperatorAction("forget", ended, AUTHOR, comment, [host.name], detail=detail)]
                )
