"""Faults of a GPU's PCIe link, NVLinks and fabric."""

import re
from collections.abc import Iterator

from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, StateRun
from fleetview_analysis.rules import conditions
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Confidence, Severity
from fleetview_core.catalog.nvml_codes import FabricHealth, FabricState, NvmlError
from fleetview_core.catalog.toolkits import is_desktop_card
from fleetview_core.util.times import MINUTE

# Fabric Manager trains the links for a while after every boot.
FABRIC_START = 2 * MINUTE

_NOT_READY: dict[int, str] = {
    FabricState.NOT_STARTED: "has not started",
    FabricState.IN_PROGRESS: "is still in progress",
}

# These always get all their lanes. Smaller cards are often put in a narrow slot on purpose.
_FULL_WIDTH = re.compile(r"\b(V100|A[18]00|H[128]00|B[23]00)(?!\d)")
# These reach their processor by NVLink-C2C. Their PCIe link is narrow by design, or made up by NVML.
_SUPERCHIP = re.compile(r"\bG[BH](10|[23]00)\b")
# These are sold with some of their NVLinks switched off.
_FEWER_LINKS = re.compile(r"\b[AH]800\b")


def faults(history: History, gpu: str, runs: list[StateRun]) -> Iterator[Fault]:
    yield from _narrowed_pcie(history, gpu, runs)
    yield from _links_down(history, gpu, runs)
    yield from _fabric(history, gpu, runs)


def _narrowed_pcie(history: History, gpu: str, runs: list[StateRun]) -> Iterator[Fault]:
    """Healthy cloud GPUs sit at x8 of x16, so the card's own maximum is the last thing to compare with."""
    widest_before = _best_so_far(runs, "pcie_width")
    usual = _usual_among_siblings(history, gpu, "pcie_width")
    model = history.gpu(gpu).model

    def expected(run: StateRun) -> tuple[int, str] | None:
        width, possible = run.signals["pcie_width"], run.signals.get("pcie_max_width", 0)
        if width < widest_before[run.first]:
            return widest_before[run.first], "it ran at"
        if width < usual:
            return usual, "its siblings run at"
        if (
            model
            and width < possible
            and not _SUPERCHIP.search(model)
            and (_FULL_WIDTH.search(model) or (width * 4 <= possible and not is_desktop_card(model)))
        ):
            return possible, "it can run at"
        return None

    def test(run: StateRun) -> bool | None:
        return expected(run) is not None if run.signals.get("pcie_width") else None

    for period in conditions.find(history, runs, test, lasting=MINUTE, calm=MINUTE):
        lanes, against = expected(period.bad[-1]) or (0, "")
        summary = f"PCIe link at x{period.signal('pcie_width')}; {against} x{lanes}"
        has_narrowed = period.signal("pcie_width") < widest_before[period.bad[-1].first]
        confidence = period.confidence if has_narrowed else Confidence.LIKELY
        yield period.fault(causes.PCIE_DEGRADED, summary, summary, confidence=confidence)


