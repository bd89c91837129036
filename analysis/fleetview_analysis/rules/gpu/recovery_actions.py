"""The recovery that the driver asks for, which outranks what the Xid table would advise."""

from fleetview_analysis.model.faults import Fault, FaultRole
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Remedy, Severity
from fleetview_core.catalog.components import Component
from fleetview_core.catalog.nvml_codes import Recovery
from fleetview_core.util.times import Micros

_ASKED: dict[int, tuple[str, Remedy, str | None]] = {
    Recovery.GPU_RESET: ("a GPU reset", Remedy.RESET, None),
    Recovery.NODE_REBOOT: ("a reboot", Remedy.REBOOT, None),
    Recovery.DRAIN_P2P: (
        "its peer-to-peer traffic to be drained",
        Remedy.RESTART_JOB,
        "Stop the jobs that use this GPU with its peers; the driver then says whether it needs a reset.",
    ),
    Recovery.DRAIN_AND_RESET: ("a drain and a GPU reset", Remedy.RESET, None),
    Recovery.RECOVER_IMEX: (
        "its IMEX domain to be recovered",
        Remedy.RESET,
        "Drain the NVLink domain's jobs and restart nvidia-imex on its hosts.",
    ),
    Recovery.BUS_RESET: ("a bus reset", Remedy.REBOOT, None),
    Recovery.SYSTEM_REBOOT: ("a reboot", Remedy.REBOOT, None),
}


def fault(recovery: int, subject: Component, opened: Micros, closed: Micros | None) -> Fault:
    asked, remedy, fix = _ASKED.get(recovery, (f"recovery action {recovery}", Remedy.RESET, None))
    severity = Severity.WARNING if recovery == Recovery.DRAIN_P2P else Severity.CRITICAL
    return Fault(
        causes.GPU_FAULT,
        subject,
        opened,
        closed,
        f"the driver asks for {asked}",
        role=FaultRole.RECOVERY_ACTION,
        severity_given=severity,
        remedy=remedy,
        fix=fix,
    )
