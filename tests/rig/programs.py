"""Runs fleetview's commands as real processes, apart from the user's own settings and folders."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import fleetview

COMMAND = [sys.executable, "-m", "fleetview"]


def eventually(probe, timeout=30, step=0.05):
    """The probe's first true result."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(step)
        # Asking takes processor time from whatever is being waited for.
        step = max(step, min(step * 1.3, 0.2))
    return result


def children(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def peak_mib(process):
    return round(int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024)


class Program:
    def __init__(self, arguments, environment, log, command=COMMAND):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, pattern):
        def probe():
            ended, found = self.process.poll() is not None, re.search(pattern, self.output)
            assert found or not ended, self.output
            return found

        return eventually(probe, timeout=180)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()


class Site:
    """A collector, its agents and the commands that talk to it."""

    def __init__(self, folder):
        self.folder, self.data = Path(folder), Path(folder, "data")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url = self.collector = None
        self._programs, self.command = [], COMMAND
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("FLEETVIEW_", "XDG_"))
        }
        self.environment |= {"HOME": str(self.folder), "TZ": "UTC", "COLUMNS": "80"}

    def start(self, *arguments, environment=None):
        log = self.folder / f"{len(self._programs)}-{arguments[0]}.log"
        self._programs.append(Program(arguments, self.environment | (environment or {}), log, self.command))
        return self._programs[-1]

    def start_collector(self, *arguments):
        """On the port that it had before, if it has run."""
        listen = self.url.removeprefix("http://") if self.url else "127.0.0.1:0"
        self.collector = self.start("collector", "--data", self.data, "--listen", listen, *arguments)
        self.url = self.collector.wait_for(r"Listening on (http://[\d.:]+)")[1]
        self.client = fleetview.connect(self.url, self.token("operator"))
        return self

    def start_agent(self, machine, interval=0.5, **settings):
        machine.refresh_uptime()
        environment = machine.environment | {
            f"FLEETVIEW_AGENT_{key.upper()}": str(value) for key, value in settings.items()
        }
        flags = ["--collector", self.url, "--token-file", self.data / "tokens/agent", "--interval", interval]
        return self.start("agent", *flags, environment=environment)

    def token(self, role):
        return (self.data / "tokens" / role).read_text().strip()

    def run(self, *arguments, input=None, environment=None):
        """With no --url or token: a local command finds the collector unaided."""
        command, environment = [*COMMAND, *map(str, arguments)], self.environment | (environment or {})
        done = subprocess.run(command, env=environment, input=input or "", capture_output=True, text=True, timeout=120)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments):
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for program in reversed(self._programs):
            program.stop()
            if failure:
                print(program.output)
        for program in self._programs:
            assert "Traceback" not in program.output, program.output


def usable(count):
    return lambda host: host["gpu_counts"]["available"] == count and len(host["gpus"][0]["config"]) > 0


def causes(*expected):
    return lambda host: host["causes"] == list(expected)