def _usual_among_siblings(history: History, gpu: str, key: str) -> int:
    """The best value that at least three in four of four or more like GPUs have reached; else 0."""
    reached = history.high_water[history.gpu(gpu).model, key]
    middle = sorted(reached)[len(reached) // 2]
    return middle if len(reached) >= 4 and reached.count(middle) * 4 >= len(reached) * 3 else 0


def _links_down(history: History, gpu: str, runs: list[StateRun]) -> Iterator[Fault]:
    most_before, usual = _best_so_far(runs, "nvlink_active"), _usual_among_siblings(history, gpu, "nvlink_active")

    def wired(run: StateRun) -> int:
        """The links that go to a switch. A virtual machine that is given one GPU is given none of them."""
        signals, links = run.signals, run.signals.get("nvlink_links", 0)
        # Links are trained when Fabric Manager starts, and its absence is a fault of its own.
        trained = (
            _registered(run) if "fabric_state" in signals else _has_switch(history) and signals.get("cuda_available")
        )
        if not trained or len(history.runs_by_gpu) < 2:
            return 0
        return min(links, 1) if _FEWER_LINKS.search(history.gpu(gpu).model or "") else links

    def test(run: StateRun) -> bool | None:
        if "nvlink_active" not in run.signals:
            return None
        # MIG switches NVLink off.
        expected = 0 if run.signals.get("mig_enabled") else max(usual, most_before[run.first], wired(run))
        return run.signals["nvlink_active"] < expected

    def is_cut_off(run: StateRun) -> bool:
        """Once the links are trained, there is nothing to wait for."""
        return run.signals["nvlink_active"] == 0 < wired(run) and run.last > run.first

    for period in conditions.find(history, runs, test, lasting=FABRIC_START, calm=MINUTE, settles=is_cut_off):
        last = period.bad[-1]
        up, own, links = last.signals["nvlink_active"], most_before[last.first], wired(last)
        if links > up and links >= own:
            summary = f"{up} of its {last.signals['nvlink_links']} NVLinks are up"
        else:
            summary = f"{up} NVLinks are up; " + (f"it had {own}" if own > up else f"its siblings have {usual}")
        yield period.fault(
            causes.NVLINK_FAULT,
            summary,
            summary,
            # A PCIe card may simply have no bridge; one that should have links and has none will fail jobs.
            severity_given=Severity.CRITICAL if up == 0 < max(own, links) else Severity.WARNING,
            confidence=Confidence.CONFIRMED if max(own, links) > up else Confidence.LIKELY,
        )


def _fabric(history: History, gpu: str, runs: list[StateRun]) -> Iterator[Fault]:
    for period in conditions.find(history, runs, _not_registered, lasting=FABRIC_START):
        state = _NOT_READY.get(period.signal("fabric_state"), "failed")
        yield period.fault(
            causes.FABRIC_MANAGER,
            f"registration with the NVLink fabric {state}",
            f"Fabric state {period.signal('fabric_state')}, status {period.signal('fabric_status')}",
            fix=causes.REMOTE_FABRIC_FIX if _switches_are_elsewhere(history, gpu) else None,
            confidence=period.confidence,
        )
    # A GPU with no switch to register with, such as a GH200, says the same as one that the fabric has left out.
    if any(map(_is_left_out, runs)) and (_has_switch(history) or any(map(_registered, history.runs))):
        for period in conditions.find(history, runs, _is_left_out, lasting=1):
            summary, evidence = "the NVLink fabric has left it out as degraded", "Fabric state completed, not supported"
            yield period.fault(causes.NVLINK_FAULT, summary, evidence)
    for health, severity in ((FabricHealth.UNHEALTHY, Severity.CRITICAL), (FabricHealth.LIMITED, Severity.WARNING)):

        def test(run: StateRun, health: int = health) -> bool | None:
            return run.signals["fabric_health"] == health if "fabric_health" in run.signals else None

        for period in conditions.find(history, runs, test, lasting=MINUTE // 2, calm=MINUTE):
            word = health.name.lower()
            yield period.fault(
                causes.NVLINK_FAULT,
                f"its NVLink fabric is {word}",
                f"Fabric health summary: {word}",
                severity_given=severity,
                confidence=period.confidence,
            )


def _has_switch(history: History) -> bool:
    return any(report.nvswitch for _, report in history.cuda_reports)


def _switches_are_elsewhere(history: History, gpu: str) -> bool:
    # A report without results comes from a probe that was not run.
    reports = [report for _, report in history.cuda_reports if report.results]
    local = any(report.nvswitch or report.fabric_manager_installed or report.fabric_manager for report in reports)
    return not local and bool(reports or _SUPERCHIP.search(history.gpu(gpu).model or ""))


def _registered(run: StateRun) -> bool:
    return run.signals.get("fabric_state") == FabricState.COMPLETED and not run.signals.get("fabric_status")


def _is_left_out(run: StateRun) -> bool | None:
    state, status = run.signals.get("fabric_state"), run.signals.get("fabric_status")
    return (state, status) == (FabricState.COMPLETED, NvmlError.NOT_SUPPORTED) if state else None


def _not_registered(run: StateRun) -> bool | None:
    if not run.signals.get("fabric_state"):
        return None
    return run.signals.get("fabric_status") != NvmlError.NOT_SUPPORTED and not _registered(run)


def _best_so_far(runs: list[StateRun], key: str) -> dict[int, int]:
    """By the start of each state run."""
    best, by_start = (runs[0].best_before or {}).get(key, 0), {}
    for run in runs:
        best = by_start[run.first] = max(best, run.signals.get(key, 0))
    return by_start
