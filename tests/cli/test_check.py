import ast
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from fleetview.main import main
from fleetview_agent.sources.containers.source import ContainerSource
from fleetview_agent.sources.cuda.source import CudaSource
from fleetview_agent.sources.environments import tensor_test
from fleetview_agent.sources.environments.source import EnvironmentSource
from fleetview_core.model.facts import Snapshot, Topic
from tests.rig.facts import START, gpus, readings
from tests.rig.machine import DRIVER


def run(*arguments, input=None, **environment):
    return CliRunner(env={"COLUMNS": "80", **environment}).invoke(
        main, list(map(str, arguments)), input, catch_exceptions=False
    )


@pytest.fixture
def check(machine):
    machine.install_cuda()

    def run_check(*arguments, **environment):
        environment = {
            "KUBERNETES_SERVICE_HOST": None,
            "CUDA_VISIBLE_DEVICES": None,
            **machine.environment,
            **environment,
        }
        done = run("check", "--json", "--timeout", 30, *arguments, **environment)
        run_check.result = json.loads(done.stdout)
        return done.exit_code, [finding["cause"] for finding in run_check.result["findings"]]

    return run_check


def test_a_healthy_host_says_what_it_could_not_see(machine, check):
    machine.kernel_log.unlink()
    assert (check("--expect-gpus", 4), check.result["verdict"]) == ((0, []), "healthy")
    assert [line.partition(":")[0] for line in check.result["not_checked"]] == ["Xid errors"]
    assert not any("context" in call for call in machine.cuda_calls)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ({"nvmlInit.error": 9}, (2, ["driver-not-loaded"])),
        ({"nvmlInit.error": 18}, (2, ["driver-library-mismatch"])),
        ({"nvmlInit.error": 4}, (3, [])),
        ({"1.all.error": 15}, (2, ["gpu-lost"])),
        ({"1.remap_failed": 1}, (2, ["gpu-memory-fault"])),
        ({"1.mig_enabled": 1, "1.mig_instances": 0}, (2, ["mig-no-instance"])),
        ({"1.compute_mode": 2}, (2, ["gpu-busy"])),
        ({"1.compute_mode": 3}, (0, [])),
        ({"*.fabric_state": 2, "cuInit.error": 802}, (2, ["fabric-manager"])),
        ({"cuInit.error": 803}, (2, ["driver-library-mismatch"])),
        ({"cuInit.error": 804}, (2, ["forward-compat"])),
        ({"cuInit.error": 100}, (2, ["cuda-unavailable"])),
        ({"cuInit.error": 34}, (1, ["library-conflict"])),
        ({"cuInit.error": 304}, (3, [])),
    ],
)
def test_the_verdict_and_its_exit_code(machine, check, script, expected):
    machine.script(script)
    assert check() == expected


def test_a_hung_driver_does_not_hang_the_check(machine, check):
    machine.script({"0.nvmlDeviceGetPowerUsage.hang": 1})
    assert check("--timeout", 1, "--start-timeout", 20) == (2, ["driver-hung"])


def test_the_kernel_log_counts_and_an_applications_xid_is_only_a_warning(machine, check):
    machine.log(machine.xid_line(0, 13), ago=60)
    assert check() == (1, ["application-bug"])
    machine.log(machine.xid_line(1, 119), ago=30)
    assert check() == (2, ["gsp-timeout", "application-bug"])


def test_too_few_gpus_and_hidden_gpus(check):
    assert check("--expect-gpus", 8) == (2, ["gpu-lost"])
    assert check(CUDA_VISIBLE_DEVICES="4") == (1, ["devices-hidden"])
    assert check(CUDA_VISIBLE_DEVICES="3") == (0, [])


def test_a_job_that_was_given_no_gpu_does_not_blame_the_hardware(machine, check):
    machine.show([])
    assert check(SLURM_JOB_ID="7") == (1, ["devices-hidden"])


def test_active_finds_a_gpu_that_computes_wrongly_and_spares_busy_ones(machine, check):
    machine.make_idle(2)
    machine.set(flipped_bits=1)
    assert check("--active") == (2, ["gpu-fault"])
    assert check.result["findings"][0]["gpus"] == [machine.uuid(2)]
    assert "CUDA on GPU 0, 1, 3: listed; no kernel was run, as it is busy" in check.result["not_checked"]


@pytest.mark.parametrize(
    ("error", "has_node", "expected"),
    [(12, False, "container-gpu-not-requested"), (999, True, "container-gpu-revoked")],
)
def test_inside_a_container_the_hardware_is_not_blamed(machine, check, error, has_node, expected):
    for path in (".dockerenv", "sys/module/nvidia/version", *["dev/nvidiactl"] * has_node):
        machine.write(path, DRIVER)
    machine.script({"nvmlInit.error": error, "nvmlInitNoAttach.error": error})
    assert check()[1] == [expected]


TORCH = """
import os, types
__version__, version = "2.5.1+cu121", types.SimpleNamespace(cuda="12.1")
cuda = types.SimpleNamespace(is_available=lambda: True, get_arch_list=lambda: {architectures!r})
class Tensor:
    __add__ = __matmul__ = lambda self, other: self
    sum = lambda self: 4 * 64**3
def ones(*shape, device):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == {gpu!r}
    if "sm_90" not in {architectures!r}:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    return Tensor()
"""


