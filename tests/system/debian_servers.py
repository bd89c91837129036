"""Debian's builds of other people's servers, unpacked under build/ and run on loopback. Nothing is installed."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.rig.programs import eventually

BUILD = Path(__file__).parents[2] / "build"
# Taken at import, with the user's own proxy settings.
ENVIRONMENT = dict(os.environ)
# Two runs of apt, or two builds of the bundles in dist/, would get in each other's way.
USES_APT_OR_DIST = pytest.mark.xdist_group("apt-and-dist")
TEMPLATES = b"share/prometheus/alertmanager"


def unpacked(package):
    root = BUILD / package
    if not root.exists():
        BUILD.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:

            def run(*command):
                return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)

            if run("apt-get", "download", package).returncode:
                run("apt-get", "update")
                again = run("apt-get", "download", package)
                assert again.returncode == 0, again.stderr
            assert run("dpkg-deb", "-x", next(Path(folder).glob("*.deb")), "root").returncode == 0
            # Debian compiles in where Alertmanager's templates lie. This makes that path relative, at the same length.
            program = Path(folder, "root/usr/bin", package)
            program.write_bytes(program.read_bytes().replace(b"/usr/" + TEMPLATES, b"usr//" + TEMPLATES))
            Path(folder, "root").rename(root)
    return root


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def get(url):
    with urllib.request.urlopen(url, timeout=10) as response:
        return response.read()


@contextlib.contextmanager
def running(package, folder, address, config, *arguments):
    """JSON is YAML too."""
    (folder / f"{package}.yml").write_text(json.dumps(config))
    (folder / "usr").unlink(missing_ok=True)
    (folder / "usr").symlink_to(unpacked(package) / "usr")
    log = folder / f"{package}.log"
    command = [
        unpacked(package) / "usr/bin" / package,
        f"--config.file={package}.yml",
        f"--web.listen-address={address}",
    ]

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return get(f"http://{address}/-/ready")

    with log.open("w") as output, subprocess.Popen([*command, *arguments], cwd=folder, stderr=output) as process:
        try:
            eventually(is_ready)
            yield
        finally:
            process.kill()
