"""The released version of fleetview, taken from git and installed under build/ with its own locked dependencies."""

import fcntl
import subprocess

import pytest

from tests.system.guest import ROOT, run, uv

COMMIT = "7f3606c"


def python():
    """The interpreter of the release's environment."""
    folder = ROOT / "build/releases" / COMMIT
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            source = folder / "source.tar"
            if subprocess.run(["git", "archive", "--output", source, COMMIT], cwd=ROOT).returncode:
                pytest.skip(f"the git history lacks the released commit {COMMIT}; try `git fetch --unshallow`")
            run("tar", "-xf", source, "-C", folder)
            uv("sync", "--frozen", "--no-dev", "--all-extras", "--project", folder)
            (folder / "installed").touch()
    return folder / ".venv/bin/python"
