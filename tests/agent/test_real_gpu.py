"""The same path on real hardware, with nvidia-smi as the witness."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from fleetview_agent.system.host import HostFiles
from tests.rig.programs import eventually

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (HostFiles(Path("/")).has_nvidia_gpu() and shutil.which("nvidia-smi")), reason="no NVIDIA GPU"
    ),
]


def test_the_agent_agrees_with_nvidia_smi(served, site):
    site.start(
        "agent",
        "--collector",
        served.url,
        "--token-file",
        served.data / "tokens/agent",
        "--host",
        "live",
        "--interval",
        2,
    )
    eventually(lambda: served.client.status()["gpus"]["available"], timeout=90)
    capture = subprocess.run(["nvidia-smi", "-q", "-x"], capture_output=True, text=True, check=True).stdout
    assert served.command("import", "-", "--host", "captured", input=capture).exit_code == 0
    live, captured = served.client.host("live"), served.client.host("captured")
    assert (live["driver_state"], live["causes"]) == ("ok", captured["causes"])
    assert captured["config"].items() <= live["config"].items()
    for ours, theirs in zip(live["gpus"], captured["gpus"], strict=True):
        assert [ours[key] for key in ("gpu", "pci", "model")] == [theirs[key] for key in ("gpu", "pci", "model")]
        assert theirs["config"].items() <= ours["config"].items()
        assert theirs["metrics"].keys() <= ours["metrics"].keys()
        assert ours["metrics"]["memory_total_bytes"] == pytest.approx(
            theirs["metrics"]["memory_total_bytes"], abs=2**20
        )
        assert ours["metrics"]["temperature_celsius"] == pytest.approx(theirs["metrics"]["temperature_celsius"], abs=15)


def test_the_probes_kernel_runs(site):
    result = json.loads(site.run("check", "--active", "--json").stdout)
    assert (result["verdict"], "a kernel ran on" in result["notes"][0]) == ("healthy", True), result
