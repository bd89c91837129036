"""The verdict on one look at a host."""

import errno
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from fleetview_analysis.diagnosis.diagnose import diagnose
from fleetview_analysis.model.history import History
from fleetview_analysis.model.incidents import Incident
from fleetview_analysis.oneshot import result as results
from fleetview_analysis.rules.host import software
from fleetview_core import schemas
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Confidence, Owner, Severity, Trait
from fleetview_core.catalog.nvml_codes import HW_SLOWDOWN_BITS, SW_THERMAL, DriverState, NvmlError
from fleetview_core.catalog.toolkits import version
from fleetview_core.catalog.xids import XidTable
from fleetview_core.model.cuda_evidence import CudaEvidence, GpuInfo, Symptom
from fleetview_core.model.facts import Topic
from fleetview_core.model.software import Survey
from fleetview_core.util.text import counted

# In °C. No GPU's own limit is lower.
HOT = 75


def judge(
    survey: Survey, table: XidTable, expected_gpus: int | None, users_attempts: Sequence[CudaEvidence] = ()
) -> schemas.CheckResult:
    """`users_attempts` are those of the user's own interpreter."""
    if survey.has_no_gpu:
        return _without_gpus(survey, expected_gpus)
    history, incidents = _open_incidents(survey, table)
    # Another container's way of being started is not this host's health.
    others = [incident for incident in incidents if incident.cause == "container-gpu-not-requested"]
    incidents = [incident for incident in incidents if incident not in others]
    own = _callers_attempt(survey)
    if own.has(Symptom.DEVICE_DENIED, Symptom.NVML_UNKNOWN_ERROR):
        incidents = [incident for incident in incidents if incident.cause != "driver-not-loaded"]
    attempts = [
        *users_attempts,
        own,
        *_probe_attempts(survey),
        *_count_attempts(survey, expected_gpus),
        _heat_attempt(survey),
    ]
    result = results.of(incidents, attempts, survey.facts.host)
    result["not_checked"] += survey.unseen + _gaps_in_cuda(survey, history)
    outcomes = [found.outcome for found in survey.cuda.results.values()]
    answering = sum(run.answered for runs in history.runs_by_gpu.values() for run in runs)
    ran = sum(found.outcome == "ok" and found.active for found in survey.cuda.results.values())
    if answering:
        parts = [f"{counted(answering, 'GPU')} answering on driver {survey.driver}"]
        parts.append(f"CUDA starts on {outcomes.count('ok')}" if set(outcomes) - {"skipped"} else "CUDA not checked")
        parts += [f"a kernel ran on {ran}"] * bool(ran)
        result["notes"].append(f"{'; '.join(parts)}.")
    result["notes"] += [f"{incident.summary}." for incident in others]
    unsure = (
        survey.driver_state != DriverState.OK or answering < max(1, len(survey.facts.gpus)) or set(outcomes) - {"ok"}
    )
    if not result["findings"] and (unsure or not all(attempt.has(Symptom.KERNEL_RAN) for attempt in users_attempts)):
        result["verdict"] = "unknown"
    return result


def _open_incidents(survey: Survey, table: XidTable) -> tuple[History, list[Incident]]:
    # Like a recording, one look cannot show whether a state lasts.
    history = History.of(survey.facts)
    return history, [incident for incident in diagnose(history, table).incidents if incident.closed is None]


def with_hang_settled(survey: Survey, table: XidTable) -> Survey:
    """A driver that is late in starting is hung if the log shows a GPU that has stopped answering it."""
    logged = _open_incidents(survey, table)[1] if survey.driver_is_late else []
    critical = (causes.CAUSES[one.cause] for one in logged if one.severity == Severity.CRITICAL)
    if not any(Trait.HANGS_DRIVER in cause.traits for cause in critical):
        return survey
    readings = [replace(one, values={"driver_state": int(DriverState.HUNG)}) for one in survey.facts.readings]
    return replace(survey, driver_state=DriverState.HUNG, facts=replace(survey.facts, readings=readings))


