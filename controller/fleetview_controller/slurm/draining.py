"""Drains and resumes one node. Slurm's list of reasons is the only state, so every node sees the same."""

import contextlib
import random
import time
from typing import Literal, TypedDict

from fleetview_controller.outcome import CheckOutcome
from fleetview_controller.slurm.reasons import PREFIX, DrainReason
from fleetview_controller.slurm.scontrol import CALL_SECONDS, Node, Scontrol, SlurmError
from fleetview_core.util.text import counted

DEFAULT_CAP = 3

DrainAction = Literal["none", "drained", "resumed", "would-drain", "would-resume", "capped", "failed"]


class DrainResult(TypedDict):
    action: DrainAction
    message: str


def act(slurm: Scontrol, name: str | None, outcome: CheckOutcome, cap: int, dry_run: bool) -> DrainResult:
    try:
        node = slurm.this_node(name)
        if reason := _own_reason(node):
            action, message = _resume(slurm, node, reason, outcome, dry_run)
        elif outcome.disabling:
            action, message = _drain(slurm, node, DrainReason.of(outcome).encode(), cap, dry_run)
        else:
            # Installed copies of deploy/slurm/fleetview-health-check match these words.
            action, message = "none", "left as it is."
    except SlurmError as error:
        return DrainResult(action="failed", message=f"Error: {error}")
    return DrainResult(action=action, message=f"{node.name}: {message}")


def _own_reason(node: Node) -> DrainReason | None:
    return DrainReason.decode(node.reason) if node.is_drained else None


def _count_drained(nodes: list[Node]) -> int:
    """Those that fleetview drained, even if a person has added to the reason since."""
    return sum(node.is_drained and node.reason.startswith(PREFIX) for node in nodes)


def _drain(slurm: Scontrol, node: Node, reason: str, cap: int, dry_run: bool) -> tuple[DrainAction, str]:
    """Slurm has no lock, so each node counts again after draining itself, and undoes that if the cap is exceeded."""
    backoff = 0.25
    while True:
        # Nodes that fail together run their checks together.
        time.sleep(0 if dry_run else random.uniform(0, backoff))
        nodes = slurm.nodes()
        node = next((other for other in nodes if other.name == node.name), node)
        if node.is_drained or node.is_down or node.reason:
            return "none", f"left as it is, with its reason: {node.reason or 'none'}"
        if (drained := _count_drained(nodes)) >= cap:
            return "capped", f"not drained; fleetview has drained {counted(drained, 'node')} and the cap is {cap}."
        if dry_run:
            return "would-drain", f"would drain (dry run): {reason}"
        try:
            slurm.drain(node, reason)
            if _count_drained(slurm.nodes()) <= cap:
                return "drained", f"drained: {reason}"
        except SlurmError:
            # A drain that could not be counted may be over the cap.
            with contextlib.suppress(SlurmError):
                _undo_drain(slurm, node)
            raise
        _undo_drain(slurm, node)
        backoff = min(2 * backoff, 2)
        if slurm.seconds_left < backoff + CALL_SECONDS:
            return "capped", f"not drained; other nodes are being drained too, and the cap is {cap}."


def _undo_drain(slurm: Scontrol, node: Node) -> None:
    if _own_reason(slurm.node(node.name)):
        slurm.undrain(node)


def _resume(
    slurm: Scontrol, node: Node, reason: DrainReason, outcome: CheckOutcome, dry_run: bool
) -> tuple[DrainAction, str]:
    if outcome.result["verdict"] != "healthy":
        return "none", "stays drained; the check is not healthy."
    if node.is_down:
        return "none", "stays drained; Slurm has it down or rebooting."
    if outcome.gpus < reason.gpus:
        return "none", f"stays drained; it shows {outcome.gpus} of the {reason.gpus} GPUs that it had."
    if reason.needs_active_check and outcome.kernels_passed < outcome.gpus:
        return "none", "stays drained; a test kernel failed here, and --active has not since passed on every GPU."
    if dry_run:
        return "would-resume", "would resume (dry run)."
    slurm.undrain(node)
    return "resumed", "resumed."
