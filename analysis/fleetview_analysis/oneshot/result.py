"""The one-off answers of `check` and `doctor`: a history's open incidents and its scenes' explanations, together."""

from collections.abc import Sequence

from fleetview_analysis.cuda import root_cause
from fleetview_analysis.cuda.explanations import POSSIBLE, Explanation
from fleetview_analysis.model.incidents import Incident
from fleetview_core import schemas
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Owner, Severity, Trait
from fleetview_core.model.cuda_evidence import CudaEvidence, Symptom


def finding_of(explanation: Explanation, scene: CudaEvidence, host: str | None) -> schemas.Finding:
    cause = explanation.cause
    # A guess does not take a GPU out of service.
    severity = Severity.WARNING if explanation.confidence == POSSIBLE else explanation.severity or cause.severity
    return schemas.Finding(
        cause=cause.id,
        severity=severity.value,
        owner=cause.owner.value,
        confidence=explanation.confidence.value,
        subjects=[schemas.Subject(host=host, gpu=None, pci=None)] if host else [],
        hosts=[host] if host else [],
        gpus=[],
        summary=explanation.summary,
        evidence=scene.quoted(*explanation.grounds)[:8],
        codes=[],
        remedy=cause.remedy.at(severity).value,
        fix=causes.fill_fix(explanation.fix or cause.fix, ["GPU"]),
        verify=cause.verify,
    )


def of(episodes: Sequence[Incident], scenes: Sequence[CudaEvidence], host: str | None = None) -> schemas.CheckResult:
    """Healthy until the caller says that too little was seen. Of several scenes, the latest comes first."""
    explained = [(one, scene) for scene in reversed(scenes) for one in root_cause.explain(scene)]
    sure = any(one.confidence != POSSIBLE for one, _ in explained)
    # A driver that is itself broken cannot start its GPUs, and says so of each.
    if any(scene.has(Symptom.MODULE_REFUSED) for scene in scenes) or any(map(_breaks_driver, episodes)):
        episodes = [e for e in episodes if (e.cause, e.confidence) != (causes.GPU_LOST.id, "likely") or host]
    # The root-cause rules judge a broken driver with more to go on than an incident has.
    if sure:
        episodes = [episode for episode in episodes if not _breaks_driver(episode) or host]
    grave = sorted(
        (e for e in episodes if e.severity == Severity.CRITICAL),
        key=lambda e: (e.owner != Owner.HARDWARE, e.confidence != "confirmed"),
    )
    if any(episode.owner == Owner.HARDWARE for episode in grave):
        explained = [(one, scene) for one, scene in explained if Trait.MIMICKED not in one.cause.traits]
    # Guesses are for when nothing better is known.
    known = sure or any(episode.owner != Owner.APPLICATION for episode in episodes)
    explained = [(one, scene) for one, scene in explained if not (known and one.confidence == POSSIBLE)]
    hardware = [
        e for e in episodes if e not in grave and e.owner == Owner.HARDWARE and e.cause != causes.PCIE_DEGRADED.id
    ]
    explained = [
        (one, scene)
        for one, scene in explained
        if not (hardware and one.cause == causes.APPLICATION_BUG and one.confidence != "confirmed")
    ]
    told = {episode.cause for episode in grave}
    findings = [episode.finding() for episode in grave]
    for one, scene in explained:
        if one.cause.id not in told and (
            one.cause.id not in (e.cause for e in episodes) or one.cause == causes.APPLICATION_BUG
        ):
            told.add(one.cause.id)
            findings.append(finding_of(one, scene, host))
    mild = sorted((e for e in episodes if e.cause not in told), key=lambda e: e.owner == Owner.APPLICATION)
    findings += [episode.finding() for episode in mild]
    steps = [one.next_step for one, _ in explained if one.next_step and one.confidence != "confirmed"]
    return schemas.CheckResult(
        verdict="problem" if findings else "healthy",
        findings=findings,
        notes=[],
        not_checked=[],
        next_steps=list(dict.fromkeys(steps)),
    )


def _breaks_driver(episode: Incident) -> bool:
    return Trait.BREAKS_DRIVER in causes.CAUSES[episode.cause].traits
