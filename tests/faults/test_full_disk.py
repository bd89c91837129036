"""A disk with no byte left, under the collector and under the agent."""

import contextlib
import gzip

import pytest

from fleetview import FleetviewError
from fleetview_agent.export.spool import Spool
from fleetview_agent.export.telemetry import Encoder
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts
from fleetview_core.util import times
from tests.rig.facts import readings, xid
from tests.rig.programs import eventually


def offer(site, first):
    facts = HostFacts("gpu001")
    with contextlib.suppress(ConnectionError):
        return site.request("POST", wire.METRICS_PATH, Encoder(facts, 1).metrics(readings(0, first, first + 100)))


def takes(site, first):
    response = offer(site, first)
    return response and response.status == 200


def test_the_collector_answers_503_and_recovers_unaided(site):
    with site.small_disk(site.data, 64) as disk:
        site.start_collector().send(readings=readings(0, 0, 100), events=[xid(5, 0, 119)])
        disk.fill()
        refused = eventually(lambda: offer(site, 100))
        assert (refused.status, refused.getheader("Retry-After")) == (503, "5")
        assert "nearly full" in str(site.client.status()["collector_errors"])
        with pytest.raises(FleetviewError):
            site.client.seal()
        disk.free()
        eventually(lambda: takes(site, 100))
        assert site.client.seal()["readings"] == 20
        eventually(lambda: site.client.status()["collector_errors"] == [])
        assert [one["cause"] for one in site.client.incidents()] == ["gsp-timeout"]


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_a_collector_that_ends_on_a_full_disk_loses_nothing(site, killed):
    with site.small_disk(site.data, 64) as disk:
        site.start_collector().send(readings=readings(0, 0, 100))
        disk.fill()
        site.kill_collector() if killed else site.collector.stop()
        attempt = site.start("collector", "--data", site.data, "--listen", "127.0.0.1:0")
        attempt.wait_for("No space left|Listening on")
        attempt.stop()
        disk.free()
        assert takes(site.start_collector(), 100)
        assert site.client.seal()["readings"] == 20


@pytest.mark.slow
def test_the_agent_gives_up_its_oldest_metrics_before_any_event_and_reports_it(site, machine):
    site.start_collector().collector.stop()
    plain = site.command
    with site.small_disk(machine.state, 16) as disk:
        agent, spool = site.start_agent(machine, interval=0.1), site.inside(machine.state / "spool")
        machine.log(machine.xid_line(0, 31))
        eventually(lambda: len(list(spool.glob("*.metrics.gz"))) >= 20)
        oldest, written = sorted(spool.glob("*.metrics.gz"))[:20], times.now()
        disk.fill()
        machine.log(machine.xid_line(1, 43))
        # On the disk, where a reboot does not take it.
        eventually(lambda: any(b"): 43," in gzip.decompress(path.read_bytes()) for path in spool.glob("*.logs.gz")))
        eventually(lambda: not any(path.exists() for path in oldest), timeout=120)
        assert "Data was lost because cannot write the spool: No space left" in agent.output
        disk.free()
        site.command, freed = plain, times.now()
        site.start_collector()
        eventually(lambda: not list(spool.iterdir()), timeout=60)
        assert [(one["code"], one["count"]) for one in site.client.events()] == [(31, 1), (43, 1)]
        assert site.client.host("gpu001")["sources"]["spool"].startswith("lost data")
        assert written - times.SECOND < site.count("samples", "epoch_us(min(ts))") < freed


def test_an_event_takes_the_place_of_metrics_in_memory_when_no_room_can_be_made(tmp_path):
    spool = Spool(tmp_path / "spool", 2**20)
    for _ in range(100):
        spool.add("metrics", b"on the disk")
    (tmp_path / "spool").rename(tmp_path / "away")
    (tmp_path / "spool").touch()
    for _ in range(64):
        spool.add("metrics", b"in memory")
    spool.add("logs", b"xid")
    assert [entry.payload for entry in spool.newest("logs", 10, 2**20)] == [b"xid"]
