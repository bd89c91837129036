"""What one more Xid costs, on a host that has logged an Xid 13 every 40 minutes for a day, and for a month."""

import json
import tempfile

from bench import old_fleet, payloads, usage
from bench.fleet import LargeFleet
from bench.senders import Senders, record
from bench.site import BenchSite
from fleetview_core.util.times import MINUTE

GPUS, MINUTES, EVERY, REPEATS = 32, 10, 40 * MINUTE, 10


def crashes(fleet, since, until):
    for at in range(since, until, EVERY):
        fleet.hosts[0].crash(at)


def measure(days, recordings):
    fleet = LargeFleet(GPUS)
    noisy, *others = fleet.hosts

    def crash():
        noisy.crash(site.now())
        site.post_logs(payloads.logs(noisy.take()))

    def cost(action):
        """With the whole analysis that follows it."""
        before = usage.cpu_seconds(site.pid)
        for _ in range(REPEATS):
            action()
            site.client.analyze()
        return round((usage.cpu_seconds(site.pid) - before) / REPEATS, 3)

    def wait_behind_it(victim):
        crash()
        return round(site.seconds_to_incident(victim), 2)

    with tempfile.TemporaryDirectory() as folder, BenchSite(folder) as site:
        old_fleet.write(site.data, fleet, days, minutes=1, trouble=crashes)
        site.start_clock().start_collector()
        with Senders(site.url, site.token("agent"), recordings, site.started):
            site.client.analyze()
            return {
                "days": days,
                "cpu_seconds_of_an_analysis_with_no_xid": cost(lambda: None),
                "cpu_seconds_with_one_more_xid": cost(crash),
                "other_hosts_xid_79_to_incident_s": max(map(wait_behind_it, others)),
            }


if __name__ == "__main__":
    recorded = record(GPUS, MINUTES)
    for length in (1, 30):
        print(json.dumps(measure(length, recorded)), flush=True)
