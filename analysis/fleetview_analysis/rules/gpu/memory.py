"""Faults that a GPU's memory counters and flags show."""

from collections.abc import Iterator

from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, StateRun
from fleetview_analysis.rules import conditions
from fleetview_analysis.rules.conditions import ActivePeriod, flag
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Remedy, Severity
from fleetview_core.catalog.nvml_codes import Recovery
from fleetview_core.util.text import counted

# The retirement table holds 64 pages.
RETIRED_PAGES_LIMIT = 63


def faults(history: History, gpu: str, runs: list[StateRun]) -> Iterator[Fault]:
    def fault(period: ActivePeriod, summary: str, evidence: str, remedy: Remedy) -> Fault:
        severity = Severity.WARNING if remedy == Remedy.RESET_LATER else None
        return period.fault(causes.GPU_MEMORY_FAULT, summary, evidence, remedy=remedy, severity_given=severity)

    for key, summary, evidence in (
        ("remap_failed", "row remapping has failed", "Remapping failure occurred: yes"),
        ("sram_threshold_exceeded", "too many uncorrectable SRAM errors", "SRAM threshold exceeded: yes"),
        ("unrepairable_memory", "it has memory that cannot be repaired", "Unrepairable memory: yes"),
    ):
        for period in conditions.find(history, runs, flag(key), lapses=False):
            yield fault(period, summary, evidence, Remedy.REPLACE)

    for period in conditions.find(history, runs, _table_is_full, lapses=False):
        single, double = period.signal("retired_corrected"), period.signal("retired_uncorrected")
        evidence = f"Retired pages: {single} for single-bit and {double} for double-bit errors"
        yield fault(period, f"{single + double} memory pages retired, with no room for more", evidence, Remedy.REPLACE)

    for period in conditions.find(history, runs, flag("ecc_uncorrected")):
        errors = period.signal("ecc_uncorrected")
        evidence = f"Uncorrectable ECC errors since the driver loaded: {errors:,}"
        yield fault(period, counted(errors, "uncorrectable ECC error"), evidence, _reset_for(period))
    for period in conditions.find(history, runs, flag("remap_pending")):
        yield fault(period, "a row remap is waiting for a reset", "Pending row remap: yes", _reset_for(period))
    for period in conditions.find(history, runs, flag("retirement_pending")):
        # Until the reset, the bad page can still be handed to a job.
        yield fault(period, "a page retirement is waiting for a reset", "Pending page retirement: yes", Remedy.RESET)
    for key, what in (("channel_repair_pending", "memory channel"), ("tpc_repair_pending", "compute unit (TPC)")):
        for period in conditions.find(history, runs, flag(key)):
            summary = f"the repair of a {what} is waiting for a reset"
            yield fault(period, summary, f"Pending {what} repair: yes", Remedy.RESET_LATER)


def _reset_for(period: ActivePeriod) -> Remedy:
    """A driver that asks for no recovery has fenced the bad memory off. An older one cannot say so."""
    return Remedy.RESET_LATER if period.bad[-1].signals.get("recovery_action") == Recovery.NONE else Remedy.RESET


def _table_is_full(run: StateRun) -> bool | None:
    counts = [run.signals[key] for key in ("retired_corrected", "retired_uncorrected") if key in run.signals]
    return sum(counts) >= RETIRED_PAGES_LIMIT if counts else None
