import os

import pytest

from fleetview_agent.sources.context import Context
from fleetview_agent.sources.environments.source import EnvironmentSource
from fleetview_core.config.settings import AgentSettings

SITE = "opt/conda/lib/python3.8/site-packages"


def source_for(machine, listed=(), pids=()):
    source = EnvironmentSource(Context(AgentSettings(host_root=str(machine.root), environments=list(listed))))
    source._gpus_by_pid = {pid: ["GPU-1"] for pid in pids}
    return source


def test_a_listed_environment_is_read_again_only_when_it_changes(machine):
    machine.install_torch("env/lib/python3.11/site-packages", "2.5.1+cu121", "12.1", "sm_80 sm_90")
    source = source_for(machine, ["/env", "/absent"])
    first, absent = source.read().environments
    assert (first.builds[0].architectures, absent.problem) == (
        ("sm_80", "sm_90"),
        "it holds no PyTorch, JAX, TensorFlow or CuPy",
    )
    (machine.root / "env/lib/python3.11/site-packages/torch/version.py").unlink()
    assert source._read_listed("/env") == first
    machine.write("env/lib/python3.11/site-packages/other.py", "")
    assert source._read_listed("/env").builds == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_an_environment_is_read_with_its_owners_rights_only(machine):
    machine.install_torch(SITE, "2.5.1", "12.1", "sm_80 sm_90")
    machine.run_process(42, f"{SITE}/torch/lib/libtorch_cuda.so")
    machine.write("proc/42/status", "Uid:\t65534\t0\nGid:\t65534\t0\nGroups:\t\n")
    assert source_for(machine, pids=[42]).read().environments[0].builds
    (machine.root / SITE / "torch/version.py").chmod(0o600)
    source = source_for(machine, pids=[42])
    found = source.read()
    assert (found.environments, "Permission denied" in source.report(found).detail) == ([], True)


def test_a_read_that_hangs_is_given_up(machine, monkeypatch):
    monkeypatch.setattr("fleetview_agent.sources.environments.source.SECONDS_TO_READ", 1)
    (machine.root / "proc/42").mkdir()
    os.mkfifo(machine.root / "proc/42/maps")
    source = source_for(machine, pids=[42])
    found = source.read()
    assert (found.environments, "no answer" in source.report(found).detail) == ([], True)
