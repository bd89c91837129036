"""How long `fleetview check` takes with 8 stand-in GPUs: healthy, and with the driver hung."""

import json
import tempfile
import time
from pathlib import Path

from tests.rig.machine import Machine
from tests.rig.programs import Site


def main():
    with tempfile.TemporaryDirectory() as folder:
        site, machine, slowest = Site(folder), Machine(Path(folder, "machine"), gpus=8), {}
        machine.install_cuda()
        cases = (
            ("healthy_s", None, 0, []),
            ("reading_hung_s", "nvmlDeviceGetUtilizationRates", 2, []),
            ("start_hung_s", "nvmlInit", 3, ["--timeout", 3.5]),
        )
        for case, hang, code, flags in cases:
            machine.script({f"{hang}.hang": 1})
            for _ in range(3):
                started = time.monotonic()
                assert site.run("check", *flags, environment=machine.environment).returncode == code
                slowest[case] = max(slowest.get(case, 0), round(time.monotonic() - started, 2))
        print(json.dumps(slowest))


if __name__ == "__main__":
    main()
