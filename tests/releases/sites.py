"""Runs either version of fleetview over the samples, at the time at which they were written."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

from fleetview_core.util.times import SECOND, from_iso
from tests.faults.sites import FaultSite
from tests.releases.release import COMMIT
from tests.rig.machine import Machine
from tests.rig.programs import eventually
from tests.rig.receivers import Hook

SAMPLES = Path(__file__).with_name("samples")
WRITTEN = from_iso("2026-03-01T06:30:00Z")
OPENED = WRITTEN + 20 * SECOND
AGENT_HOST = "gpu100"

SETTINGS = """
[collector]
gpu_metrics = true
[archive]
url = "file://{folder}/archive"
site = "east"
[alerts]
group_wait = 0
group_interval = 0
resolve_wait = 0
[notify.ops]
url = "{hook}"
"""
# Silences, waiting alerts and readings all expire, so the samples can be compared only at their own time.
CLOCK = """
import time
real, started = time.time_ns, time.time_ns()
time.time_ns = lambda: {at} * 1000 + (real() - started) * {speed}
time.time = lambda: time.time_ns() / 1e9
"""
MAIN = "import runpy; runpy.run_module('fleetview', None, '__main__')"


def extract(name, folder, version=COMMIT):
    with tarfile.open(SAMPLES / version / f"{name}.tar.xz") as sample:
        for entry in filter(tarfile.TarInfo.isfile, sample):
            (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / entry.name).write_bytes(sample.extractfile(entry).read())


def recorded(name):
    return json.loads((SAMPLES / COMMIT / f"{name}.json").read_text())


class SampleSite(FaultSite):
    def __enter__(self):
        self.hook = Hook().__enter__()
        (settings := self.folder / "settings.toml").write_text(SETTINGS.format(folder=self.folder, hook=self.hook.url))
        self.environment["FLEETVIEW_CONFIG"] = str(settings)
        self.machine = Machine(self.folder / "machine", AGENT_HOST, gpus=2)
        self.machine.install_cuda()
        return self.use(sys.executable)

    def __exit__(self, *failure):
        try:
            super().__exit__(*failure)
        finally:
            self.hook.__exit__()

    def use(self, python, at=OPENED, speed=0):
        """Programs started from now on run in that interpreter, with a clock that starts `at` and runs at `speed`.

        With no `at` they use the real clock.
        """
        self.python, self.clock = python, CLOCK.format(at=at, speed=speed) if at else ""
        self.command = [python, "-c", self.clock + MAIN]
        return self

    def open(self):
        extract("data", self.data)
        extract("archive", self.folder / "archive")
        return self.start_collector()

    def start_collector(self):
        super().start_collector()
        self.environment |= {"FLEETVIEW_URL": self.url, "FLEETVIEW_TOKEN_FILE": str(self.data / "tokens/operator")}
        assert self.client.analyze()["errors"] == []
        return self

    def run(self, *arguments, command=None):
        done = subprocess.run(
            [*(command or self.command), *map(str, arguments)],
            env=self.environment | self.machine.environment,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def run_script(self, name, *arguments):
        """What a script beside this file prints as JSON."""
        code = self.clock + Path(__file__).with_name(name).read_text()
        return json.loads(self.run(*arguments, command=[self.python, "-c", code]).stdout)

    def wait_for_empty_spool(self):
        eventually(lambda: not list(self.machine.state.glob("spool/*")), timeout=120)
