"""Pausing, the agent's own status, a wrong clock, and other OTLP endpoints."""

import contextlib
import http.server
import os
import subprocess
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from fleetview import FleetviewError
from fleetview_agent.export.endpoints import of_environment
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
    time.sleep(2)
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
        time.sleep(2.5)
        assert (host["blind_spots"], served.incidents(all=True)) == (["nvml"], [])
    finally:
        subprocess.run([*allow, node], check=True)
    until(causes("gpu-lost"))


def test_the_standard_variables_name_another_endpoint_and_its_clock_shows_skew(site, machine):
    taken = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            taken.append((self.path, self.headers["api-key"], self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.send_header("Date", formatdate(time.time() - 7200, usegmt=True))
            self.send_header("Content-Type", "application/x-protobuf")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        variables = {
            "ENDPOINT": f"http://127.0.0.1:{server.server_port}/otlp",
            "HEADERS": "api-key=a%20b",
            "COMPRESSION": "none",
        }
        environment = machine.environment | {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
        agent = site.start("agent", "--interval", "0.3", environment=environment)
        eventually(
            lambda: (
                any(b"2h ahead" in body for _, _, body in taken) and any(b"hw.power" in body for _, _, body in taken)
            )
        )
        server.shutdown()
    assert {one[:2] for one in taken} == {("/otlp/v1/logs", "a b"), ("/otlp/v1/metrics", "a b")}
    assert "a b" not in agent.output


def test_a_signals_own_endpoint_is_taken_whole_and_grpc_is_refused():
    found = of_environment({"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://127.0.0.1:1/in"})
    assert {signal: one.path for signal, one in found.items()} == {"metrics": "/in"}
    with pytest.raises(FleetviewError, match="only http/protobuf"):
        of_environment({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
