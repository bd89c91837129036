"""The running agent: pausing, its own status, and sources that fail."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from fleetview_core.model.facts import longest_gap
from fleetview_core.util import times
from fleetview_core.util.times import SECOND
from tests.rig.programs import causes, children, eventually, usable


def holders_of_the_driver(agent):
    found = []
    for pid in children(agent.process.pid):
        with contextlib.suppress(OSError):
            found += [pid] * any(
                name in Path(f"/proc/{pid}/cmdline").read_text() for name in ("nvml.worker", "cuda.probe")
            )
    return found


@pytest.fixture(autouse=True)
def _commands_run_on_the_machine(site, machine):
    site.environment["FLEETVIEW_AGENT_STATE"] = machine.environment["FLEETVIEW_AGENT_STATE"]


@pytest.mark.slow
def test_a_pause_releases_the_driver_lasts_through_a_restart_and_is_maintenance(watch, site, served):
    until = watch()
    until(usable(4))
    assert holders_of_the_driver(until.agent)
    assert site.run("agent", "pause", "--for", "1h").returncode == 0
    assert holders_of_the_driver(until.agent) == []
    sources = site.json("agent", "status")["sources"]
    assert (sources["nvml"], sources["cuda"], sources["kernel-log"]) == ("paused", "paused", "ok")
    until(lambda host: host["gpu_counts"]["maintenance"] == 4)
    until.agent.stop()
    # Long enough for a host that is not paused to miss three readings.
    until(lambda host: times.now() - times.from_iso(host["last_seen"]) > longest_gap(SECOND // 2))
    until = watch()
    eventually(lambda: "paused until" in site.run("agent", "status").stdout)
    assert holders_of_the_driver(until.agent) == []
    assert "again" in site.run("agent", "resume").stdout
    assert "not paused" in site.run("agent", "resume").stdout
    until(usable(4))
    assert served.incidents(all=True) == []
    assert served.client.availability()["maintenance_seconds"] > 4 * 2
    (destination,) = site.json("agent", "status")["destinations"]
    assert (destination["url"], bool(destination["last_delivery"]), destination["problem"]) == (served.url, True, None)


@pytest.mark.slow
def test_a_pause_ends_by_itself(watch, site, served):
    until = watch()
    until(usable(4))
    site.run("agent", "pause", "--for", "2s")
    eventually(lambda: served.client.availability()["maintenance_seconds"])
    until(usable(4))


def test_without_an_agent_the_commands_say_so(site):
    done = site.run("agent", "status", "--state", site.folder)
    assert (done.returncode, "No agent is running" in done.stderr) == (1, True)


@pytest.mark.slow
def test_losing_its_own_devices_is_unknown_and_not_broken(watch, machine, served):
    node = machine.root / "dev/nvidia0"
    machine.write("dev/nvidia0", "")
    until = watch()
    until(usable(4))
    # Root passes every test of mode bits.
    deny, allow = (["chattr", "+i"], ["chattr", "-i"]) if os.geteuid() == 0 else (["chmod", "0"], ["chmod", "600"])
    if subprocess.run([*deny, node], capture_output=True).returncode:
        pytest.skip("this file system cannot deny root a file")
    try:
        machine.show([1, 2, 3])
        host = until(
            lambda host: host["gpu_counts"]["unknown"] == 4 and "itself has lost access" in host["sources"]["nvml"]
        )
        heartbeats = set()
        until(lambda later: heartbeats.add(later["last_seen"]) or len(heartbeats) > 5)
        served.client.analyze()
        assert (host["blind_spots"], served.incidents(all=True)) == (["nvml"], [])
    finally:
        subprocess.run([*allow, node], check=True)
    until(causes("gpu-lost"))


def test_a_source_that_blocks_stops_neither_the_others_nor_the_exit(watch, machine):
    (machine.root / "etc/os-release").unlink()
    os.mkfifo(machine.root / "etc/os-release")
    until = watch()
    assert "os.name" not in until(usable(4))["config"]
    machine.log(machine.xid_line(0, 31))
    until(causes("application-bug"))
    assert until.agent.stop() == 0
