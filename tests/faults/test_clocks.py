"""Wall clocks that jump, or are years off, under a running agent or collector."""

import pytest

from fleetview_core.util.times import DAY, HOUR, MINUTE, SECOND, now
from tests.rig.facts import gpus, readings, xid
from tests.rig.programs import eventually

pytestmark = pytest.mark.slow

YEAR = 365 * DAY
MOVABLE = """
import pathlib, time
real = time.time_ns
time.time_ns = lambda: real() + 1000 * int(pathlib.Path({path!r}).read_text())
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.fixture
def set_clock(site):
    """For the programs that the site starts: how far ahead their wall clock is."""

    def move(ahead):
        (site.folder / "draft").write_text(str(ahead))
        (site.folder / "draft").replace(site.folder / "ahead")

    move(0)
    site.run_first(MOVABLE.format(path=str(site.folder / "ahead")))
    return move


def host_where(client, condition):
    return eventually(lambda: client.hosts() and condition(client.host("gpu001")))


@pytest.mark.parametrize("ahead", [3 * YEAR, -3 * YEAR, -2 * HOUR])
def test_an_agents_clock_is_named_while_wrong_and_hides_nothing_once_mended(served, site, machine, set_clock, ahead):
    site.url = served.url
    site.start_agent(machine, interval=0.3)
    host_where(served.client, lambda host: host["gpu_counts"]["available"] == 4)
    # The agent ignores a step only once it has found that its clock agrees with the collector's.
    for temperature in (60, 61):
        machine.set(temperature=temperature)
        host_where(
            served.client, lambda host, wanted=temperature: host["gpus"][0]["metrics"]["temperature_celsius"] == wanted
        )
    set_clock(ahead)
    word = "ahead" if ahead > 0 else "behind"
    eventually(lambda: served.client.status()["blind_spots"].get("clock") == ["gpu001"])
    host_where(served.client, lambda host: word in host["sources"].get("clock", ""))
    set_clock(0)
    machine.set(temperature=77)
    host_where(served.client, lambda host: host["gpus"][0]["metrics"]["temperature_celsius"] == 77)
    machine.lose(2)
    eventually(lambda: [one["cause"] for one in served.incidents()] == ["gpu-lost"])
    eventually(lambda: "clock" not in served.client.status()["blind_spots"])
    assert served.client.query("SELECT * FROM samples WHERE ts > now() + INTERVAL 1 DAY") == []


@pytest.mark.parametrize("ahead", [3 * YEAR, -3 * YEAR])
def test_a_jump_of_the_collectors_clock_expires_nothing_and_hides_nothing_once_mended(site, set_clock, ahead):
    start = now() - MINUTE
    site.start_collector().send(gpus=gpus(2), readings=readings([0, 1], 0, 30, start=start))
    assert site.client.seal()["readings"] == 6
    set_clock(ahead)
    if ahead > 0:
        site.send(readings=readings([0, 1], 30, 40, start=start))
    site.client.analyze()
    site.client.seal()
    set_clock(0)
    late = now() - 10 * SECOND
    site.send(readings=readings([0, 1], 0, 20, start=late), events=[xid(5, 1, 79, start=late)])
    site.client.analyze()
    assert site.count("samples") == (12 if ahead > 0 else 10)
    eventually(lambda: [one["cause"] for one in site.client.incidents()] == ["gpu-lost"])
    assert site.client.status()["collector_errors"] == []


def test_a_collector_that_starts_years_ahead_expires_nothing(site, set_clock):
    site.start_collector().send(gpus=gpus(2), readings=readings([0, 1], 0, 30, start=now() - MINUTE))
    site.client.seal()
    for _ in range(2):
        site.collector.stop()
        set_clock(3 * YEAR)
        site.start_collector().client.seal()
    assert site.count("samples") == 6
