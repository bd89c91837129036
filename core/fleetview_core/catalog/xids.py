"""What each Xid and SXid means to an operator, and the details that a driver's line adds to its code."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from fleetview_core.catalog import causes, xid_registers
from fleetview_core.catalog.causes import Action, Owner, Severity
from fleetview_core.catalog.events import EventKind


class XidClass(StrEnum):
    APPLICATION = "application"
    DRIVER = "driver"
    HARDWARE = "hardware"
    # Says that something else went wrong, and opens no incident of its own.
    FOLLOW_ON = "follow-on"
    VERDICT = "verdict"
    UNKNOWN = "unknown"


class Meaning(NamedTuple):
    name: str
    xid_class: XidClass
    cause: str
    severity: Severity
    owner: Owner
    action: Action


class Override(Struct, forbid_unknown_fields=True, frozen=True):
    """An `[xid.N]` or `[sxid.N]` table in the settings."""

    name: str | None = None
    cause: str | None = None
    severity: Severity | None = None
    owner: Owner | None = None
    action: Action | None = None


VERDICT_XID = 154

_SEVERITY_OF_ACTION = {
    Action.NONE: Severity.INFO,
    Action.WATCH: Severity.WARNING,
    Action.RESTART_JOB: Severity.WARNING,
    Action.RESET_LATER: Severity.WARNING,
}


def _meaning(name: str, xid_class: XidClass, cause: causes.Cause, action: Action) -> Meaning:
    return Meaning(name, xid_class, cause.id, _SEVERITY_OF_ACTION.get(action, Severity.CRITICAL), cause.owner, action)


def _application(name: str) -> Meaning:
    return _meaning(name, XidClass.APPLICATION, causes.APPLICATION_BUG, Action.RESTART_JOB)


def _driver(name: str, action: Action, cause: causes.Cause = causes.GPU_FAULT) -> Meaning:
    return _meaning(name, XidClass.DRIVER, cause, action)


def _hardware(name: str, action: Action, cause: causes.Cause = causes.GPU_FAULT) -> Meaning:
    return _meaning(name, XidClass.HARDWARE, cause, action)


def _memory(name: str, action: Action) -> Meaning:
    return _hardware(name, action, causes.GPU_MEMORY_FAULT)


def _nvlink(name: str, action: Action) -> Meaning:
    return _hardware(name, action, causes.NVLINK_FAULT)


def _follow_on(name: str) -> Meaning:
    return _meaning(name, XidClass.FOLLOW_ON, causes.GPU_FAULT, Action.NONE)


def _table(*rows: tuple[int | Iterable[int], Meaning]) -> dict[int, Meaning]:
    return {code: meaning for codes, meaning in rows for code in ([codes] if isinstance(codes, int) else codes)}


XIDS = _table(
    (8, _application("channel stalled")),
    ((11, 25, 32, 80), _application("bad command stream")),
    (13, _application("compute engine exception")),
    (31, _application("bad GPU memory address")),
    ((37, 38), _driver("firmware error", Action.NONE)),
    ((39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)), _application("copy engine fault")),
    (43, _application("channel stopped after a fault")),
    (44, _driver("context switch fault", Action.NONE)),
    (45, _follow_on("channel torn down")),
    (46, _driver("GPU timeout", Action.RESET)),
    (48, _memory("uncorrectable ECC error", Action.RESET)),
    (54, _hardware("auxiliary power missing", Action.INSPECT)),
    (56, _driver("display engine error", Action.NONE)),
    ((60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139), _application("media engine fault")),
    (61, _driver("microcontroller warning", Action.WATCH)),
    ((62, 169), _driver("microcontroller halted", Action.RESET)),
    (63, _memory("row remap or page retirement recorded", Action.RESET_LATER)),
    (64, _memory("row remap or page retirement failed", Action.RESET)),
    ((66, 67), _driver("illegal access by the driver", Action.NONE)),
    (69, _application("engine class error")),
    (74, _nvlink("NVLink error", Action.RESET)),
    (78, _driver("vGPU failed to start", Action.WATCH)),
    (79, _hardware("GPU has fallen off the bus", Action.REBOOT, causes.GPU_LOST)),
    (92, _memory("many corrected ECC errors", Action.WATCH)),
    (93, _hardware("InfoROM wear limit", Action.NONE)),
    (94, _memory("contained memory error", Action.RESET_LATER)),
    (95, _memory("uncontained memory error", Action.RESET)),
    ((106, 107), _driver("test message", Action.NONE)),
    (109, _driver("context switch timeout", Action.RESET)),
    (110, _hardware("security fault", Action.RESET)),
    (119, _driver("GSP firmware timeout", Action.RESET, causes.GSP_TIMEOUT)),
    (120, _driver("GSP firmware error", Action.RESET, causes.GSP_TIMEOUT)),
    (121, _hardware("corrected CPU-GPU link error", Action.WATCH)),
    (136, _nvlink("link training failed", Action.RESET)),
    (137, _application("NVLink privilege fault")),
    (140, _memory("unrecovered ECC error", Action.RESET)),
    (141, _driver("CUDA fast path error", Action.NONE)),
    (142, _hardware("video encoder error", Action.WATCH)),
    (143, _hardware("GPU failed to initialise", Action.RESET)),
    # Most are harmless. The line says when one is fatal, and its registers when a job or a reset is due all the same.
    (xid_registers.NVLINK_5, _nvlink("NVLink 5 error", Action.NONE)),
    (151, _driver("key rotation failed", Action.REBOOT)),
    ((152, 153), _driver("DLA error", Action.NONE)),
    (VERDICT_XID, _meaning("recovery action changed", XidClass.VERDICT, causes.GPU_FAULT, Action.RESET)),
    (155, _driver("software-defined NVLink error", Action.RESET, causes.NVLINK_FAULT)),
    (156, _hardware("compute unit retired", Action.RESET)),
    (157, _hardware("compute unit retirement failed", Action.WATCH)),
    (158, _hardware("fatal GPU timeout", Action.RESET)),
    # Harmless only where nothing uses unified memory, and every CUDA program does.
    (159, _hardware("CPU interconnect error", Action.RESET)),
    (160, _memory("memory channel retired", Action.RESET_LATER)),
    (161, _memory("memory channel retirement failed", Action.WATCH)),
    ((162, 163), _hardware("power smoothing switched", Action.NONE)),
    ((164, 165), _hardware("power smoothing circuit wearing out", Action.WATCH)),
    ((166, 170), _driver("NVLink encryption fault", Action.WATCH, causes.NVLINK_FAULT)),
    (167, _hardware("fatal PCIe timeout", Action.RESET)),
    (168, _memory("usable memory reduced", Action.WATCH)),
    ((171, 172), _follow_on("detail of an uncorrectable ECC error")),
    (173, _hardware("fatal CPU-GPU link error", Action.WATCH)),
    (174, _follow_on("process killed")),
    (175, _memory("memory subsystem error", Action.WATCH)),
    (176, _hardware("corrected PCIe error", Action.NONE)),
)

# fmt: off
SXIDS = _table(
    ((11012, 11021, 11022, 11023, 12021, 12023, 15008, 15011, 19049, 19055, 19057, 19059, 19062, 19065, 19068, 19071,
      24001, 24002, 24003), _nvlink("corrected NVSwitch ECC error", Action.NONE)),
    ((11004, 12028, 19084, 20001, 20009, 20012), _nvlink("non-fatal NVSwitch error", Action.WATCH)),
    (22013, _nvlink("non-fatal NVSwitch interrupt", Action.NONE)),
    (10004, _nvlink("NVSwitch too hot", Action.WATCH)),
    (10005, _nvlink("NVSwitch has cooled", Action.NONE)),
    (20034, _nvlink("NVSwitch link down", Action.RESET)),
    ((22012, 11001, 11013, 11018, 11019, 11020, 12001, 12002, 12022, *range(12024, 12028), 14017, 15001,
      *range(24004, 24008)), _nvlink("NVSwitch port error", Action.RESET)),
    ((10003, 12020, 22003, 22011, *range(23001, 23018)), _nvlink("fatal NVSwitch error", Action.REBOOT)),
)
# fmt: on

_UNKNOWN = {
    EventKind.XID: _meaning("not in fleetview's table", XidClass.UNKNOWN, causes.GPU_FAULT, Action.WATCH),
    EventKind.SXID: _meaning("not in fleetview's table", XidClass.UNKNOWN, causes.NVLINK_FAULT, Action.WATCH),
}
_WITHOUT_CODE = {
    EventKind.FALLEN_OFF_BUS: XIDS[79],
    EventKind.INIT_FAILED: _hardware("the driver could not initialise the GPU", Action.REBOOT, causes.GPU_LOST),
    EventKind.API_MISMATCH: _driver(
        "a driver library and the kernel module differ", Action.REBOOT, causes.DRIVER_LIBRARY_MISMATCH
    ),
    EventKind.BOOT: _driver("the host booted", Action.NONE),
    EventKind.DRIVER_LOAD: _driver("the driver was loaded", Action.NONE),
}


class Details(NamedTuple):
    """What a line says besides its code."""

    pid: int | None
    process: str | None
    fatal: bool | None
    recovery: int | None
    caused_by: int | None
    # What its registers call for.
    action: Action | None = None


_PROCESS = re.compile(r"\bpid='?(\d{1,9})'?(?:, name=(.*?)(?:,|$))?")
_NAME = re.compile(r"\bname=.*?(?:,|$)")
_FATAL = re.compile(r"\b(?:(Non-?fatal|Severity 0)|Fatal|Severity 1)\b", re.IGNORECASE)
_RECOVERY = re.compile(r"\bto 0x([0-9a-fA-F]{1,4})\b")
_CAUSED_BY = re.compile(r"caused by previous Xid (\d{1,5})")


def details(message: str) -> Details:
    process = _PROCESS.search(message)
    # A user picks the process name, so it must not pass for the driver's words.
    said = _NAME.sub("", message, count=1)
    fatal, recovery, caused_by = _FATAL.search(said), _RECOVERY.search(said), _CAUSED_BY.search(said)
    return Details(
        pid=int(process[1]) if process else None,
        process=process[2] if process and process[2] != "<unknown>" else None,
        fatal=not fatal[1] if fatal else None,
        recovery=int(recovery[1], 16) if recovery and "recovery action" in said else None,
        caused_by=int(caused_by[1]) if caused_by else None,
        action=xid_registers.action_for(said, not fatal[1] if fatal else None),
    )


class XidTable:
    """The built-in tables with the operator's overrides on top."""

    def __init__(self, xid: Mapping[int, Override] | None = None, sxid: Mapping[int, Override] | None = None) -> None:
        self._overrides = {EventKind.XID: xid or {}, EventKind.SXID: sxid or {}}

    def explain(
        self, kind: EventKind, code: int | None, fatal: bool | None = None, action: Action | None = None
    ) -> Meaning:
        """`fatal` and `action` are the details of one line."""
        if kind in _WITHOUT_CODE:
            return _WITHOUT_CODE[kind]
        meaning = (XIDS if kind == EventKind.XID else SXIDS).get(code or 0, _UNKNOWN[kind])
        if action:
            meaning = meaning._replace(severity=_SEVERITY_OF_ACTION.get(action, Severity.CRITICAL), action=action)
        elif meaning.cause == causes.NVLINK_FAULT.id:
            meaning = _by_the_lines_own_word(meaning, fatal)
        override = self._overrides[kind].get(code or 0)
        return _overridden(meaning, override) if override else meaning


