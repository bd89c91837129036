"""A host is its name. This notices where a machine's id or its GPUs say otherwise."""

from collections import defaultdict

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.evaluation.changed_hosts import ChangedHosts
from fleetview_collector.model.registry import Host
from fleetview_collector.store.db.feed import Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state.audit_log import Detail, OperatorAction
from fleetview_collector.store.store import Store
from fleetview_core.model.facts import longest_gap
from fleetview_core.model.source_health import SourceHealth, SourceState
from fleetview_core.util.text import counted
from fleetview_core.util.times import FOREVER, MINUTE, SECOND, Micros, to_iso

AUTHOR = "fleetview"
# A machine id that changes twice within this time belongs to two machines.
_ALTERNATING = 10 * MINUTE
_SEVERAL = SourceHealth(SourceState.OTHER, "several machines report under this name; give each agent its own --host")


class IdentityDetector:
    name = "identities"
    every = 10 * SECOND
    reads = ChangedHosts.reads

    def __init__(self, store: Store) -> None:
        self._store, self._changed_hosts = store, ChangedHosts()
        # Of the hosts that are present: each one's machine id, and the names under each id.
        self._machine_ids: dict[str, str] = {}
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        self._shared_ids: set[str] = set()
        # Those that have left on someone's word, with that action.
        self._forgotten: dict[str, OperatorAction] = {}
        # Those that the mere passing of time can show to be renamed, or to be several machines.
        self._stopped: set[str] = set()
        self._suspects: set[str] = set()
        self._notes: dict[str, SourceHealth] = {}

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        hosts = fleet.registry.hosts
        if names := self._changed_hosts.find(fleet, changes):
            for name in names:
                self._classify(fleet, name, now)
            self._notes = self._lasting_notes()
        self._changed_hosts.dealt_with(fleet, names)
        self._retire_old_names(fleet, [hosts[name] for name in sorted(self._stopped)])
        several = [name for name in self._suspects if self._is_several(fleet, hosts[name], now)]
        notes = self._notes | dict.fromkeys(several, _SEVERAL)
        if notes != fleet.identity_notes:
            self._store.set_in_memory(identity_notes=notes)

    def _classify(self, fleet: FleetSnapshot, name: str, now: Micros) -> None:
        if old := self._machine_ids.pop(name, None):
            self._names[old].discard(name)
            if len(self._names[old]) < 2:
                self._shared_ids.discard(old)
        self._forgotten.pop(name, None)
        self._stopped.discard(name)
        self._suspects.discard(name)
        if not ((host := fleet.registry.hosts.get(name)) and host.live):
            return
        if fleet.evaluation(host).has_left:
            if actions := fleet.audit_log.on_host(name, "forget"):
                self._forgotten[name] = actions[-1]
            return
        if host.machine_id:
            self._machine_ids[name] = host.machine_id
            self._names[host.machine_id].add(name)
            if len(self._names[host.machine_id]) > 1:
                self._shared_ids.add(host.machine_id)
        if fleet.evaluation(host).has_stopped and host.newest:
            self._stopped.add(name)
        if now - host.machine_changed[1] < _ALTERNATING or len({gpu.pci for gpu in host.slots[1]}) < len(host.gpus):
            self._suspects.add(name)

    def _lasting_notes(self) -> dict[str, SourceHealth]:
        notes: dict[str, SourceHealth] = {}
        for clones in map(self._names.__getitem__, self._shared_ids):
            others = counted(len(clones) - 1, "other host")
            shared = SourceHealth(SourceState.OK, f"Its machine id is also that of {others}; their histories are apart")
            notes |= dict.fromkeys(clones, shared)
        for name, action in sorted(self._forgotten.items(), key=lambda pair: (pair[1].ts, pair[0])):
            if action.detail.renamed_to:
                notes[name] = SourceHealth(SourceState.OK, action.comment)
                notes[action.detail.renamed_to] = SourceHealth(SourceState.OK, f"Its earlier history is under {name}")
            else:
                notes[name] = SourceHealth(
                    SourceState.OK, f"Forgotten by {action.author} at {to_iso(action.ts)[:19]}Z. {action.comment}"
                )
        return notes

    def _is_several(self, fleet: FleetSnapshot, host: Host, now: Micros) -> bool:
        if now - host.machine_changed[1] < _ALTERNATING:
            return True
        fresh = host.newest - longest_gap(host.interval)
        slots = [one.gpu.pci for one in host.gpus if one.gpu.pci and fleet.registry.newest.item(one.key) >= fresh]
        return len(set(slots)) < len(slots)

    def _retire_old_names(self, fleet: FleetSnapshot, stopped: list[Host]) -> None:
        """An unreachable host whose GPUs all report under another name was renamed, and is not down."""
        for host in stopped:
            gpus, ended = fleet.present_gpus(host), host.newest + host.interval
            if not all(len(fleet.registry.places.get(gpu.id, ())) > 1 for gpu in gpus):
                continue
            successor, *others = {_holder(fleet, gpu.id) or host for gpu in gpus} or {host}
            # One card alone may simply have been moved.
            is_same = len(gpus) > 1 or (host.machine_id is not None and host.machine_id == successor.machine_id)
            began = fleet.evaluation(successor).first_seen
            noted = any(action.ts == ended for action in fleet.audit_log.on_host(host.name, "forget"))
            # An evaluation can be older than the readings: a host that has just reported may still seem stopped.
            follows = successor is not host and host.newest < began < FOREVER
            # Anyone with a host's own token could otherwise make an unreachable host vanish.
            is_believed = not successor.own_token
            if is_same and follows and is_believed and not (others or noted):
                comment, detail = f"Renamed to {successor.name}", Detail(renamed_to=successor.name)
                self._store.record_actions(
                    [OperatorAction("forget", ended, AUTHOR, comment, [host.name], detail=detail)]
                )


def _holder(fleet: FleetSnapshot, card: str) -> Host | None:
    """Of the hosts that are present and should have the card, the one that reported last."""
    hosts = (host for host in map(fleet.registry.host_of, fleet.registry.places_of(card)) if host.live)
    having = (host for host in hosts if not (fleet.evaluation(host).has_left or card in fleet.evaluation(host).retired))
    return max(having, key=lambda host: host.newest, default=None)
