"""Every agent returns with an hour's backlog, after the collector was down: python -m bench.backlog [HOSTS]."""

import json
import sys
import tempfile
import time

from bench import cache, old_fleet, payloads, usage
from bench.fleet import Host, LargeFleet, step_at
from bench.senders import STEPS_A_MINUTE, Senders, next_batch, record
from bench.site import PRESENT, BenchSite
from fleetview_core.model import wire
from fleetview_core.util.times import HOUR

LONGEST_MINUTES, HOSTS_A_FILE = 12, 64
XID_EVERY = 10
_MISSED = range(step_at(PRESENT - HOUR), step_at(PRESENT))


def _backlogs(first):
    """For each host, the batches that its sender would make, with the first to be sent last."""
    made = []
    for host in map(Host, range(first, first + HOSTS_A_FILE)):
        logs = [payloads.logs(news) for step in _MISSED if (news := host.news([step]))]
        metrics, *rest = _batches(wire.METRICS_PATH, payloads.metrics(host, _MISSED)[0])
        made.append([metrics, *_batches(wire.LOGS_PATH, logs), *rest][::-1])
    return made


def _batches(path, spool):
    spool = spool[::-1]
    while count := next_batch(spool):
        yield path, payloads.packed(b"".join(spool[:count]))
        del spool[:count]


def measure(site, fleet, senders):
    """Until the last backlog is acknowledged."""
    victims, xids, live, next_xid = fleet.healthy, [], None, site.started + XID_EVERY
    while senders.backlog or live is None:
        assert time.monotonic() - site.started < LONGEST_MINUTES * 60, f"{senders.backlog:,} batches are left"
        time.sleep(0.5)
        if live is None and not site.client.status()["gpus"]["unknown"]:
            live = time.monotonic() - site.started
        if time.monotonic() > next_xid and victims:
            xids.append(site.seconds_to_incident(victims.pop()))
            next_xid = time.monotonic() + XID_EVERY
    return {
        "every_gpu_live_s": round(live, 1),
        "backlog_stored_s": round(time.monotonic() - site.started),
        "live_ack_ms": senders.ack_ms(0, time.monotonic()),
        "slowest_xid_to_incident_s": round(max(xids), 2),
        "refusals": senders.refusals,
        "cpu_seconds": round(usage.cpu_seconds(site.pid), 1),
    }


def main(hosts=2048):
    fleet = LargeFleet(sum(len(Host(number).cards) for number in range(hosts)))
    recordings = record(fleet.gpus, LONGEST_MINUTES)
    files = cache.results(_backlogs, [(first,) for first in range(0, hosts, HOSTS_A_FILE)])
    backlogs, step = [own for file in files for own in file][:hosts], sum(one.points for one in recordings)
    with tempfile.TemporaryDirectory() as folder, BenchSite(folder) as site:
        old_fleet.write(site.data, fleet, days=1, minutes=1, until=PRESENT - HOUR)
        old_fleet.diagnose(site, PRESENT - HOUR)
        site.start_clock().start_collector()
        with (
            usage.Memory(site.pid) as memory,
            Senders(site.url, site.token("agent"), recordings, site.started, backlogs=backlogs) as senders,
        ):
            result = {"hosts": hosts, "gpus": fleet.gpus} | measure(site, fleet, senders) | memory.peak()
            print(json.dumps(result), flush=True)
        points = step * (STEPS_A_MINUTE + len(_MISSED)) + senders.points
        site.check_stored(points)
    print(json.dumps({"points_sent_and_stored": points}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
