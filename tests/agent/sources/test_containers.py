import os

import pytest

from fleetview_agent.sources.containers import discovery
from fleetview_agent.sources.containers.watcher import ContainerWatcher
from fleetview_agent.system.host import HostFiles

ID = "3f4e" * 16
MINORS = {0: "GPU-0", 1: "GPU-1"}


@pytest.fixture
def read(machine):
    """Each read is by a newly started agent."""
    return lambda: ContainerWatcher(HostFiles(machine.root), machine.folder / "memory").read(MINORS).containers


@pytest.mark.parametrize(
    ("cgroup", "engine"),
    [
        (f"system.slice/docker-{ID}.scope", "docker"),
        (f"docker/{ID}", "docker"),
        (f"kubepods/burstable/pod1/{ID}", "containerd"),
        (
            f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice/cri-containerd-{ID}.scope",
            "containerd",
        ),
        (f"kubepods.slice/kubepods-pod1.slice/crio-{ID}.scope", "cri-o"),
        (f"user.slice/user-1.slice/user@1.service/user.slice/libpod-{ID}.scope/container", "podman"),
        (f"machine.slice/libpod-conmon-{ID}.scope", None),
    ],
)
def test_each_engines_containers_are_found(machine, cgroup, engine):
    machine.write(f"sys/fs/cgroup/{cgroup}/cgroup.procs", "90\n12\n")
    found = [(one.id, one.engine, one.pid) for one in discovery.running(HostFiles(machine.root))]
    assert found == ([(ID, engine, 12)] if engine else [])


def test_a_pods_container_is_named_by_its_pod(machine):
    notes = '"io.kubernetes.cri.sandbox-namespace": "ml", "io.kubernetes.cri.sandbox-name": "trainer", '
    notes += '"io.kubernetes.cri.container-name": "main"'
    machine.write(
        f"run/containerd/io.containerd.runtime.v2.task/k8s.io/{ID}/config.json", f'{{"annotations": {{{notes}}}}}'
    )
    assert discovery.name_of(HostFiles(machine.root), ID) == "ml/trainer/main"


def test_lost_access_is_remembered_across_restarts_and_differs_from_never_having_had_it(machine, read):
    had, never = (
        machine.start_container(name, pid, gpus=[1], known_to_systemd=False)
        for name, pid in (("had", 10), ("never", 11))
    )
    (never / "devices.list").write_text("c *:* m\n")
    assert {one.name: (one.access, one.gpus) for one in read()} == {
        "had": ("ok", ["GPU-1"]),
        "never": ("never", ["GPU-1"]),
    }
    (had / "devices.list").write_text("c *:* m\n")
    machine.reload_systemd()
    assert {one.name: one.access for one in read()} == {"had": "revoked", "never": "never"}


def test_a_container_found_already_denied_is_revoked_if_a_reload_explains_it(machine, read):
    (machine.start_container("train", 10, gpus=[0], known_to_systemd=False) / "devices.list").write_text("")
    machine.reload_systemd()
    (found,) = read()
    assert (found.access, found.reloaded) == (
        "revoked",
        (machine.root / "run/systemd/generator").stat().st_mtime_ns // 1000,
    )


@pytest.mark.parametrize(
    ("allowed", "at_risk"),
    [
        ("", True),
        ("/dev/char/195:255 rw", True),
        ("char-195 rw", False),
        ("char-* rwm", False),
        ("/dev/nvidia* rw", False),
        ("char-nvidia-frontend rw", False),
    ],
)
def test_at_risk_follows_systemds_own_list(machine, read, allowed, at_risk):
    unit = machine.start_container("train", 10, gpus=[0], known_to_systemd=False).name
    machine.write(f"run/systemd/transient/{unit}.d/60-more.conf", f"DeviceAllow={allowed}\n" if allowed else "")
    machine.write("proc/devices", "Character devices:\n195 nvidia-frontend\n\nBlock devices:\n")
    assert read()[0].at_risk == at_risk


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"cgroup.events": "populated 1\nfrozen 1"}, "frozen"),
        ({"memory.max": str(2**30), "memory.current": str(2**30 - 2**20)}, "memory limit"),
        ({"../pids.max": "100", "../pids.current": "99"}, "pids limit"),
    ],
)
def test_a_frozen_or_full_container_is_not_joined(machine, read, state, reason):
    cgroup = machine.start_container("train", 10, gpus=[0], version=2)
    for name, content in state.items():
        (cgroup / name).write_text(content)
    (found,) = read()
    assert (found.access, reason in found.detail, (cgroup / "cgroup.procs").read_text()) == (
        "not checked",
        True,
        "10\n",
    )


def test_a_container_is_joined_only_at_its_start_and_after_a_reload_or_update(machine, read):
    procs = machine.start_container("train", 10, gpus=[0], version=2) / "cgroup.procs"

    def joins():
        procs.write_text("10\n")
        assert read()[0].access == "ok"
        return procs.read_text() != "10\n"

    assert [joins(), joins()] == [True, False]
    machine.reload_systemd()
    assert [joins(), joins()] == [True, False]
    (procs.parent / "cpuset.cpus").write_text("0-3")
    assert [joins(), joins()] == [True, False]


def test_containers_that_want_no_gpu_are_left_out(machine, read):
    machine.start_container("web", 10, variables="A=1")
    machine.start_container("exporter", 11, variables="CUDA_VERSION=12\0NVIDIA_VISIBLE_DEVICES=void")
    assert read() == []


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anywhere")
def test_without_the_privilege_it_says_not_checked(machine, read):
    machine.start_container("train", 10, gpus=[0])
    (machine.root / "proc/10/root").chmod(0)
    (found,) = read()
    (machine.root / "proc/10/root").chmod(0o700)
    assert (found.access, found.detail) == ("not checked", "needs root")
