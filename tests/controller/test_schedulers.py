import json
import os
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from fleetview.main import main
from fleetview_agent.app.collect_once import collect_once
from fleetview_analysis.oneshot import check
from fleetview_controller import outcome as formats
from fleetview_controller.outcome import CheckOutcome
from fleetview_controller.slurm import draining, scontrol
from fleetview_controller.slurm.reasons import DrainReason
from fleetview_core.catalog.xids import XidTable
from fleetview_core.config.settings import AgentSettings
from tests.rig.programs import COMMAND

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def host(machine, monkeypatch):
    machine.install_cuda()
    for name in ("KUBERNETES_SERVICE_HOST", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)
    return machine


def run(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)


def outcome_of(host, expected=None):
    collected, _ = collect_once(AgentSettings(host_root=str(host.root), kernel_log=str(host.kernel_log)), 30, 0, False)
    table = XidTable({}, {})
    return CheckOutcome(check.judge(collected, table, expected), check.disabling(collected, table, expected))


@pytest.mark.parametrize(
    ("script", "xid", "slurm_npd_nagios"),
    [
        ({}, None, (0, 0, 0)),
        ({}, 13, (0, 0, 1)),
        ({}, 79, (0, 0, 0)),
        ({}, 48, (0, 2, 2)),
        ({"nvmlInit.error": 4}, None, (0, 2, 3)),
        ({"nvmlInit.error": 9}, None, (0, 2, 2)),
        ({"cuInit.error": 100}, None, (0, 2, 2)),
        ({"cuInit.error": 804}, None, (0, 2, 2)),
        ({"*.fabric_state": 2}, None, (0, 2, 2)),
        ({"*.fabric_state": 2, "cuInit.error": 802}, None, (1, 1, 2)),
        ({"cuInit.error": 100}, 119, (1, 1, 2)),
        ({"1.all.error": 15}, 79, (1, 1, 2)),
        ({"1.remap_failed": 1}, 13, (1, 1, 2)),
    ],
)
def test_each_format_has_its_own_exit_codes(host, script, xid, slurm_npd_nagios):
    host.script(script)
    host.log(*[host.xid_line(1, xid)] * bool(xid), ago=30)
    outcome = outcome_of(host)
    assert tuple(formats.exit_code(style, outcome) for style in formats.STYLES) == slurm_npd_nagios
    assert formats.line("slurm", outcome).startswith("GPU CRITICAL") == bool(slurm_npd_nagios[0])


def test_a_missing_driver_or_gpu_counts_where_gpus_are_expected(host):
    assert [one["cause"] for one in outcome_of(host, expected=8).disabling] == ["gpu-lost"]
    host.script({"nvmlInit.error": 9})
    assert [one["cause"] for one in outcome_of(host, expected=4).disabling] == ["driver-not-loaded"]


def test_the_shipped_plugin_reports_a_lost_gpu_in_eighty_bytes(host):
    plugin = json.loads((DEPLOY / "node-problem-detector/fleetview-gpu.json").read_text())
    host.script({"1.all.error": 15})
    done = run(*plugin["rules"][0]["args"][1:])
    assert (done.exit_code, done.stdout[:9], done.stdout.count("\n")) == (1, "gpu-lost:", 1)
    assert plugin["rules"][0]["condition"] == plugin["conditions"][0]["type"]
    assert (
        len(formats.line("npd", CheckOutcome.unknown("é" * 99)).encode()) <= plugin["pluginConfig"]["max_output_length"]
    )


def test_outside_text_cannot_add_lines_or_performance_data():
    assert formats.line("nagios", CheckOutcome.unknown("a|b=1\nc")) == r"GPU UNKNOWN: a/b=1\nc"


@pytest.mark.parametrize("mistake", [["--no-such-flag"], ["--config", "/no/such/file"]])
@pytest.mark.parametrize(("style", "code"), [("slurm", 0), ("npd", 2), ("nagios", 3)])
def test_a_mistake_in_the_command_is_unknown_and_drains_nothing(mistake, style, code):
    done = run(f"--format={style}", *mistake)
    assert (done.exit_code, "UNKNOWN" in done.stdout, mistake[-1] in done.stderr) == (code, True, True)


