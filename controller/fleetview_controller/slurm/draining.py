"""Drains and resumes this node. Slurm's own list of reasons is the only state, so it holds across the fleet."""

import contextlib
import random
import re
import time
from typing import Literal, TypedDict

from fleetview_controller.outcome import CheckOutcome, shortened
from fleetview_controller.slurm.scontrol import CALL_SECONDS, Node, Scontrol, SlurmError
from fleetview_core.util.text import counted, printable

DEFAULT_CAP = 3
PREFIX = "fleetview: "
SUMMARY_BYTES = 160

# A reason that someone has added to is theirs. Slurm itself adds notes on a reboot.
_OWN_REASON = re.compile(rf"{PREFIX}.* \(needs (\d+) GPUs?( and --active)?\)(?: : [Rr]eboot \w+)*")

Action = Literal["none", "drained", "resumed", "would-drain", "would-resume", "capped", "failed"]


class DrainResult(TypedDict):
    action: Action
    message: str


def act(slurm: Scontrol, name: str | None, outcome: CheckOutcome, cap: int, dry_run: bool) -> DrainResult:
    try:
        node = slurm.this_node(name)
        if _is_own(node):
            return _resume(slurm, node, outcome, dry_run)
        if not outcome.disabling:
            return DrainResult(action="none", message=f"{node.name}: left as it is.")
        return _drain(slurm, node, reason_for(outcome), cap, dry_run)
    except SlurmError as error:
        return DrainResult(action="failed", message=f"Error: {error}")


def reason_for(outcome: CheckOutcome) -> str:
    """It ends with what a later check must see. A GPU that is gone after a reboot leaves no other trace."""
    finding = outcome.disabling[0]
    # scontrol strips quotes, and programs split its output at `=` and `|`.
    summary = re.sub(r"[\"'=|\\]", " ", printable(f"{finding['cause']}: {finding['summary']}"))
    needs = counted(max(outcome.gpus, outcome.expected_gpus, 1), "GPU") + " and --active" * bool(outcome.kernels_failed)
    return f"{PREFIX}{shortened(summary, SUMMARY_BYTES)} (needs {needs})"


def _is_own(node: Node) -> bool:
    return node.is_drained and bool(_OWN_REASON.fullmatch(node.reason))


def _held(nodes: list[Node]) -> int:
    return sum(node.is_drained and node.reason.startswith(PREFIX) for node in nodes)


def _drain(slurm: Scontrol, node: Node, reason: str, cap: int, dry_run: bool) -> DrainResult:
    """Slurm has no lock. Each node counts again after draining itself, and steps back if the cap is exceeded; so the
    last to stay has counted all the others."""
    pause = 0.25
    while True:
        # Nodes that fail together run their checks together.
        time.sleep(0 if dry_run else random.uniform(0, pause))
        nodes = slurm.nodes()
        node = next((other for other in nodes if other.name == node.name), node)
        if node.is_drained or node.is_down or node.reason:
            return DrainResult(
                action="none", message=f"{node.name}: left as it is, with its reason: {node.reason or 'none'}"
            )
        if (held := _held(nodes)) >= cap:
            message = f"{node.name}: not drained; fleetview holds {counted(held, 'node')} and the cap is {cap}."
            return DrainResult(action="capped", message=message)
        if dry_run:
            return DrainResult(action="would-drain", message=f"{node.name}: would drain (dry run): {reason}")
        try:
            slurm.drain(node, reason)
            if _held(slurm.nodes()) <= cap:
                return DrainResult(action="drained", message=f"{node.name}: drained: {reason}")
        except SlurmError:
            # A drain that could not be counted may be over the cap.
            with contextlib.suppress(SlurmError):
                _withdraw(slurm, node)
            raise
        _withdraw(slurm, node)
        pause = min(2 * pause, 2)
        if slurm.seconds_left < pause + CALL_SECONDS:
            return DrainResult(
                action="capped", message=f"{node.name}: not drained; other nodes contend for the cap of {cap}."
            )


def _withdraw(slurm: Scontrol, node: Node) -> None:
    if _is_own(slurm.node(node.name)):
        slurm.undrain(node)


def _resume(slurm: Scontrol, node: Node, outcome: CheckOutcome, dry_run: bool) -> DrainResult:
    if obstacle := _obstacle(node, outcome):
        return DrainResult(action="none", message=f"{node.name}: stays drained; {obstacle}.")
    if dry_run:
        return DrainResult(action="would-resume", message=f"{node.name}: would resume (dry run).")
    slurm.undrain(node)
    return DrainResult(action="resumed", message=f"{node.name}: resumed.")


def _obstacle(node: Node, outcome: CheckOutcome) -> str | None:
    needs = _OWN_REASON.fullmatch(node.reason)
    assert needs
    if outcome.result["verdict"] != "healthy":
        return "the check is not healthy"
    if node.is_down:
        return "Slurm has it down or rebooting"
    if outcome.gpus < int(needs[1]):
        return f"it shows {outcome.gpus} of the {needs[1]} GPUs that it had"
    if needs[2] and outcome.kernels_passed < outcome.gpus:
        return "a test kernel failed here, and --active has not since passed on every GPU"
    return None
