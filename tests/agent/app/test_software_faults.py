"""From the real agent to an incident, for the failures in which every NVML metric is normal."""

import shutil

import pytest

from tests.rig.machine import DRIVER
from tests.rig.programs import causes

SITE = "opt/conda/lib/python3.8/site-packages"


def cuda(*states):
    return lambda host: [gpu["cuda"] for gpu in host["gpus"]] == list(states)


@pytest.mark.slow
def test_a_vendors_image_without_kernels_for_a_k80(machine, watch):
    machine.script({"driver": "470.256.02"})
    machine.set(name="Tesla K80", capability_major=3, capability_minor=7)
    container = machine.start_container("vendor-pytorch", 10, gpus=[1]).name[7:-6]
    machine.install_torch(SITE, "1.11.0a0+b6df043", "11.5", "sm_52 sm_60 sm_70 sm_80 compute_86")
    machine.run_process(42, f"{SITE}/torch/lib/libtorch_cuda.so", container)
    machine.set(1, processes="42 1000")
    host = watch()(causes("arch-unsupported"))
    (incident,) = host["incidents"]
    assert (incident["owner"], incident["gpus"], host["gpu_counts"]["available"]) == ("image", [machine.uuid(1)], 4)
    assert "container vendor-pytorch" in incident["summary"] and "torch 1.11+cu113" in incident["fix"]


@pytest.mark.slow
def test_cuda_10_on_an_a100_until_the_upgrade(machine, watch):
    machine.set(name="NVIDIA A100-SXM4-40GB", capability_major=8, capability_minor=0)
    machine.install_torch(SITE, "1.10.2", "10.2", "sm_37 sm_50 sm_60 sm_70 compute_37")
    for pid in (42, 43):
        machine.run_process(pid, f"{SITE}/torch/lib/libtorch_cuda.so")
    machine.set(0, processes="42 1000")
    until = watch()
    assert "CUDA 10.2 is older" in until(causes("arch-unsupported"))["incidents"][0]["summary"]
    shutil.rmtree(machine.root / SITE / "torch")
    machine.install_torch(SITE, "1.10.2+cu113", "11.3", "sm_37 sm_70 sm_80")
    machine.set(0, processes="43 1000")
    machine.log(machine.xid_line(0, 43))
    assert until(causes("application-bug"))["state"] == "ok"


@pytest.mark.slow
def test_a_cuda_image_with_no_gpu(machine, watch):
    cgroup = machine.start_container("batch", 10)
    until = watch()
    assert "--runtime=docker" in until(causes("container-runtime-missing"))["incidents"][0]["fix"]
    machine.write("etc/docker/daemon.json", '{"runtimes": {"nvidia": {}}}')
    assert "--gpus all" in until(causes("container-gpu-not-requested"))["incidents"][0]["fix"]
    shutil.rmtree(cgroup)
    until(causes())


@pytest.mark.slow
def test_a_reload_takes_a_containers_gpu_away(machine, watch, served):
    cgroup = machine.start_container("trainer", 10, gpus=[2], known_to_systemd=False)
    until = watch()
    assert until(causes("container-gpu-at-risk"))["gpu_counts"]["available"] == 4
    machine.reload_systemd()
    (cgroup / "devices.list").write_text("c *:* m\n")
    host = until(causes("container-gpu-revoked"))
    assert [gpu["state"] for gpu in host["gpus"]] == ["available", "available", "unavailable", "available"]
    assert "systemd reloaded at" in host["incidents"][0]["evidence"][1]
    assert "revoked" in served.command("host", machine.name).stdout
    shutil.rmtree(cgroup)
    until(causes())


@pytest.mark.slow
def test_a_failing_probe_is_named_and_clears(machine, watch):
    machine.install_cuda()
    machine.write("sys/module/nvidia/version", DRIVER)
    machine.script({"cuInit.error": 999})
    until = watch(cuda_interval=1)
    host = until(causes("uvm-unavailable"))
    assert (host["gpu_counts"]["unavailable"], len(host["incidents"])) == (4, 1)
    assert "cuInit: CUDA error 999" in " ".join(host["incidents"][0]["evidence"])
    machine.script({"cuInit.error": None})
    until(lambda host: cuda(*["ok"] * 4)(host) and host["state"] == "ok")
    machine.write("proc/77/comm", "nvidia-cuda-mps\n")
    host = until(lambda host: host["gpu_counts"]["unknown"] == 4)
    assert (host["state"], host["blind_spots"], host["gpus"][0]["cuda"]) == ("unknown", ["cuda"], "skipped")


@pytest.mark.slow
def test_a_serious_xid_brings_a_probe_at_once(machine, watch):
    machine.install_cuda()
    until = watch(cuda_interval=3600)
    until(cuda(*["ok"] * 4))
    machine.set(1, hidden_from_cuda=1)
    machine.log(machine.xid_line(1, 119))
    until(lambda host: cuda("ok", "failed", "ok", "ok")(host) and host["causes"] == ["gsp-timeout"])
