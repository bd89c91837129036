"""The agent and the collector as real processes."""

import shutil
import signal
from itertools import pairwise
from pathlib import Path

import pytest

from fleetview_core.util.times import SECOND, from_iso, now
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.certificates import certificate
from tests.rig.programs import children, eventually
from tests.rig.screen import shown


async def test_xid_79_reaches_the_api_the_commands_and_the_dashboard(site, machine):
    site.start_collector().start_agent(machine, interval=10)
    async with Dashboard(site.client).run_test() as pilot:
        await shown(pilot, "4 of 4 GPUs usable")
        machine.lose(2)
        await shown(pilot, "3 of 4 GPUs usable", "gpu-lost")
        await pilot.press("enter")
        await shown(pilot, "fallen off the bus", "power-cycle")
    (incident,) = site.json("incidents")
    assert (incident["cause"], incident["severity"], incident["owner"]) == ("gpu-lost", "critical", "hardware")
    card = machine.uuid(2)
    assert incident["subjects"] == [{"host": "gpu001", "gpu": card, "pci": machine.pci(2), "kind": "gpu", "id": card}]
    assert site.json("query", "SELECT sum(count) AS n FROM events WHERE code = 79") == [{"n": 1}]
    status = site.run("status").stdout
    assert "gpu-lost" in status and max(map(len, status.splitlines())) <= 80


@pytest.mark.slow
def test_every_reading_is_stored_once_across_a_killed_collector(site, machine):
    interval = 0.5
    agent = site.start_collector().start_agent(machine, interval=interval)
    eventually(lambda: site.client.status()["gpus"]["available"])
    site.collector.stop(signal.SIGKILL)
    machine.log(machine.xid_line(0, 31))
    spool = machine.state / "spool"
    eventually(lambda: len(list(spool.glob("*.metrics.gz"))) >= 8)
    # As if the acknowledgements had been lost: these are sent again later.
    shutil.copytree(spool, site.folder / "copy", ignore=shutil.ignore_patterns("*.partial"))
    site.start_collector()
    machine.log(machine.xid_line(1, 31))
    eventually(lambda: not list(spool.iterdir()) and len(site.client.events()) == 2)
    agent.stop()
    stopped = now()
    shutil.copytree(site.folder / "copy", spool, dirs_exist_ok=True)
    site.start_agent(machine, interval=interval)
    eventually(lambda: not list(spool.iterdir()))

    rows = [
        row for row in site.client.query("SELECT gpu, ts FROM samples ORDER BY ts") if from_iso(row["ts"]) < stopped
    ]
    moments = [from_iso(row["ts"]) for row in rows if row["gpu"] == machine.uuid(0)]
    assert len(set(moments)) == len(moments) >= 9 and len(rows) == 4 * len(moments)
    # The first reading waits for the driver to start; after it, none is missing.
    assert {round((later - earlier) / SECOND / interval) for earlier, later in pairwise(moments[1:])} == {1}
    assert [event["count"] for event in site.client.events()] == [1, 1]


@pytest.mark.slow
def test_a_new_collector_is_told_about_the_host_again(site, machine):
    machine.log(machine.xid_line(0, 119), ago=60)
    site.start_collector().start_agent(machine)
    eventually(site.client.incidents)
    site.collector.stop()
    for file in site.data.glob("fleetview.duckdb*"):
        file.unlink()
    site.start_collector()
    assert eventually(lambda: site.client.hosts() and site.client.host("gpu001")["config"])["gpu.count"] == "4"
    assert eventually(site.client.incidents)[0]["cause"] == "gsp-timeout"


@pytest.mark.slow
def test_up_watches_this_host_and_leaves_nothing_running(site, machine):
    machine.write("sys/module/nvidia/version", "570.86.15")
    chain, key = certificate(site.folder, "own")
    tls = ["--tls-cert", chain, "--tls-key", key]
    up = site.start("up", "--or-demo", "--listen", "127.0.0.1:0", *tls, environment=machine.environment)
    up.wait_for(r"(?s)Serving at https://.*4 of 4 GPUs usable")
    assert site.json("status")["simulated"] is False
    started = children(up.process.pid)
    up.stop()
    assert len(started) == 2 and not any(Path(f"/proc/{pid}").exists() for pid in started)


@pytest.mark.slow
def test_without_a_gpu_the_demo_runs_and_keeps_nothing(site, machine):
    scratch = site.folder / "tmp"
    scratch.mkdir()
    demo = site.start("up", "--or-demo", environment=machine.environment | {"TMPDIR": str(scratch)})
    demo.wait_for(r"(?s)no NVIDIA GPU.*of 256 GPUs usable.*SIMULATED")
    assert {"gsp-timeout", "host-silent"} <= {incident["cause"] for incident in site.json("incidents")}
    demo.stop()
    assert not list(scratch.iterdir())