def _by_the_lines_own_word(meaning: Meaning, fatal: bool | None) -> Meaning:
    if fatal and meaning.severity != Severity.CRITICAL:
        return meaning._replace(severity=Severity.CRITICAL, action=Action.RESET)
    if fatal is False and meaning.severity == Severity.CRITICAL:
        return meaning._replace(severity=Severity.WARNING, action=Action.WATCH)
    return meaning


def _overridden(meaning: Meaning, override: Override) -> Meaning:
    """What an override leaves out follows from what it says."""
    action = override.action or meaning.action
    severity = override.severity or (
        _SEVERITY_OF_ACTION.get(action, Severity.CRITICAL) if override.action else meaning.severity
    )
    cause = override.cause or meaning.cause
    if override.owner == Owner.APPLICATION and not override.cause:
        cause = causes.APPLICATION_BUG.id
    elif cause == causes.APPLICATION_BUG.id and not override.cause and (override.owner or severity == "critical"):
        cause = causes.GPU_FAULT.id
    owner = override.owner or causes.CAUSES[cause].owner
    if owner == Owner.APPLICATION and severity == Severity.CRITICAL:
        severity = Severity.WARNING
    if not override.action and severity != meaning.severity:
        action = {Severity.CRITICAL: Action.RESET, Severity.WARNING: Action.WATCH}.get(severity, Action.NONE)
    xid_class = meaning.xid_class
    if owner == Owner.APPLICATION:
        xid_class = XidClass.APPLICATION
    elif xid_class != XidClass.VERDICT and (cause, severity) != (meaning.cause, meaning.severity):
        xid_class = XidClass.HARDWARE
    return Meaning(override.name or meaning.name, xid_class, cause, severity, owner, action)
