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


def faults(history: History, gpu: str, spans: list[StateRun]) -> Iterator[Fault]:
    def fault(stretch: ActivePeriod, summary: str, evidence: str, action: Remedy) -> Fault:
        severity = Severity.WARNING if action == Remedy.RESET_LATER else None
        return stretch.fault(causes.GPU_MEMORY_FAULT, summary, evidence, action=action, severity_given=severity)

    for key, summary, evidence in (
        ("remap_failed", "row remapping has failed", "Remapping failure occurred: yes"),
        ("sram_threshold_exceeded", "too many uncorrectable SRAM errors", "SRAM threshold exceeded: yes"),
        ("unrepairable_memory", "it has memory that cannot be repaired", "Unrepairable memory: yes"),
    ):
        for stretch in conditions.find(history, spans, flag(key), lapses=False):
            yield fault(stretch, summary, evidence, Remedy.REPLACE)

    for stretch in conditions.find(history, spans, _table_is_full, lapses=False):
        single, double = stretch.signal("retired_corrected"), stretch.signal("retired_uncorrected")
        evidence = f"Retired pages: {single} for single-bit and {double} for double-bit errors"
        yield fault(stretch, f"{single + double} memory pages retired, with no room for more", evidence, Remedy.REPLACE)

    for stretch in conditions.find(history, spans, flag("ecc_uncorrected")):
        errors = stretch.signal("ecc_uncorrected")
        evidence = f"Uncorrectable ECC errors since the driver loaded: {errors:,}"
        yield fault(stretch, counted(errors, "uncorrectable ECC error"), evidence, _reset_for(stretch))
    for stretch in conditions.find(history, spans, flag("remap_pending")):
        yield fault(stretch, "a row remap is waiting for a reset", "Pending row remap: yes", _reset_for(stretch))
    for stretch in conditions.find(history, spans, flag("retirement_pending")):
        # Until the reset, the bad page can still be handed to a job.
        yield fault(stretch, "a page retirement is waiting for a reset", "Pending page retirement: yes", Remedy.RESET)
    for key, what in (("channel_repair_pending", "memory channel"), ("tpc_repair_pending", "compute unit (TPC)")):
        for stretch in conditions.find(history, spans, flag(key)):
            summary = f"the repair of a {what} is waiting for a reset"
            yield fault(stretch, summary, f"Pending {what} repair: yes", Remedy.RESET_LATER)


def _reset_for(stretch: ActivePeriod) -> Remedy:
    """A driver that asks for no recovery has fenced the bad memory off. An older one cannot say so."""
    return Remedy.RESET_LATER if stretch.bad[-1].signals.get("recovery_action") == Recovery.NONE else Remedy.RESET


def _table_is_full(span: StateRun) -> bool | None:
    counts = [span.signals[key] for key in ("retired_corrected", "retired_uncorrected") if key in span.signals]
    return sum(counts) >= RETIRED_PAGES_LIMIT if counts else None
