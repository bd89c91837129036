"""Installs fleetview as systemd services. It runs before fleetview is there, so it uses the standard library alone."""

import subprocess
from pathlib import Path

# deploy/ in a clone, or an unpacked bundle.
SOURCE = Path(__file__).parents[1]


class InstallError(Exception):
    """Says what is wrong, in words for the operator."""


def run(*command: object, doing: str, environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment
    )
    if done.returncode:
        output = "\n".join((done.stderr or done.stdout).strip().splitlines()[-12:])
        raise InstallError(f"Cannot {doing}:\n{output}")
    return done.stdout
