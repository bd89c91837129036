import pytest

from fleetview_agent.system.host import HostFiles
from fleetview_agent.system.processes import WorkloadResolver

ID = "3f4e" * 16
POD = "0a1b2c3d-1111-2222-3333-444455556666"


@pytest.mark.parametrize(
    ("cgroup", "expected"),
    [
        ("0::/user.slice/user-1000.slice/session-4.scope", {}),
        ("0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0", {"slurm_job": "4711"}),
        ("0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0", {"slurm_job": "s5K1KKYAYG5D00"}),
        ("0::/system.slice/n1_slurmstepd.scope/s5K1KKYAYG5D01/step_batch/user/task_0", {"slurm_job": "3385"}),
        ("0::/system.slice/slurmstepd.scope/system", {}),
        ("5:devices:/slurm_n1/uid_1000/job_4711/step_batch\n4:cpu:/", {"slurm_job": "4711"}),
        (f"0::/system.slice/docker-{ID}.scope", {"container": ID[:12]}),
        (f"3:devices:/docker/{ID}\n2:cpu:/", {"container": ID[:12]}),
        (f"3:devices:/kubepods/burstable/pod{POD}/{ID}", {"pod": "ml/trainer-0", "container": ID[:12]}),
        (
            f"0::/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice/crio-{ID}.scope",
            {"pod": "ml/trainer-0", "container": ID[:12]},
        ),
    ],
)
def test_whose_a_process_is(machine, cgroup, expected):
    machine.write("proc/42/cgroup", cgroup)
    machine.write("sys/fs/cgroup/system.slice/n1_slurmstepd.scope/s5K1KKYAYG5D01/step_batch/slurm/cgroup.procs", "40\n")
    machine.write("proc/40/cmdline", "slurmstepd: [3385.batch]\0")
    machine.write("proc/42/status", "Name:\ttrain.py\nUid:\t3999999\t0\t0\t0\n")
    machine.write(f"var/log/pods/ml_trainer-0_{POD}/main/0.log", "")
    assert WorkloadResolver(HostFiles(machine.root)).describe(42) == {
        "pid": 42,
        "name": "train.py",
        "user": "3999999",
        **expected,
    }


def test_a_process_that_has_gone_keeps_its_pid(machine):
    assert WorkloadResolver(HostFiles(machine.root)).describe(43) == {"pid": 43}