def test_python_runs_in_the_users_interpreter_on_an_idle_gpu(machine, check):
    def with_torch(*architectures):
        machine.write("site/torch.py", TORCH.format(architectures=architectures, gpu=machine.uuid(2)))
        return check("--python", sys.executable, PYTHONPATH=str(machine.root / "site"), PYTHONDONTWRITEBYTECODE="1")

    assert with_torch("sm_90") == (3, [])
    machine.make_idle(2)
    assert with_torch("sm_90") == (0, [])
    assert with_torch("sm_70", "sm_80") == (1, ["arch-unsupported"])


def test_a_wrong_product_in_the_users_interpreter_is_a_fault(machine, check):
    machine.make_idle(2)
    torch = TORCH.format(architectures=["sm_90"], gpu=machine.uuid(2))
    machine.write("site/torch.py", torch.replace("4 * 64**3", "1"))
    assert check("--python", sys.executable, PYTHONPATH=str(machine.root / "site"))[1] == ["gpu-fault"]


def test_the_script_for_python_is_valid_on_3_7():
    tree = ast.parse(Path(tensor_test.__file__).read_text(), feature_version=(3, 7))
    assert [
        alias.name for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names
    ] == ["importlib.util"]


def test_mistakes_exit_as_unknown_and_never_as_critical(machine):
    assert run("check", "--no-such-flag").exit_code == 3
    assert run("check", "--config", "/no/such").exit_code == 3
    machine.remove_cuda()
    assert run("check", "--quiet", **machine.environment).stdout.startswith(
        "GPU UNKNOWN: CUDA on GPU 0, 1, 2, 3: libcuda"
    )


def test_check_and_doctor_import_nothing_heavy():
    program = "import sys, fleetview.commands.check, fleetview.commands.doctor; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "fleetview_analysis.oneshot.doctor" in loaded
    assert not loaded & {"numpy", "polars", "duckdb", "sklearn", "textual", "aiohttp", "pynvml"}


def test_doctor_prints_the_cause_the_quote_the_owner_and_the_fix():
    shown = run("doctor", input="x[/y]\u202e RuntimeError: CUDA out of memory.").stdout
    assert shown.startswith("Problem: out-of-memory")
    assert all(part in shown for part in (r"x[/y]\u202e RuntimeError", "application", "smaller batch", "Verify"))


def results(done):
    return [(group["model"], group["result"], group["would_run"]) for group in json.loads(done.stdout)["groups"]]


def test_compat_needs_no_collector():
    done = run("compat", "--torch", "2.11.0", "--gpu", "A100", "--gpu", "Z9000", "--driver", 535, "--json")
    assert (done.exit_code, results(done)) == (1, [("A100", "fails", "torch 2.11+cu126"), ("Z9000", "fails", None)])
    assert run("compat", "--torch", "2.5.1+cu121", "--gpu", "sm_89", "--driver", 535).exit_code == 0


def test_compat_of_an_environment_a_wheel_and_a_paste_against_the_fleet(served, machine, tmp_path):
    for host, model in (("new", "NVIDIA H100 80GB HBM3"), ("old", "Tesla P100")):
        driver = Snapshot(Topic.CONFIG, "", START, {"driver.version": DRIVER})
        served.send(host, pool=host, gpus=gpus(2, model), readings=readings([0, 1], 0, 10), snapshots=[driver])
    site = machine.root / "env/lib/python3.11/site-packages"
    machine.install_torch(site, "2.8.0+cu128", "12.8", "sm_70 sm_90")
    with zipfile.ZipFile(tmp_path / "torch.whl", "w") as wheel:
        for file in site.rglob("*.*"):
            wheel.write(file, file.relative_to(site))
    (tmp_path / "paste.txt").write_text("PyTorch version: 2.8.0+cu128\nCUDA used to build PyTorch: 12.8\n")
    for source in (machine.root / "env", tmp_path / "torch.whl", tmp_path / "paste.txt"):
        expected = [("NVIDIA H100 80GB HBM3", "runs", None), ("Tesla P100", "fails", "torch 2.8+cu126")]
        assert results(served.command("compat", source, "--json")) == expected


@pytest.mark.parametrize("source", [ContainerSource, EnvironmentSource, CudaSource])
def test_a_source_that_fails_leaves_the_answer_unknown_and_says_why(check, monkeypatch, source):
    def fails(_):
        raise OSError("Input/output error")

    monkeypatch.setattr(source, "read", fails)
    assert (check(), check.result["verdict"]) == ((3, []), "unknown")
    assert any("Input/output error" in line for line in check.result["not_checked"])


def test_a_bug_in_the_nvml_worker_is_named(check, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pynvml\npynvml.nvmlDeviceGetCount = lambda: 1 / 0\n")
    assert check(PYTHONPATH=str(tmp_path)) == (3, [])
    assert "the NVML worker crashed (ZeroDivisionError" in check.result["not_checked"][0]
