"""The line and the exit code that each caller of `check` understands."""

from dataclasses import dataclass, field, replace

from fleetview_core import schemas
from fleetview_core.util.text import printable

STYLES = ("slurm", "npd", "nagios")
OK, WARNING, CRITICAL, UNKNOWN = range(4)
NPD_MESSAGE_BYTES = 80

_WORDS = ("OK", "WARNING", "CRITICAL", "UNKNOWN")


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
        """A second look. A fault must show in both, and a node that has just shown one is not yet healthy."""
        if self.result["verdict"] == "healthy":
            return CheckOutcome.unknown(f"{earlier.disabling[0]['cause']} showed once, and not on a second look")
        causes = {finding["cause"] for finding in earlier.disabling}
        return replace(self, disabling=[finding for finding in self.disabling if finding["cause"] in causes])

    @property
    def level(self) -> int:
        if any(finding["severity"] == "critical" for finding in self.result["findings"]):
            return CRITICAL
        return {"healthy": OK, "problem": WARNING, "unknown": UNKNOWN}[self.result["verdict"]]


def exit_code(style: str | None, outcome: CheckOutcome) -> int:
    if style == "slurm":
        return 1 if outcome.disabling else 0
    if style == "npd":
        # A critical finding that the devices do not confirm is no reason to cordon, and no clean bill either.
        return 1 if outcome.disabling else 2 if outcome.level in (CRITICAL, UNKNOWN) else 0
    return outcome.level


def line(style: str | None, outcome: CheckOutcome) -> str:
    level, result = outcome.level, outcome.result
    for_scheduler = style in ("slurm", "npd")
    gist = [f"{one['cause']}: {one['summary']}" for one in (*outcome.disabling * for_scheduler, *result["findings"])]
    gist += result["not_checked"][::-1] if level == UNKNOWN else result["notes"]
    text = printable(next(iter(gist), "nothing could be checked"))
    word = "UNCONFIRMED" if for_scheduler and level == CRITICAL and not outcome.disabling else _WORDS[level]
    if style == "npd":
        return shortened(text if outcome.disabling else f"{word}: {text}", NPD_MESSAGE_BYTES)
    if style == "nagios":
        # Nagios reads all that follows a bar as performance data.
        data = f" | gpus={outcome.gpus} findings={len(result['findings'])}" if level != UNKNOWN else ""
        return f"GPU {word}: {text.replace('|', '/')}{data}"
    return f"GPU {word}: {text}"


def shortened(text: str, size: int) -> str:
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "..."
