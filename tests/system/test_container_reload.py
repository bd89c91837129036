import os
import platform
import shutil

import pytest

from tests.system.debian_servers import USES_APT_OR_DIST
from tests.system.guest import Guest

pytestmark = [
    pytest.mark.system,
    USES_APT_OR_DIST,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(
        os.geteuid() != 0 or platform.machine() != "x86_64" or not shutil.which("apt-get"),
        reason="building the guest needs root on x86-64 Debian",
    ),
]


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    yield Guest(folder, "tests.system.reload_scenario")
    shutil.rmtree(folder)


def step(causes, first_container="ok", first_gpu="available"):
    denied = [first_container == "revoked", False]
    return {
        "causes": causes,
        "access": [first_container, "ok"],
        "denied": denied,
        "gpus": [first_gpu, "available"],
        "blind": [],
    }


@pytest.mark.parametrize("version", [1, 2])
def test_at_risk_then_revoked_by_a_reload_then_cleared_by_a_restart(guest, version):
    assert guest.boot(f"systemd.unified_cgroup_hierarchy={version - 1}") == {
        "cgroup_v2": version == 2,
        "before": step(["container-gpu-at-risk"]),
        "reloaded": step(["container-gpu-revoked"], "revoked", "unavailable"),
        "dated_by_the_reload": True,
        "restarted": step([]),
    }
