"""A fleet in the middle of an upgrade: each pair of released and current programs works together."""

import sys

import pytest

from fleetview import FleetviewError
from tests.releases import questions, release
from tests.releases.comparison import assert_same
from tests.releases.sites import AGENT_HOST, recorded
from tests.rig.programs import eventually

pytestmark = pytest.mark.system


@pytest.fixture(params=["released collector", "current collector"])
def pythons(request):
    """The collector's interpreter, and that of the programs that talk to it."""
    pair = release.python(), sys.executable
    return pair if request.param == "released collector" else pair[::-1]


def host_once(site, is_reached):
    def probe():
        try:
            site.client.analyze()
            host = site.client.host(AGENT_HOST)
        except FleetviewError:
            return None
        return is_reached(host) and host

    return eventually(probe, timeout=120)


def test_an_agent_reports_its_host_and_a_lost_gpu(site, pythons):
    machine = site.machine
    machine.install_torch("opt/env/lib/python3.11/site-packages", "2.5.1+cu124", "12.4", "sm_80 sm_90")
    machine.start_container("trainer", 4000, gpus=[0])
    machine.set(1, processes="4000 1048576")
    site.environment["FLEETVIEW_AGENT_ENVIRONMENTS"] = "/opt/env"
    site.use(pythons[0], at=None).start_collector()
    site.use(pythons[1], at=None).start_agent(machine)
    host = host_once(site, lambda host: host["environments"] and host["containers"] and host["sources"].get("cuda"))
    assert (host["state"], host["blind_spots"], host["driver"]) == ("ok", [], "570.86.15")
    assert (host["containers"][0]["access"], host["environments"][0]["builds"][0]["cuda"]) == ("ok", "12.4")
    assert [process["pid"] for process in host["gpus"][1]["processes"]] == [4000]
    gpu = host_once(site, lambda host: host["gpus"][0]["metrics"].get("cuda_available"))["gpus"][0]
    released = recorded("history")[f"GET hosts/{AGENT_HOST}"]["gpus"][0]
    assert_same({key: released[key] for key in ("metrics", "config")}, gpu)
    machine.lose(0)
    host_once(site, lambda host: host["causes"] == ["gpu-lost"] and site.client.events())
    assert {(event["code"], event["gpu"]) for event in site.client.events(code=79)} == {(79, machine.uuid(0))}
    assert site.client.status()["collector_errors"] == []


def test_commands_print_json_with_every_released_key(site, pythons):
    site.use(pythons[0]).open().use(pythons[1])
    assert questions.missing_keys(site, questions.COMMANDS) == {}


def test_commands_print_text(site, pythons):
    site.use(pythons[0]).open().use(pythons[1])
    printed = {command: questions.run_command(site, command) for command in questions.COMMANDS}
    assert "gsp-timeout" in printed["status"] and "A technician is on the way" in printed["incidents {incident}"]
    assert site.count("samples WHERE host = 'again'") == 6
    assert site.run("backup", site.folder / "backup.tar").returncode == 0


def test_the_python_client_reads_and_acts(site, pythons):
    site.use(pythons[0]).open().use(pythons[1])
    assert site.run_script("use_client.py") == {
        "gpus": 24,
        "hosts": 12,
        "causes": ["cuda-unavailable"],
        "xids": [119, 48],
        "rows": [{"n": 6}],
        "acknowledged": ["ada", "ada"],
        "refusal names the host": True,
    }