def _without_gpus(survey: Survey, expected: int | None) -> schemas.CheckResult:
    attempt = CudaEvidence(gpu_count=0, expected_gpus=expected)
    attempt.add("expected_gpus", f"--expect-gpus {expected}")
    attempt.add("gpu_count", "No NVIDIA GPU is on the PCI bus")
    result = results.of([], [attempt], survey.facts.host)
    if not expected:
        result["verdict"], result["not_checked"] = "unknown", ["This machine has no NVIDIA GPU"]
    return result


def _heat_attempt(survey: Survey) -> CudaEvidence:
    """Over time the collector's anomaly rules see this. Laptops set the same flag while they are cool."""
    attempt, names = CudaEvidence(), {gpu.id: gpu.name for gpu in survey.facts.gpus}
    for reading in survey.facts.readings:
        degrees = max(reading.values.get(key, 0) for key in ("temperature", "memory_temperature"))
        if reading.values.get("clock_reasons", 0) & (SW_THERMAL | HW_SLOWDOWN_BITS) == SW_THERMAL and degrees >= HOT:
            clock = f", at {reading.values['sm_clock']:,} MHz" if "sm_clock" in reading.values else ""
            attempt.add(Symptom.TOO_HOT, f"{names[reading.gpu]}: software thermal slowdown at {degrees} °C{clock}")
    return attempt


def disabling(survey: Survey, table: XidTable, expected_gpus: int | None) -> list[schemas.Finding]:
    """The critical host and hardware faults that the devices show right now: the only grounds for taking a node out."""
    if not (survey.facts.gpus or survey.gpus_on_the_bus or expected_gpus) and survey.driver_state != DriverState.HUNG:
        # A scheduler runs the same check on its nodes without GPUs.
        return []
    probes = [snapshot for snapshot in survey.facts.snapshots if snapshot.topic == Topic.CUDA]

    def critical(with_log: bool) -> list[schemas.Finding]:
        facts = replace(survey.facts, snapshots=probes, events=survey.facts.events if with_log else [])
        return [
            one for one in judge(replace(survey, facts=facts), table, expected_gpus)["findings"] if _is_disabling(one)
        ]

    present = critical(with_log=False)
    cuda_fails = any(found.outcome == "failed" for found in survey.cuda.results.values())
    shown = [
        one
        for one in present
        if one["cause"] != causes.CUDA_UNAVAILABLE.id
        # A state that may be passing, such as a fabric in training, counts once something fails.
        and (one["confidence"] == Confidence.CONFIRMED or cuda_fails or one["cause"] == causes.GPU_LOST.id)
    ]
    if shown or not present:
        return shown
    # The log may name why a GPU fails now.
    failing = {gpu for gpu, found in survey.cuda.results.items() if found.outcome == "failed"}
    return [one for one in critical(with_log=True) if one["owner"] == Owner.HARDWARE and failing & set(one["gpus"])]


def _is_disabling(finding: schemas.Finding) -> bool:
    return (
        finding["severity"] == Severity.CRITICAL
        and finding["confidence"] != Confidence.POSSIBLE
        and {finding["owner"], causes.CAUSES[finding["cause"]].owner} <= {Owner.HOST, Owner.HARDWARE}
    )


def on_this_host(attempt: CudaEvidence, survey: Survey, gpu: str | None) -> CudaEvidence:
    """Adds what NVML knows to what an interpreter printed."""
    known = [one for one in survey.facts.gpus if gpu in (None, one.id)]
    attempt.cards = list(dict.fromkeys(GpuInfo(one.model, version(survey.capabilities.get(one.id))) for one in known))
    attempt.driver, attempt.gpu_count = survey.driver, len(survey.facts.gpus)
    if survey.driver:
        attempt.add(Symptom.NVML_WORKS, "NVML answers")
        attempt.add("driver", f"The driver is {survey.driver}")
    if gpu is None and survey.visible_devices is not None:
        attempt.visible_devices = survey.visible_devices
        attempt.add("visible_devices", f"CUDA_VISIBLE_DEVICES={survey.visible_devices}")
    return attempt


