"""A collector that cannot do its work says so, to its destinations, its health check and systemd."""

import contextlib
import socket

import pytest

from tests.faults.test_full_disk import offer, takes
from tests.rig.facts import readings
from tests.rig.programs import eventually
from tests.rig.receivers import Hook

pytestmark = pytest.mark.slow

DIES_ONCE = """
import asyncio
from fleetview_collector.app import server
from fleetview_collector.ingest.queue import IngestQueue
from fleetview_core.util.sdnotify import ServiceManager
server.RESTART_AFTER_ALERT_SECONDS, real = 4, IngestQueue.run_forever
is_ready, tell_ready = asyncio.Event(), ServiceManager.ready
ServiceManager.ready = lambda self: (tell_ready(self), is_ready.set())
async def dies(self):
    IngestQueue.run_forever = real
    await is_ready.wait()
    raise MemoryError("no more")
IngestQueue.run_forever = dies
"""


@pytest.fixture
def hook(site):
    with Hook() as made:
        file = site.folder / "settings.toml"
        file.write_text(f'[alerts]\ngroup_wait = 0\nresolve_wait = 0\n[notify.ops]\nurl = "{made.url}"\n')
        site.environment["FLEETVIEW_CONFIG"] = str(file)
        yield made


def health(site):
    with contextlib.suppress(ConnectionError):
        return site.request("GET", "/healthz", role=None).status


def test_a_full_disk_pages_and_fails_the_health_check(site, hook):
    with site.small_disk(site.data, 64) as disk:
        site.start_collector().send(readings=readings(0, 0, 100))
        disk.fill()
        assert eventually(lambda: offer(site, 100)).status == 503
        page = hook.wait(1)[0]
        assert page["title"].startswith("[CRITICAL] collector-fault") and health(site) == 503
        disk.free()
        eventually(lambda: takes(site, 100) and health(site) == 200)
        eventually(lambda: hook.bodies()[-1]["status"] == "resolved", timeout=90)


def test_a_dead_loop_stops_the_watchdogs_pings_until_it_is_started_again(site, hook):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(site.folder / "notify"))
        systemd.settimeout(60)
        site.environment |= {"NOTIFY_SOCKET": str(site.folder / "notify"), "WATCHDOG_USEC": "1000000"}
        site.run_first(DIES_ONCE)
        site.start_collector()
        said = iter(lambda: systemd.recv(4096).decode(), "")
        next(line for line in said if "commit loop has died" in line)
        assert "WATCHDOG=1" not in [next(said) for _ in range(3)]
        next(line for line in said if line == "STATUS=Running")
    assert "commit loop has died" in hook.wait(1)[0]["text"]
    eventually(lambda: takes(site, 0))
    site.collector.stop()
    # The one traceback is the loop's own.
    site.collector.log.write_text(site.collector.output.replace("Traceback", "", 1))


def test_alerting_that_fails_is_told_past_it(site, hook):
    site.run_first("from fleetview_collector.alerting import open_alerts; open_alerts.current = lambda *_: 1 / 0")
    site.start_collector()
    assert "Alerting fails: division by zero" in hook.wait(1)[0]["text"] and health(site) == 503
    site.collector.stop()
    site.collector.log.write_text(site.collector.output.replace("Traceback", "", 1))
