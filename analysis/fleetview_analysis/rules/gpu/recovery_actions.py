"""The recovery that the driver asks for, which outranks what the Xid table would advise."""

from fleetview_analysis.model.faults import Fault, Role
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Action, Severity
from fleetview_core.catalog.nvml_codes import Recovery
from fleetview_core.util.times import Micros

_ASKED: dict[int, tuple[str, Action, str | None]] = {
    Recovery.GPU_RESET: ("a GPU reset", Action.RESET, None),
    Recovery.NODE_REBOOT: ("a reboot", Action.REBOOT, None),
    Recovery.DRAIN_P2P: (
        "its peer-to-peer traffic to be drained",
        Action.RESTART_JOB,
        "Stop the jobs that use this GPU with its peers; the driver then says whether it needs a reset.",
    ),
    Recovery.DRAIN_AND_RESET: ("a drain and a GPU reset", Action.RESET, None),
    Recovery.RECOVER_IMEX: (
        "its IMEX domain to be recovered",
        Action.RESET,
        "Drain the NVLink domain's jobs and restart nvidia-imex on its hosts.",
    ),
    Recovery.BUS_RESET: ("a bus reset", Action.REBOOT, None),
    Recovery.SYSTEM_REBOOT: ("a reboot", Action.REBOOT, None),
}


def fault(recovery: int, gpu: str | None, opened: Micros, closed: Micros | None) -> Fault:
    asked, action, fix = _ASKED.get(recovery, (f"recovery action {recovery}", Action.RESET, None))
    severity = Severity.WARNING if recovery == Recovery.DRAIN_P2P else Severity.CRITICAL
    return Fault(
        causes.GPU_FAULT,
        gpu,
        opened,
        closed,
        f"the driver asks for {asked}",
        role=Role.VERDICT,
        severity_given=severity,
        action=action,
        fix=fix,
    )
