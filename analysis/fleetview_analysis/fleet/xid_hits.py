"""An Xid's occurrences, each with the job that was running."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fleetview_core.util.times import MINUTE, Micros

# Lines of one code, GPU and job that are no further apart than this are one occurrence.
ONE_OCCURRENCE = 5 * MINUTE


class Hit(NamedTuple):
    host: str
    gpu: str | None
    pci: str | None
    kind: str
    code: int
    at: Micros
    last: Micros
    lines: int
    imported: bool
    job: str | None
    user: str | None
    process: str | None

    @property
    def culprit(self) -> str | None:
        """A pid alone tells nothing: a program that is run again has another."""
        return self.job or (self.process and f"process {self.process}{f' of {self.user}' if self.user else ''}")

    @property
    def described(self) -> str:
        more = ", ".join(filter(None, (self.job and self.process, self.job and self.user and f"user {self.user}")))
        return f"{self.culprit} ({more})" if more else self.culprit or "an unknown job"


def owner_of(pid: int | None, listings: Iterable[list[Mapping[str, Any]]]) -> tuple[str | None, str | None]:
    """The job and user behind a driver's line, from the GPU's process lists just before and after it."""
    before, *later = listings
    named = [process for listing in (before, *later) for process in listing if process["pid"] == pid]
    # The driver may name a thread, or no process at all.
    owners = {(_job_of(process), process.get("user")) for process in named[:1] or before}
    return owners.pop() if len(owners) == 1 else (None, None)


def runs(hits: list[Hit], apart: Micros) -> Iterator[list[Hit]]:
    """Splits hits, oldest first, wherever there was none for longer than `apart`."""
    run: list[Hit] = []
    reached = 0
    for hit in hits:
        if run and hit.at - reached > apart:
            yield run
            run = []
        run.append(hit)
        reached = max(reached, hit.last)
    if run:
        yield run


def _job_of(process: Mapping[str, Any]) -> str | None:
    kinds = (("slurm_job", "job"), ("pod", "pod"), ("container", "container"))
    return next((f"{word} {process[key]}" for key, word in kinds if process.get(key)), None)
