"""Runs in the guest: two runc containers with a driverless GPU node, a systemd reload, and a restart."""

import json
import os
import shutil
import stat
import subprocess
import sys
import termios
import time
from pathlib import Path

from fleetview_core.util.times import from_iso
from tests.rig.machine import Machine
from tests.rig.programs import Site, eventually
from tests.system.guest import RESULT_MARK

NODES = {"nvidiactl": 255, "nvidia0": 0}
FRAGILE, SOUND = "a" * 64, "b" * 64
RUNC = ["runc", "--systemd-cgroup"]


def start(container):
    bundle = Path("/run/bundles", container)
    shutil.rmtree(bundle, ignore_errors=True)
    (bundle / "rootfs/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", bundle / "rootfs/bin")
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    spec = json.loads((bundle / "config.json").read_text())
    spec["process"] |= {"terminal": False, "args": ["/bin/busybox", "sleep", "9999"]}
    devices = [
        {"path": f"/dev/{name}", "type": "c", "major": 195, "minor": minor, "fileMode": 0o666}
        for name, minor in NODES.items()
    ]
    spec["linux"] |= {"cgroupsPath": f"system.slice:docker:{container}", "devices": devices}
    spec["linux"]["resources"]["devices"] += [
        {"allow": True, "type": "c", "major": 195, "minor": m, "access": "rwm"} for m in NODES.values()
    ]
    (bundle / "config.json").write_text(json.dumps(spec))
    quiet = subprocess.DEVNULL
    subprocess.run(
        [*RUNC, "run", "--detach", container], cwd=bundle, check=True, stdin=quiet, stdout=quiet, stderr=quiet
    )


def is_denied(container):
    """The container's own experience. With no driver behind the node, an open that is allowed fails otherwise."""
    opened = subprocess.run(
        [*RUNC, "exec", container, "/bin/busybox", "cat", "/dev/nvidiactl"], capture_output=True, text=True
    )
    return "not permitted" in opened.stderr


def is_settled(host):
    """In a slow guest the agent can fall behind, and report a container before it has checked its access."""
    checked = [container for container in host["containers"] if "access" in container]
    is_reporting = "host-silent" not in host["causes"] and all(gpu["state"] != "unknown" for gpu in host["gpus"])
    return len(checked) == len(host["containers"]) == len(host["gpus"]) == 2 and is_reporting


def main():
    for name, minor in NODES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(195, minor))
    # runc tells systemd of a device only if it has a /dev/char link, so the first container is left out.
    start(FRAGILE)
    for name, minor in NODES.items():
        Path(f"/dev/char/195:{minor}").symlink_to(f"/dev/{name}")
    start(SOUND)
    machine, steps = Machine("/run/machine", gpus=2), {}
    with Site("/run/site") as site:
        site.start_collector().start_agent(
            machine, interval=3, host_root="/", kernel_log="/dev/kmsg", driver_timeout=120, cuda_interval=0
        )

        def record(step, is_reached):
            def probe():
                host = site.client.hosts() and site.client.host(machine.name)
                return host and is_settled(host) and is_reached(host) and host

            host = eventually(probe, timeout=300, step=1)
            steps[step] = {
                "causes": host["causes"],
                "access": [container["access"] for container in host["containers"]],
                "denied": [is_denied(FRAGILE), is_denied(SOUND)],
                "gpus": [gpu["state"] for gpu in host["gpus"]],
                "blind": host["blind_spots"],
            }
            return host

        record("before", lambda host: "container-gpu-at-risk" in host["causes"])
        asked = time.time()
        subprocess.run(["systemctl", "daemon-reload"], check=True)
        done = time.time()
        (incident,) = record("reloaded", lambda host: host["causes"] == ["container-gpu-revoked"])["incidents"]
        steps["dated_by_the_reload"] = asked - 1 <= from_iso(incident["opened"]) / 1e6 <= done
        subprocess.run([*RUNC, "delete", "--force", FRAGILE], check=True)
        start(FRAGILE)
        record("restarted", lambda host: not host["causes"])
    steps["cgroup_v2"] = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    print(RESULT_MARK + json.dumps(steps), flush=True)
    # The guest powers off next, so the serial port must have sent everything.
    termios.tcdrain(sys.stdout)


if __name__ == "__main__":
    main()
