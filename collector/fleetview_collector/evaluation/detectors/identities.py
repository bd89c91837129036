"""A host is its name. This notices where a machine's id or its GPUs say otherwise."""

from collections import defaultdict

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.store.state.audit_log import OperatorAction
from fleetview_collector.store.state.registry import Host
from fleetview_core.model.facts import is_real_uuid, longest_gap
from fleetview_core.util.text import counted
from fleetview_core.util.times import FOREVER, MINUTE, SECOND, Micros, to_iso

AUTHOR = "fleetview"
_RENAMED = "Renamed to "
# A machine id that changes twice within this time belongs to two machines.
_ALTERNATING = 10 * MINUTE


class IdentityDetector:
    name = "identities"
    every = 10 * SECOND

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        bench, hosts = self._bench, self._bench.live_hosts()
        present = [host for host in hosts if not bench.analyst.verdict(host).has_left]
        self._retire_old_names(cursor, present)
        notes: dict[str, str] = {}
        by_machine = defaultdict(list)
        for host in present:
            by_machine[host.machine_id].append(host)
        for clones in (alike for machine, alike in by_machine.items() if machine and len(alike) > 1):
            others = counted(len(clones) - 1, "other host")
            shared = f"ok: Its machine id is also that of {others}; their histories are apart"
            notes |= {host.name: shared for host in clones}
        for host in (host for host in hosts if bench.analyst.verdict(host).has_left):
            for action in bench.logbook.on_host(host.name, "forget")[-1:]:
                if action.author == AUTHOR:
                    notes[host.name] = f"ok: {action.comment}"
                    notes[action.comment.removeprefix(_RENAMED)] = f"ok: Its earlier history is under {host.name}"
                else:
                    notes[host.name] = (
                        f"ok: Forgotten by {action.author} at {to_iso(action.ts)[:19]}Z. {action.comment}"
                    )
        for host in (host for host in present if self._is_several(host, now)):
            notes[host.name] = "several machines report under this name; give each agent its own --host"
        bench.identities.update(notes)
        for name in bench.identities.keys() - notes.keys():
            del bench.identities[name]

    def _is_several(self, host: Host, now: Micros) -> bool:
        if now - host.machine_changed[1] < _ALTERNATING:
            return True
        if len({gpu.pci for gpu in host.slots[1]}) == len(host.gpus):
            return False
        fresh = host.newest - longest_gap(host.interval)
        slots = [one.gpu.pci for one in host.gpus if one.gpu.pci and self._bench.registry.newest.item(one.key) >= fresh]
        return len(set(slots)) < len(slots)

    def _retire_old_names(self, cursor: Cursor, hosts: list[Host]) -> None:
        """A silent host whose GPUs all report under another name was renamed, and is not down."""
        bench = self._bench
        dark = [host for host in hosts if bench.analyst.verdict(host).is_dark and host.newest]
        by_age = sorted(hosts, key=lambda host: host.newest) if dark else []
        holder = {gpu.id: host for host in by_age for gpu in bench.analyst.present_gpus(host)}
        for host in dark:
            gpus, ended = bench.analyst.present_gpus(host), host.newest + host.interval
            successor, *others = {holder[gpu.id] for gpu in gpus} or {host}
            # One card alone may simply have been moved.
            is_same = len(gpus) > 1 or (host.machine_id is not None and host.machine_id == successor.machine_id)
            began = bench.analyst.verdict(successor).first_seen
            noted = any(action.ts == ended for action in bench.logbook.on_host(host.name, "forget"))
            # A verdict can be older than the readings: a host that has only just reported still looks dark.
            follows = successor is not host and host.newest < began < FOREVER
            # Anyone with a host's own token could otherwise make a silent host vanish.
            is_believed = not successor.own_token
            if (
                is_same
                and follows
                and is_believed
                and not (others or noted)
                and all(is_real_uuid(gpu.id) for gpu in gpus)
            ):
                bench.logbook.record(
                    cursor, [OperatorAction("forget", ended, AUTHOR, _RENAMED + successor.name, [host.name])]
                )
                bench.analyst.requested.append(host)
