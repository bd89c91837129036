"""The line and the exit code that each caller of `check` understands."""

from dataclasses import dataclass, field, replace
from enum import IntEnum

from fleetview_core import schemas
from fleetview_core.util.text import printable

STYLES = ("slurm", "npd", "nagios")
NPD_MESSAGE_BYTES = 80


class Level(IntEnum):
    """Nagios's exit codes, which `check` also uses when no format is named."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


@dataclass(frozen=True)
class CheckOutcome:
    result: schemas.CheckResult
    # The findings that justify keeping jobs off the node.
    disabling: list[schemas.Finding] = field(default_factory=list)
    gpus: int = 0
    expected_gpus: int = 0
    kernels_passed: int = 0
    kernels_failed: int = 0

    @classmethod
    def unknown(cls, why: str) -> "CheckOutcome":
        return cls(schemas.CheckResult(verdict="unknown", findings=[], notes=[], not_checked=[why], next_steps=[]))

    @classmethod
    def late(cls, limit: float) -> "CheckOutcome":
        return cls.unknown(f"The check did not finish within {limit:g} s")

    def confirming(self, earlier: "CheckOutcome") -> "CheckOutcome":
        """A fault counts only if both checks show it, and a node that has just shown one is not yet healthy."""
        if self.result["verdict"] == "healthy":
            return CheckOutcome.unknown(
                f"The first check found {earlier.disabling[0]['cause']}, and the second did not"
            )
        causes = {finding["cause"] for finding in earlier.disabling}
        return replace(self, disabling=[finding for finding in self.disabling if finding["cause"] in causes])

    @property
    def level(self) -> Level:
        if any(finding["severity"] == "critical" for finding in self.result["findings"]):
            return Level.CRITICAL
        return {"healthy": Level.OK, "problem": Level.WARNING, "unknown": Level.UNKNOWN}[self.result["verdict"]]


def exit_code(style: str | None, outcome: CheckOutcome) -> int:
    if style == "slurm":
        return 1 if outcome.disabling else 0
    if style == "npd":
        # A critical finding that the devices do not confirm is neither a reason to cordon nor a pass.
        return 1 if outcome.disabling else 2 if outcome.level in (Level.CRITICAL, Level.UNKNOWN) else 0
    return int(outcome.level)


def line(style: str | None, outcome: CheckOutcome) -> str:
    level, result = outcome.level, outcome.result
    for_scheduler = style in ("slurm", "npd")
    findings = [*(outcome.disabling if for_scheduler else ()), *result["findings"]]
    summaries = [f"{finding['cause']}: {finding['summary']}" for finding in findings]
    summaries += result["not_checked"][::-1] if level == Level.UNKNOWN else result["notes"]
    text = printable(next(iter(summaries), "nothing could be checked"))
    word = "UNCONFIRMED" if for_scheduler and level == Level.CRITICAL and not outcome.disabling else level.name
    if style == "npd":
        return shortened(text if outcome.disabling else f"{word}: {text}", NPD_MESSAGE_BYTES)
    if style == "nagios":
        # Nagios reads all that follows a bar as performance data.
        data = f" | gpus={outcome.gpus} findings={len(result['findings'])}" if level != Level.UNKNOWN else ""
        return f"GPU {word}: {text.replace('|', '/')}{data}"
    return f"GPU {word}: {text}"


def shortened(text: str, size: int) -> str:
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "..."
