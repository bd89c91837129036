import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleetview_controller.outcome import CheckOutcome
from fleetview_controller.slurm import draining
from fleetview_controller.slurm.scontrol import Scontrol
from tests.system import slurm_cluster
from tests.system.debian_servers import USES_APT_OR_DIST

pytestmark = [pytest.mark.system, USES_APT_OR_DIST]

DEPLOY = Path(__file__).parents[2] / "deploy" / "slurm"


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    with slurm_cluster.cluster(tmp_path_factory.mktemp("slurm")) as programs:
        monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
        yield programs


def scontrol(*arguments):
    return subprocess.run(["scontrol", *arguments], check=True, capture_output=True, text=True, timeout=30).stdout


def drained():
    """Reasons by node, read without the product's parser."""
    lines = [line for line in scontrol("--oneliner", "show", "node").splitlines() if "+DRAIN" in line]
    return {line.split()[0].removeprefix("NodeName="): re.search(r"Reason=(.*) \[", line)[1] for line in lines}


@pytest.fixture
def health_check(slurm, machine, tmp_path):
    """The shipped wrapper, run as slurmd runs it: no arguments, and no PATH."""
    machine.install_cuda()

    def run(options="--drain", node="gpu1"):
        variables = {"PATH": f"{slurm}:{Path(sys.executable).parent}:/usr/bin:/bin", "NO_SYSLOG": "1"}
        variables |= {**machine.environment, **({"OPTIONS": options} if options else {})}
        settings = tmp_path / "defaults"
        settings.write_text("".join(f"{name}='{value}'\n" for name, value in variables.items()))
        bare = {"HEALTH_CHECK_SETTINGS": str(settings), **({"SLURMD_NODENAME": node} if node else {})}
        done = subprocess.run([DEPLOY / "fleetview-health-check"], env=bare, capture_output=True, text=True, timeout=60)
        return done.stdout

    return run


def test_a_node_is_drained_for_a_lost_gpu_and_resumed_once_it_is_back(machine, health_check):
    machine.script({"1.all.error": 15})
    assert ("would drain" in health_check(options=None), drained()) == (True, {})
    said = health_check()
    assert re.fullmatch(r"fleetview: gpu-lost: .* \(needs 4 GPUs\)", drained().get("gpu1", "")), said

    machine.script({"1.all.error": None, "nvmlInit.error": 4})
    assert "stays drained" in health_check()
    machine.script({"nvmlInit.error": None})
    machine.show([0, 2, 3])
    assert "3 of the 4 GPUs" in health_check()
    machine.show(range(4))
    assert ("would resume" in health_check("--dry-run"), list(drained())) == (True, ["gpu1"])
    assert ("gpu1: resumed" in health_check(), drained()) == (True, {})
    assert "Reason=" not in scontrol("show", "node", "gpu1")


def test_log_lines_do_not_drain_and_a_node_is_found_by_its_host_name(machine, health_check):
    machine.log(machine.xid_line(0, 13), machine.xid_line(1, 48), ago=30)
    assert ("UNCONFIRMED" in health_check(node=None), drained()) == (True, {})
    machine.set(1, remap_failed=1)
    said = health_check(node=None)
    assert list(drained()) == ["alias"], said


def broken(summary="GPU 1: lost"):
    return CheckOutcome(CheckOutcome.unknown("").result, [{"cause": "gpu-lost", "summary": summary}], gpus=4)


HEALTHY = CheckOutcome(CheckOutcome.unknown("").result | {"verdict": "healthy"}, gpus=4)


def act(node, outcome, cap=3):
    return draining.act(Scontrol(), node, outcome, cap, dry_run=False)["action"]


def test_other_peoples_reasons_are_neither_replaced_nor_resumed(slurm):
    scontrol("update", "NodeName=gpu1", "State=DRAIN", "Reason=fleetview: says it is fine, but keep it out")
    scontrol("update", "NodeName=gpu2", "State=DOWN", "Reason=new disks")
    assert act("gpu3", broken()) == "drained"
    scontrol("update", "NodeName=gpu3", "State=DRAIN", f"Reason={drained()['gpu3']} RMA 1234")
    before = scontrol("show", "node")
    assert {act(node, outcome) for node in ("gpu1", "gpu2", "gpu3") for outcome in (broken(), HEALTHY)} == {"none"}
    assert re.findall("Reason=.*", scontrol("show", "node")) == re.findall("Reason=.*", before)


def test_nodes_that_race_stop_at_the_cap(slurm):
    nodes = [f"gpu{number}" for number in range(1, 9)]
    for _ in range(3):
        with ThreadPoolExecutor(8) as pool:
            actions = list(pool.map(lambda node: act(node, broken(), cap=2), nodes))
        assert 1 <= actions.count("drained") == len(drained()) <= 2
        # The next round of checks takes up any room that is left.
        actions = [act(node, broken(), cap=2) for node in nodes]
        assert (len(drained()), actions.count("capped")) == (2, 6)
        assert [act(node, HEALTHY) for node in drained()] == ["resumed"] * 2


def test_outside_text_stays_in_the_reason(slurm):
    assert act("gpu1", broken('x" State=DOWN NodeName=gpu2\nNodeName=gpu3 $(id) [a@b] é')) == "drained"
    assert (list(drained()), "$(id)" in drained()["gpu1"], "+DOWN" in scontrol("show", "node")) == (
        ["gpu1"],
        True,
        False,
    )
    assert [act(name, broken()) for name in ("gpu[2-3]", "ALL", "nowhere")] == ["failed"] * 3
    assert (act("gpu1", HEALTHY), drained()) == ("resumed", {})
