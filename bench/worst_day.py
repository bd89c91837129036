"""An old fleet that keeps reporting, through calls of `status`, restarts and a storm of Xids.

python -m bench.worst_day [GPUS [DAYS [PART ...]]]
"""

import json
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from bench import cache, old_fleet, payloads, usage
from bench.fleet import Host, LargeFleet
from bench.senders import Senders, record
from bench.site import PRESENT
from fleetview_core.model import wire
from tests.rig.programs import eventually
from tests.rig.receivers import Hook

# The collector would seal by itself soon after.
MINUTES = 9
STATUS_CALLS, STATUS_EVERY = 300, 0.2
# Every detector has had its first run within the minute.
AFTER_RESTART_SECONDS, AFTER_STORM_SECONDS = 60, 5
# A batch is as large as the OpenTelemetry Collector's default one.
STORM_LINES, LINES_A_REQUEST, STORM_HOST = 800_000, 8192, 3
XID_EVERY = 2
# Alerts go out as soon as they are queued.
SETTINGS = '[alerts]\ngroup_wait = 0\ngroup_interval = 0\n[notify.hook]\nurl = "{}"\n'
CHANGED_RULE = '[xid.31]\nseverity = "warning"\n'


class Day:
    def __init__(self, site, fleet, hook, senders):
        self._site, self._victims, self._hook, self._senders = site, fleet.healthy[STORM_HOST + 1 :], hook, senders

    def status(self):
        """For a minute, so that every detector runs meanwhile."""
        began, taken = time.monotonic(), []
        for call in range(STATUS_CALLS):
            time.sleep(max(0, began + call * STATUS_EVERY - time.monotonic()))
            asked = time.monotonic()
            self._site.client.status()
            taken.append(time.monotonic() - asked)
        found = {f"p{n}": round(1000 * np.percentile(taken, n), 1) for n in (50, 95, 100)}
        return {"status_ms": found, "ack_ms": self._senders.ack_ms(began, time.monotonic())}

    def restart(self, number=signal.SIGTERM):
        """From the process's start. An agent with a new Xid 79 tries to connect every 20 ms."""
        site, victim, asked = self._site, self._victims.pop(), time.monotonic()
        site.collector.stop(number)
        victim.fall_off_the_bus(site.now())
        request, seen = payloads.logs(victim.take()), len(self._hook.requests)
        with ThreadPoolExecutor(1) as thread:
            began, alerted = time.monotonic(), thread.submit(self._alerted, request, victim, seen)
            start(site)
            listening = time.monotonic()
            with usage.Memory(site.pid) as memory:
                seconds = alerted.result() - began
                time.sleep(max(0, listening + AFTER_RESTART_SECONDS - time.monotonic()))
                return {
                    "stop_s": round(began - asked, 1),
                    "listening_s": round(listening - began, 1),
                    "alert_received_s": round(seconds, 1),
                    "ack_ms": self._senders.ack_ms(began, time.monotonic()),
                    "cpu_seconds": round(usage.cpu_seconds(site.pid), 1),
                    **memory.peak(),
                }

    def crash(self):
        return self.restart(signal.SIGKILL)

    def changed_settings(self):
        with (self._site.folder / "settings.toml").open("a") as file:
            file.write(CHANGED_RULE)
        return self.restart()

    def storm(self):
        """One host's lines come as fast as they are acknowledged, while other hosts lose a GPU one after another."""
        site, [requests] = self._site, cache.results(_storm, [(STORM_LINES,)])

        def ship():
            for request in requests:
                site.post_logs(request)
            return time.monotonic()

        with ThreadPoolExecutor(1) as thread, usage.Memory(site.pid) as memory:
            began, cpu, shipped, taken = time.monotonic(), usage.cpu_seconds(site.pid), thread.submit(ship), []
            while self._victims[1:] and not (
                shipped.done() and time.monotonic() > shipped.result() + AFTER_STORM_SECONDS
            ):
                time.sleep(XID_EVERY)
                taken.append(site.seconds_to_incident(self._victims.pop()))
            result = {
                "storm_s": round(shipped.result() - began, 1),
                "xids": len(taken),
                "xid_to_incident_s": {f"p{n}": round(np.percentile(taken, n), 2) for n in (50, 95, 100)},
                "ack_ms": self._senders.ack_ms(began, time.monotonic()),
                "cpu_seconds": round(usage.cpu_seconds(site.pid) - cpu, 1),
                **memory.peak(),
            }
        [stored] = site.client.query(
            f"SELECT sum(count) AS lines, count(*) AS events FROM events "
            f"WHERE host = '{Host(STORM_HOST).name}' AND code = 13"
        )
        assert stored["lines"] == STORM_LINES, stored
        return result | stored

    def _alerted(self, request, victim, seen):
        def is_alerted():
            bodies = [json.dumps(body) for *_, body in self._hook.requests[seen:]]
            return any(victim.cards[0].identity.id in body and "gpu-lost" in body for body in bodies)

        self._site.post_logs(request)
        eventually(is_alerted, timeout=400, step=0.02)
        return time.monotonic()


def _storm(lines):
    """As a log shipper sends them: a record for each line, with only its time and its text."""
    host, requests = Host(STORM_HOST), []
    for first in range(0, lines, LINES_A_REQUEST):
        request = ExportLogsServiceRequest()
        resource = request.resource_logs.add()
        resource.resource.attributes.add(key=wire.HOST_NAME).value.string_value = host.name
        records = resource.scope_logs.add().log_records
        for line in range(first, min(first + LINES_A_REQUEST, lines)):
            records.add(time_unix_nano=(PRESENT - (lines - line) * 100) * 1000).body.string_value = (
                f"NVRM: Xid (PCI:{host.cards[line // 1000 % 8].identity.pci[:-2]}): 13, pid=7, name=python, Graphics "
                f"SM Warp Exception on (GPC {line % 8}, TPC {line // 8 % 9}, SM {line // 72 % 2}): Out Of Range Address"
            )
        requests.append(request.SerializeToString())
    return requests


def start(site):
    site.start_collector("--config", site.folder / "settings.toml")


# The replay that changed settings begin goes on for long, so that part is last.
PARTS = ("status", "restart", "crash", "storm", "changed_settings")


def main(gpus=16_384, days=365, *parts):
    gpus, days = int(gpus), int(days)
    fleet, recordings = LargeFleet(gpus), record(gpus, MINUTES)
    cache.results(_storm, [(STORM_LINES,)])
    with Hook() as hook, old_fleet.copied(gpus, days, old_fleet.WHOLE_HOUR) as site:
        (site.folder / "settings.toml").write_text(SETTINGS.format(hook.url))
        start(site.start_clock())
        with Senders(site.url, site.token("agent"), recordings, site.started) as senders:
            site.client.analyze()
            senders.wait_until_caught_up()
            day = Day(site, fleet, hook, senders)
            for part in parts or PARTS:
                print(json.dumps({"gpus": gpus, "history_days": days, "part": part} | getattr(day, part)()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
