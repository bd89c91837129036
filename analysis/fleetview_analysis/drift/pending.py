"""Trouble to come: what a host has in waiting, held against what it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fleetview_analysis.drift import keys
from fleetview_analysis.drift.members import UNKNOWN, ComparedHost
from fleetview_analysis.model.configuration import HostConfig
from fleetview_core.catalog.components import GPU, THE_HOST, Component
from fleetview_core.util import versions
from fleetview_core.util.times import Micros


@dataclass(frozen=True)
class Rule:
    # The key that it is held against.
    other: str
    # Given the key's value and the other's, the value that would be right, if it has a wrong one.
    wanted: Callable[[str, str], str | None]
    # Both take {value} and {other}.
    summary: str
    fix: str


class PendingChange(NamedTuple):
    since: Micros
    expected: str
    actual: str
    gpus: tuple[str, ...]
    summary: str
    fix: str


def _the_other(value: str, other: str) -> str | None:
    return None if value == "none" or versions.is_same(value, other) else other


def _mode_rule(name: str, flag: str) -> Rule:
    return Rule(
        f"gpu.{name.lower()}_mode",
        _the_other,
        f"{name} is {{other}}, and will be {{value}} after the next GPU reset or reboot",
        f"If that is meant, drain the host and reset its GPUs. If not, set it back with `nvidia-smi {flag}`.",
    )


RULES = {
    "driver.installed_version": Rule(
        keys.DRIVER,
        _the_other,
        "Driver {value} is installed but not loaded (loaded: {other})",
        "Drain the host, then reload the nvidia modules or reboot. If it stays so, check `dkms status`, remove any "
        "second driver install and rebuild the initramfs.",
    ),
    keys.FABRIC_MANAGER: Rule(
        "driver.installed_version",
        _the_other,
        "Fabric Manager {value} will not start with the installed driver, {other}",
        "Install Fabric Manager {other} before the service or the host next restarts.",
    ),
    "kernel.next_module": Rule(
        "kernel.next",
        lambda value, _: "present" if value == "missing" else None,
        "The next kernel, {other}, has no NVIDIA module: a reboot will leave no GPUs",
        "Before any reboot, install its headers and run `dkms autoinstall -k {other}`, or install its NVIDIA module "
        "package, or make the running kernel the default.",
    ),
    "gpu.ecc_mode_pending": _mode_rule("ECC", "-e"),
    "gpu.mig_mode_pending": _mode_rule("MIG", "-mig"),
}


def find(member: ComparedHost, key: str, at: Micros) -> PendingChange | None:
    if member.left and at >= member.left:
        return None
    rule, found = RULES[key], []
    for subject in subjects(member.config, key):
        own, other = member.config.setting(key, at, subject), member.config.setting(rule.other, at, subject)
        known = own and other and own.value != other.value and UNKNOWN not in (own.value, other.value)
        if own and other and known and (wanted := rule.wanted(own.value, other.value)):
            found.append((max(own.since, other.since), wanted, own.value, other.value, subject))
    if not found:
        return None
    since, wanted, value, against, _ = min(found)
    gpus = tuple(subject.id for *_, subject in found if subject != THE_HOST)
    texts = (text.format(value=value, other=against) for text in (rule.summary, rule.fix))
    return PendingChange(since, wanted, value, gpus, *texts)


def moments(member: ComparedHost, key: str, since: Micros) -> Iterator[Micros]:
    """When the answer of `find` can change."""
    for subject in subjects(member.config, key):
        for name in (key, RULES[key].other):
            for setting in reversed(member.config.settings.get((subject, name), [])):
                if setting.since < since:
                    break
                yield setting.since
    if member.left and member.left >= since:
        yield member.left


def subjects(config: HostConfig, key: str) -> list[Component]:
    return [GPU(gpu.id) for gpu in config.gpus] if key.startswith("gpu.") else [THE_HOST]
