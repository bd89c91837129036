"""Can a job use this GPU right now?"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fleetview_analysis.availability.states import OTHERWISE, STATES, Condition
from fleetview_core.catalog.causes import Owner, Severity
from fleetview_core.schemas import GpuCounts, GpuState, HostState

GPU_STATES: tuple[GpuState, ...] = ("available", "unavailable", "unknown", "maintenance")
AVAILABLE, UNAVAILABLE, UNKNOWN, MAINTENANCE = range(4)

Flags = NDArray[np.bool_]


def gpu_states(
    *, maintenance: Flags, host_reports: Flags, answers: Flags, cuda_fails: Flags, critical_incident: Flags
) -> NDArray[np.int64]:
    """As positions in `GPU_STATES`. A GPU whose CUDA check could not tell does not count among `answers`."""
    holds = {
        Condition.IN_MAINTENANCE: maintenance,
        Condition.NOT_REPORTING: ~host_reports,
        Condition.FAULTY: critical_incident | (answers & cuda_fails),
        Condition.ANSWERS: answers,
    }
    ordered = [condition for condition in STATES if condition in holds]
    states = [GPU_STATES.index(STATES[condition]) for condition in ordered]
    return np.select([holds[condition] for condition in ordered], states, GPU_STATES.index(OTHERWISE))


def host_state(
    *, maintenance: bool, observed: bool, gpus: GpuCounts, incidents: Iterable[tuple[Severity, Owner]]
) -> HostState:
    """A job's own bug does not count against the host."""
    if maintenance:
        return "maintenance"
    severities = {severity for severity, owner in incidents if owner != Owner.APPLICATION}
    if Severity.CRITICAL in severities or gpus["unavailable"]:
        return "critical"
    if not observed or gpus["unknown"]:
        return "unknown"
    return "warning" if Severity.WARNING in severities else "ok"