def test_a_file_that_never_answers_meets_the_hard_timeout(tmp_path):
    os.mkfifo(tmp_path / "stuck.toml")
    command = [*COMMAND, "check", "--format=nagios", "--timeout=0.5", f"--config={tmp_path}/stuck.toml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (3, "GPU UNKNOWN: The check did not finish within 1.5 s\n")


def test_a_fault_must_show_twice():
    broken = CheckOutcome(CheckOutcome.unknown("").result, [{"cause": "driver-hung"}])
    second = CheckOutcome(broken.result | {"verdict": "healthy"}).confirming(broken)
    assert (second.disabling, second.result["verdict"]) == ([], "unknown")
    assert broken.confirming(broken).disabling == broken.disabling


def install_scontrol(folder, monkeypatch, script):
    (folder / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("exec sleep 60", "no answer within"),
        ("echo Unable to contact >&2; exit 1", "Unable to"),
        ("", "no single node"),
    ],
)
def test_a_failing_scontrol_is_reported(tmp_path, monkeypatch, script, printed):
    install_scontrol(tmp_path, monkeypatch, script)
    monkeypatch.setattr(scontrol, "CALL_SECONDS", 1 if "sleep" in script else 30)
    result = draining.act(scontrol.Scontrol(), "gpu1", CheckOutcome.unknown(""), 3, dry_run=False)
    assert (result["action"], printed in result["message"]) == ("failed", True)


@pytest.mark.parametrize(("flags", "action"), [(["--dry-run"], "would-drain"), (["--max-drained", 0], "capped")])
def test_neither_a_dry_run_nor_the_cap_fails_a_prolog(host, tmp_path, monkeypatch, flags, action):
    install_scontrol(tmp_path, monkeypatch, r'[ "$1" = show ] && printf "NodeName=n1\n   State=IDLE\n"')
    host.script({"1.all.error": 15})
    done = run("--drain", "--node", "n1", "--json", *flags)
    assert (done.exit_code, json.loads(done.stdout)["drain"]["action"]) == (0, action)


def test_a_node_that_failed_a_kernel_must_pass_one(tmp_path, monkeypatch):
    failed = CheckOutcome(
        CheckOutcome.unknown("").result, [{"cause": "gpu-fault", "summary": "wrong"}], 2, kernels_failed=1
    )
    listing = (
        f"NodeName=n1\n   State=IDLE+DRAIN\n   Reason={DrainReason.of(failed).encode()} [root@2026-01-01T00:00:00]"
    )
    install_scontrol(tmp_path, monkeypatch, f"echo '{listing}'")
    healthy = [CheckOutcome(failed.result | {"verdict": "healthy"}, gpus=2, kernels_passed=count) for count in (1, 2)]
    results = [draining.act(scontrol.Scontrol(), "n1", outcome, 3, dry_run=False) for outcome in healthy]
    assert [result["action"] for result in results] == ["none", "resumed"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fleetview: gpu-lost: GPU 3 (0000:4a:00.0) (needs 8 GPUs)", ("gpu-lost: GPU 3 (0000:4a:00.0)", 8, False)),
        ("fleetview: gpu-fault: wrong (needs 1 GPU and --active) : reboot issued", ("gpu-fault: wrong", 1, True)),
        ("fleetview: gpu-lost: gone (needs 8 GPUs), ticket 12", None),
        ("replacing a fan", None),
    ],
)
def test_the_released_reason_text_is_recognised_and_still_written(text, expected):
    reason = DrainReason.decode(text)
    assert reason == expected
    assert reason is None or reason.encode() == text.removesuffix(" : reboot issued")


@pytest.mark.parametrize(("printed", "code"), [("GPU CRITICAL: gpu-lost", 1), ("Traceback", 0)])
def test_the_prolog_fails_on_the_verdict_alone(tmp_path, printed, code):
    (tmp_path / "fleetview").write_text(f"#!/bin/sh\necho {printed}\nexit 1\n")
    (tmp_path / "fleetview").chmod(0o755)
    assert subprocess.run([DEPLOY / "slurm/fleetview-prolog"], env={"PATH": str(tmp_path)}).returncode == code