def _callers_attempt(survey: Survey) -> CudaEvidence:
    """What stands between the calling process and a driver that may be fine."""
    attempt = CudaEvidence(
        gpu_count=len(survey.facts.gpus), visible_devices=survey.visible_devices if survey.facts.gpus else None
    )
    attempt.add("visible_devices", f"CUDA_VISIBLE_DEVICES={survey.visible_devices}")
    first = (survey.visible_devices or "").partition(",")[0]
    if (
        first.startswith(("GPU-", "MIG-"))
        and survey.facts.gpus
        and not any(name.startswith(first) for name in survey.selectors)
    ):
        attempt.add(Symptom.NO_DEVICE, f"No GPU here is {first}")
    if survey.driver_state == DriverState.OK and not survey.facts.gpus:
        attempt.add(Symptom.NO_GPUS_LISTED, "NVML lists no GPU")
        if survey.in_job:
            attempt.add(Symptom.JOB_WITHOUT_GPUS, "This process is in a Slurm job")
    if not survey.in_container:
        return attempt
    attempt.add(Symptom.IN_CONTAINER, "This process is in a container")
    if survey.device_error == errno.EPERM:
        attempt.add(Symptom.DEVICE_DENIED, "/dev/nvidiactl is there, and opening it is not permitted")
    elif survey.driver_code == NvmlError.UNKNOWN:
        attempt.add(Symptom.NVML_UNKNOWN_ERROR, f"NVML does not start: {survey.driver_detail}")
    elif survey.driver_state == DriverState.UNOBSERVABLE and survey.device_error == errno.ENOENT:
        attempt.add(Symptom.NO_DEVICE, "The host's driver is loaded, and this container has no /dev/nvidiactl")
        attempt.add(Symptom.GPU_NOT_REQUESTED, attempt.quoted(Symptom.NO_DEVICE)[0])
    return attempt


def _probe_attempts(survey: Survey) -> list[CudaEvidence]:
    """A stub library says nothing about the GPUs, so the agent passes over it; but it is the caller's problem."""
    stub = next((found for found in survey.cuda.results.values() if found.code == 34), None)
    return [software.evidence_of_probe(stub, survey.cuda)] if stub else []


def _count_attempts(survey: Survey, expected: int | None) -> list[CudaEvidence]:
    if not expected or survey.driver_state != DriverState.OK or len(survey.facts.gpus) >= expected:
        return []
    attempt = CudaEvidence(gpu_count=len(survey.facts.gpus), expected_gpus=expected)
    if (survey.in_container or survey.in_job) and survey.gpus_on_the_bus >= expected:
        # The host has them all, and this process was given fewer.
        attempt.expected_gpus = None
        given = f"The host has {survey.gpus_on_the_bus} GPUs, and this process is given {len(survey.facts.gpus)}"
        for symptom in (
            Symptom.NO_DEVICE,
            *((Symptom.JOB_WITHOUT_GPUS,) if survey.in_job else (Symptom.IN_CONTAINER, Symptom.GPU_NOT_REQUESTED)),
        ):
            attempt.add(symptom, given)
    attempt.add("expected_gpus", f"--expect-gpus {expected}")
    attempt.add("gpu_count", f"NVML lists {counted(len(survey.facts.gpus), 'GPU')}")
    return [attempt]


def _gaps_in_cuda(survey: Survey, history: History) -> list[str]:
    if survey.driver_state == DriverState.UNOBSERVABLE:
        return [f"The GPUs: {'NVML answers ' * (survey.driver_code is not None)}{survey.driver_detail}"]
    by_reason = defaultdict(list)
    for gpu in survey.facts.gpus:
        found = survey.cuda.results.get(gpu.id)
        error = next((run.signals.get("nvml_error") for run in history.runs_by_gpu.get(gpu.id, [])), None)
        if error and error not in (NvmlError.GPU_IS_LOST, NvmlError.NOT_FOUND):
            by_reason[f"NVML answers with error {error}"].append(str(gpu.index))
        elif found and found.outcome != "failed" and (found.outcome != "ok" or found.detail):
            by_reason[f"{found}; see --timeout" if found.stage == "timeout" else str(found)].append(str(gpu.index))
    return [f"CUDA on GPU {', '.join(gpus)}: {reason}" for reason, gpus in by_reason.items()]
