"""Faults of the host's driver as a whole."""

from collections.abc import Iterator

from fleetview_analysis.model.faults import Fault, FaultRole
from fleetview_analysis.model.history import History, Origin, StateRun
from fleetview_analysis.rules import conditions
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Severity
from fleetview_core.catalog.components import THE_HOST
from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.util.times import MINUTE, Micros

# The agent may start before the driver does.
DRIVER_START = 2 * MINUTE

_DRIVER_FAULTS = {
    DriverState.NOT_LOADED: (causes.DRIVER_NOT_LOADED, "NVML finds no NVIDIA driver"),
    DriverState.MISMATCH: (causes.DRIVER_LIBRARY_MISMATCH, "NVML answers: driver/library version mismatch"),
    DriverState.HUNG: (causes.DRIVER_HUNG, "A call to NVML did not return within its deadline"),
}


def driver_faults(history: History) -> Iterator[Fault]:
    for state, (cause, evidence) in _DRIVER_FAULTS.items():

        def test(run: StateRun, state: int = state) -> bool | None:
            found = run.signals.get("driver_state")
            return found == state if found == DriverState.OK or found in _DRIVER_FAULTS else None

        for period in conditions.find(history, history.heartbeats, test, lapses=False):
            ends = [period.closed, _next_answer(history, period.bad[-1].last)]
            ends += [
                event.at
                for event in history.events
                if event.kind == EventKind.DRIVER_LOAD and event.at > period.bad[-1].last
            ]
            closed = min(filter(None, ends), default=None)
            # Someone who ran nvidia-smi and saved its complaint did so after the boot, on a host with GPUs.
            may_be_harmless = state == DriverState.NOT_LOADED and history.origin == Origin.LIVE
            if may_be_harmless and _is_booting(history, period.opened, period.bad[-1].last):
                if closed is None:
                    history.look_again()
                continue
            summary = cause.title[0].lower() + cause.title[1:]
            fault = Fault(cause, THE_HOST, period.opened, closed, summary, [evidence])
            if state == DriverState.HUNG:
                fault.role = FaultRole.SYMPTOM
            if may_be_harmless and not history.gpus:
                fault.severity_given = Severity.WARNING
                fault.evidence.append("No GPU has ever been seen on this host")
                fault.fix = "If this host should have a GPU, check that `lspci -d 10de:` lists it. Else stop its agent."
            yield fault


def _is_booting(history: History, first: Micros, last: Micros) -> bool:
    boots = (event.at for event in history.events if event.kind == EventKind.BOOT)
    return any(at <= first and last - at < DRIVER_START for at in boots)


def _next_answer(history: History, after: Micros) -> Micros | None:
    """Files and other senders have no heartbeat, but a GPU's reading shows that the driver works."""
    runs = (run for runs in history.runs_by_gpu.values() for run in runs)
    return min((run.first for run in runs if run.answered and run.first > after), default=None)
