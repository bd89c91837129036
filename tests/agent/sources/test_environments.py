import os

import pytest

from fleetview_agent.sources.environments.watcher import EnvironmentWatcher
from fleetview_agent.system.host import HostFiles

SITE = "opt/conda/lib/python3.8/site-packages"


def test_a_listed_environment_is_read_again_only_when_it_changes(machine):
    machine.install_torch("env/lib/python3.11/site-packages", "2.5.1+cu121", "12.1", "sm_80 sm_90")
    watcher = EnvironmentWatcher(HostFiles(machine.root), ["/env", "/absent"])
    first, absent = watcher.read({}).environments
    assert (first.builds[0].architectures, absent.problem) == (
        ("sm_80", "sm_90"),
        "it holds no PyTorch, JAX, TensorFlow or CuPy",
    )
    (machine.root / "env/lib/python3.11/site-packages/torch/version.py").unlink()
    assert watcher._read_listed("/env") == [first]
    machine.write("env/lib/python3.11/site-packages/other.py", "")
    assert watcher._read_listed("/env")[0].builds == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_an_environment_is_read_with_its_owners_rights_only(machine):
    machine.install_torch(SITE, "2.5.1", "12.1", "sm_80 sm_90")
    machine.run_process(42, f"{SITE}/torch/lib/libtorch_cuda.so")
    machine.write("proc/42/status", "Uid:\t65534\t0\nGid:\t65534\t0\nGroups:\t\n")
    assert EnvironmentWatcher(HostFiles(machine.root), []).read({42: ["g"]}).environments[0].builds
    (machine.root / SITE / "torch/version.py").chmod(0o600)
    watcher = EnvironmentWatcher(HostFiles(machine.root), [])
    assert (watcher.read({42: ["g"]}).environments, "Permission denied" in watcher.health.detail) == ([], True)


def test_a_read_that_hangs_is_given_up(machine):
    (machine.root / "proc/42").mkdir()
    os.mkfifo(machine.root / "proc/42/maps")
    watcher = EnvironmentWatcher(HostFiles(machine.root), [], timeout=1)
    assert (watcher.read({42: ["g"]}).environments, "no answer" in watcher.health.detail) == ([], True)
