"""The results of `check`, `doctor` and `compat`."""

from typing import Literal, TypedDict

from fleetview_core.schemas.common import Finding


class CheckResult(TypedDict):
    """Of `check`, `doctor` and `compat`. The primary cause is first."""

    verdict: Literal["healthy", "problem", "unknown"]
    findings: list[Finding]
    notes: list[str]
    not_checked: list[str]
    next_steps: list[str]


class PlatformFit(TypedDict):
    build: str
    pool: str | None
    model: str | None
    capability: str | None
    driver: str | None
    hosts: list[str]
    result: Literal["runs", "fails", "unknown"]
    cause: str | None
    reason: str | None
    would_run: str | None


class Compatibility(CheckResult):
    groups: list[PlatformFit]
