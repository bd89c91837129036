"""Names the rules and settings under which something was evaluated, so that a start can tell whether they changed."""

import hashlib
from functools import cache
from pathlib import Path

import msgspec

import fleetview_analysis
import fleetview_collector
import fleetview_core


@cache
def code_hash() -> str:
    """Of all the source that evaluation might run. A replay too many only costs time, and one too few is wrong."""
    digest = hashlib.sha256()
    for package in (fleetview_core, fleetview_analysis, fleetview_collector):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def settings_hash(*settings: object) -> str:
    """Of the code, and of these settings."""
    plain = msgspec.to_builtins([code_hash(), *settings], str_keys=True)
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:16]
