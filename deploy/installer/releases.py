"""Each release is a Python environment of its own, so the running one is never touched."""

import hashlib
import os
import platform
import re
import shutil
import sys
from pathlib import Path

from installer import InstallError, run

_IMPORTS = {
    "agent": "fleetview_agent.app.loop",
    "collector": "fleetview_agent.app.loop, fleetview_collector.app.server",
}
_LOAD_SETTINGS = """
import sys
from fleetview_core import errors, settings
try:
    settings.load(file=sys.argv[1], environment={})
except errors.FleetviewError as error:
    sys.exit(str(error))
"""


def role_of(bundle: Path) -> str:
    if not all((bundle / name).exists() for name in ("role", "requirements.txt", "wheels")):
        raise InstallError(f"{bundle} is neither a clone's deploy/ nor a whole bundle. Unpack the bundle again.")
    return (bundle / "role").read_text().strip()


def unpack(bundle: Path, releases: Path) -> Path:
    """Needs no network, and does nothing if this release is there already."""
    role, requirements = role_of(bundle), bundle / "requirements.txt"
    python, pins = Path(sys.executable).resolve(), requirements.read_text()
    version = re.search(r"(?m)^fleetview==(\S+)", pins)
    pip = next(bundle.glob("wheels/pip-*.whl"), None)
    if not (version and pip):
        raise InstallError(f"{bundle} is not a whole bundle. Unpack it again.")
    release = releases / f"{version[1]}-{hashlib.sha256(f'{python}{pins}'.encode()).hexdigest()[:10]}"
    if (release / "complete").exists():
        return release
    print(f"Unpacking {release}", flush=True)
    shutil.rmtree(release, ignore_errors=True)
    try:
        run(python, "-I", "-m", "venv", "--without-pip", release, doing="make a Python environment")
        inside = [release / "bin/python", "-I"]
        only_the_bundle = ["--isolated", "--no-index", "--find-links", bundle / "wheels", "--require-hashes"]
        host = f"Python {platform.python_version()} on {platform.machine()}"
        run(
            *inside,
            *(pip / "pip", "install", "--quiet", "--no-cache-dir", "--no-deps", *only_the_bundle, "-r", requirements),
            doing=f"install the bundle, which is damaged or was not made for {host} (see `bundle --help`)",
            environment={**os.environ, "PIP_CONFIG_FILE": os.devnull},
        )
        run(*inside, "-c", f"import fleetview.main, {_IMPORTS[role]}", doing="run the new release")
        # A power cut must not leave a release that is marked and has empty files.
        run("sync", "--file-system", release, doing="write the new release")
        (release / "complete").touch()
    except BaseException:
        shutil.rmtree(release, ignore_errors=True)
        raise
    return release


def check_settings(release: Path, file: Path) -> None:
    run(release / "bin/python", "-I", "-c", _LOAD_SETTINGS, file, doing="use the settings")
