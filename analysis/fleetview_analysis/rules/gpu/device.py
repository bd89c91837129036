"""Faults that a GPU's answers show as a whole: lost, slowed, asking for recovery, or failing CUDA."""

from collections.abc import Iterator

from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, StateRun
from fleetview_analysis.rules import conditions
from fleetview_analysis.rules.conditions import Test, flag
from fleetview_analysis.rules.gpu import recovery_actions
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Confidence, Remedy, Severity
from fleetview_core.catalog.components import GPU
from fleetview_core.catalog.nvml_codes import (
    HW_POWER_BRAKE,
    HW_THERMAL,
    PROHIBITED_MODE,
    NvmlError,
    Recovery,
    slowdown_in_words,
)
from fleetview_core.util.times import MINUTE

# A virtual machine asks for its licence some time after it boots.
LICENSING = 5 * MINUTE

_UNLISTED_FIX = (
    "Drain the host. `dmesg | grep NVRM` says why the driver passed the GPU over. If it does not, power-cycle the "
    "host, and then reseat the GPU. If the card is not meant for jobs, list its address in the setting "
    "agent.ignore_gpus."
)


def faults(history: History, gpu: str, runs: list[StateRun]) -> Iterator[Fault]:
    for period in conditions.find(history, runs, _answers_with(NvmlError.GPU_IS_LOST)):
        evidence = "NVML answers: GPU is lost (error 15)"
        yield period.fault(causes.GPU_LOST, "the driver has lost it", evidence)

    for period in conditions.find(history, runs, _answers_with(NvmlError.NOT_FOUND), lasting=1):
        listed, total = _listed(history, period.bad[-1])
        summary = f"it is on the PCI bus, and the driver does not list it ({listed} of {total} GPUs are listed)"
        evidence = f"{total} NVIDIA GPUs are on the PCI bus, and NVML lists {listed}"
        yield period.fault(causes.GPU_LOST, summary, evidence, fix=_UNLISTED_FIX)
    # Drivers before R565 say "unknown error" for a GPU that is gone. So does a driver with a problem of its own, but
    # then for every GPU. An agent that has lost its access to the devices sends no readings at all.
    for period in conditions.find(history, runs, _answers_with(NvmlError.UNKNOWN), lasting=1):
        siblings = _siblings(history, gpu, period.bad[-1])
        if not siblings or any(run.answered for run in siblings):
            evidence = "NVML answers: unknown error (999)" + ", while its siblings answer" * bool(siblings)
            summary = "it does not answer"
            yield period.fault(causes.GPU_LOST, summary, evidence, confidence=Confidence.LIKELY)
    for code, summary in (
        (NvmlError.INSUFFICIENT_POWER, "a power cable is missing"),
        (NvmlError.IRQ_ISSUE, "its interrupts fail"),
    ):
        for period in conditions.find(history, runs, _answers_with(code)):
            evidence = f"NVML answers with error {code}"
            yield period.fault(causes.GPU_FAULT, summary, evidence, remedy=Remedy.INSPECT)

    for test in (flag("recovery_action"), _answers_with(NvmlError.RESET_REQUIRED)):
        for period in conditions.find(history, runs, test):
            recovery = period.signal("recovery_action")
            fault = recovery_actions.fault(recovery or Recovery.GPU_RESET, GPU(gpu), period.opened, period.closed)
            fault.evidence.append(f"NVML's recovery action: {recovery}" if recovery else "NVML answers: reset required")
            yield fault

    yield from _slowdowns(history, runs)

    # MIG instances are torn down and made again when a layout changes.
    for period in conditions.find(history, runs, _mig_is_empty, lasting=MINUTE):
        evidence = "MIG mode is enabled, and there are no MIG instances"
        yield period.fault(causes.MIG_NO_INSTANCE, "MIG is on with no instance", evidence, confidence=period.confidence)
    for period in conditions.find(history, runs, _is_unlicensed, lasting=LICENSING):
        evidence = "vGPU licence state: unlicensed"
        yield period.fault(causes.VGPU_UNLICENSED, "it has no vGPU licence", evidence)
    for period in conditions.find(history, runs, flag("inforom_corrupt")):
        yield period.fault(
            causes.GPU_FAULT,
            "its InfoROM is corrupt",
            "NVML answers: corrupted InfoROM (error 14)",
            severity_given=Severity.WARNING,
            remedy=Remedy.WATCH,
            fix="Jobs can run, but the GPU may forget its bad memory. Send the vendor nvidia-bug-report.sh's output.",
        )

    for period in conditions.find(history, runs, _is_prohibited):
        summary = "its compute mode is prohibited"
        yield period.fault(causes.GPU_BUSY, summary, "Compute mode: prohibited")


def _slowdowns(history: History, runs: list[StateRun]) -> Iterator[Fault]:
    for period in conditions.find(history, runs, flag("clock_reasons"), lasting=MINUTE, calm=MINUTE):
        kinds = [
            name
            for name, bit in (("thermal", HW_THERMAL), ("power brake", HW_POWER_BRAKE))
            if any(run.signals["clock_reasons"] & bit for run in period.bad)
        ]
        yield period.fault(
            causes.HW_SLOWDOWN,
            "hardware slowdown" + (f" ({' and '.join(kinds)})" if kinds else ""),
            slowdown_in_words(period.bad[0].signals["clock_reasons"], period.bad[0].at_first),
            *([] if period.sustained else ["The recording is too short to show whether it lasted"]),
            severity_given=None if period.sustained else Severity.WARNING,
            confidence=period.confidence,
        )


def _answers_with(code: NvmlError) -> Test:
    def test(run: StateRun) -> bool | None:
        error = run.signals.get("nvml_error")
        return error == code if error in (0, code) else None

    return test


def _mig_is_empty(run: StateRun) -> bool | None:
    enabled, instances = run.signals.get("mig_enabled"), run.signals.get("mig_instances")
    return None if enabled is None or (enabled and instances is None) else bool(enabled and not instances)


def _is_prohibited(run: StateRun) -> bool | None:
    return run.signals["compute_mode"] == PROHIBITED_MODE if "compute_mode" in run.signals else None


def _is_unlicensed(run: StateRun) -> bool | None:
    return not run.signals["vgpu_licensed"] if "vgpu_licensed" in run.signals else None


def _siblings(history: History, gpu: str, during: StateRun) -> list[StateRun]:
    """The other GPUs' state runs that overlap this one."""
    return [
        run
        for sibling, runs in history.runs_by_gpu.items()
        if sibling != gpu
        for run in runs
        if run.first <= during.last and run.last >= during.first
    ]


def _listed(history: History, unlisted: StateRun) -> tuple[int, int]:
    """How many GPUs the driver listed at this state run's last reading, and how many there were."""
    errors = {
        run.component: run.signals.get("nvml_error")
        for run in _siblings(history, unlisted.component.id, unlisted)
        if run.last >= unlisted.last - unlisted.interval
    }
    return sum(error != NvmlError.NOT_FOUND for error in errors.values()), len(errors) + 1
