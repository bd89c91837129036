"""Debian's VictoriaMetrics, unpacked under build/ and run on loopback."""

import contextlib
import platform
import re
import subprocess
import tempfile
import time
from pathlib import Path

from tests.rig.programs import eventually
from tests.system.debian_servers import BUILD, free_address, get

# Older suites' builds have no OTLP.
SUITE = "trixie"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def mirror():
    """Where this machine's apt gets the main part of its own Debian release."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    found = subprocess.check_output([*query, f"Release: {release}", "Component: main"], text=True).split()
    if not found:
        raise SystemExit("VictoriaMetrics comes from Debian, and this machine's apt sources name no Debian mirror.")
    return found[0]


def program():
    root = BUILD / "victoria-metrics"
    if not root.exists():
        BUILD.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            Path(folder, "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror()} {SUITE} main\n")
            Path(folder, "lists/partial").mkdir(parents=True)
            apt = ["apt-get", "-qq", f"-oDir::Etc::sourcelist={folder}/sources.list", "-oDir::Etc::sourceparts=-"]
            apt += ["-oAPT::Sandbox::User=root", f"-oDir::State::lists={folder}/lists", f"-oDir::Cache={folder}"]
            for command in (["update"], ["download", "victoria-metrics"]):
                subprocess.run([*apt, *command], cwd=folder, check=True, timeout=300)
            subprocess.run(["dpkg-deb", "-x", next(Path(folder).glob("*.deb")), f"{folder}/root"], check=True)
            Path(folder, "root").rename(root)
    return root / "usr/bin/victoria-metrics"


class Victoria:
    def __init__(self, folder):
        address = free_address()
        self.url = f"http://{address}"
        self.intake = self.url + "/opentelemetry/v1/metrics"
        flags = [f"-httpListenAddr={address}", f"-storageDataPath={folder}", "-loggerLevel=ERROR"]
        # The simulated present is a fixed date, and it drops what is older than it keeps.
        self.process = subprocess.Popen([program(), *flags, "-retentionPeriod=50y"])

    def __enter__(self):
        def is_ready():
            with contextlib.suppress(OSError):
                return get(self.url + "/health")

        eventually(is_ready)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def flush(self):
        eventually(lambda: self._asked("/internal/force_flush"), timeout=600)

    def merge(self):
        self._asked("/internal/force_merge")
        time.sleep(2)
        eventually(lambda: not self.total("vm_active_force_merges"), timeout=600, step=1)

    def check_stored(self, points):
        self.flush()
        stored = self.total('vm_rows{type="storage/')
        assert stored == points, f"VictoriaMetrics stored {stored:,} of {points:,} points"

    def total(self, prefix):
        # Its own metrics are cached for a second.
        time.sleep(1.1)
        lines = get(self.url + "/metrics").decode()
        return sum(float(value) for value in re.findall(rf"^{re.escape(prefix)}\S* (\S+)$", lines, re.MULTILINE))

    def _asked(self, path):
        with contextlib.suppress(TimeoutError):
            return get(self.url + path) is not None
