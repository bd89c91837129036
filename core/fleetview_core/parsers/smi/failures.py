"""What nvidia-smi prints when it fails. The messages have no time, so the output around them dates them."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fleetview_core.catalog.nvml_codes import DriverState, NvmlError
from fleetview_core.model.facts import NO_GPU, Gpu, HostFacts, Reading
from fleetview_core.parsers import bug_report, dates
from fleetview_core.parsers.recording import Answer, Recording, register
from fleetview_core.util import pci
from fleetview_core.util.times import Micros

MESSAGE = re.compile(
    rf"Unable to determine the device handle for (?i:gpu) ?(?:(?P<index>\d+): )?(?P<pci>{pci.PATTERN}): "
    r"(?:Unknown Error|GPU is lost|Not Found)"
    r"|Failed to initialize NVML: (?:(?P<mismatch>Driver/library version mismatch)|(?i:Driver Not Loaded))"
    r"|couldn'?t communicate with (?:the )?NVIDIA\s+driver"
)
_LINES_UP_TO_DATE = 3


class _Failure(NamedTuple):
    # How many of its host's answers stand above it in the file.
    position: int
    at: Micros
    values: dict[str, int]


def read(recording: Recording) -> None:
    messages = list(_messages(recording.text))
    if not messages:
        return
    recording.found("nvidia-smi error")
    answers = defaultdict(list)
    for answer in sorted(recording.answers):
        answers[answer.host].append(answer)
    # A bug report runs nvidia-smi many times at one moment, after it has copied the logs, whatever their clocks say.
    is_report = bug_report.NAME in recording.formats
    logged = (event.last for facts in recording.hosts.values() for event in facts.events)
    collected = recording.collected and max([recording.collected, *logged])
    is_log = not is_report and (recording.formats[0] == "CSV log" or len({one.at for one in recording.answers}) > 1)
    found: defaultdict[tuple[str, str], list[_Failure]] = defaultdict(list)
    for number, message in messages:
        named = set(re.findall(r"[\w.-]+", recording.lines[number - 1][:300])) & answers.keys()
        if len(answers) > 1 and len(named) != 1:
            recording.skip("an nvidia-smi failure that names no host", number)
            continue
        facts = recording.facts(next(iter(named or answers), None))
        own = answers.get(facts.host, [])
        position = bisect_left(own, number, key=lambda answer: answer.line_number)
        at = None if is_report else _time_in_log(recording, number, own, position, facts.interval, is_log)
        if at is None and own and not message["pci"]:
            if not is_report:
                recording.skip("an undated driver failure beside working nvidia-smi output", number)
            continue
        at = at or max((answer.at for answer in own), default=None) or collected or recording.undated_instant()
        if message["pci"]:
            index = int(message["index"][:4]) if message["index"] else None
            gpu = register(facts, Gpu("", pci=pci.normalise(message["pci"]), index=index, at=at))
            values = {"nvml_error": int(NvmlError.GPU_IS_LOST)}
        else:
            gpu = NO_GPU
            values = {"driver_state": int(DriverState.MISMATCH if message["mismatch"] else DriverState.NOT_LOADED)}
        if not (earlier := found[facts.host, gpu]) or earlier[-1].at != at:
            earlier.append(_Failure(position, at, values))
    for (host, gpu), failures in found.items():
        _add(recording.hosts[host], gpu, failures, answers.get(host, []))
    if any(gpu for _, gpu in found) and any(not gpu.pci for host, _ in found for gpu in recording.hosts[host].gpus):
        recording.note("Its rows have no PCI addresses, so a lost GPU is listed apart from them. Log pci.bus_id too.")


def _messages(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    number, counted_to = 1, 0
    for message in MESSAGE.finditer(text):
        number, counted_to = number + text.count("\n", counted_to, message.start()), message.start()
        yield number, message


def _time_in_log(
    recording: Recording, number: int, answers: list[Answer], position: int, step: Micros, is_log: bool
) -> Micros | None:
    """The date that a script printed on its line or just above it, else a time between the neighbouring readings."""
    before = answers[position - 1] if position else None
    after = answers[position] if position < len(answers) else None
    *above, line = recording.lines[
        max(before.line_number if before else 0, number - 1 - _LINES_UP_TO_DATE) : number
    ] or [""]
    in_front = re.split(r"[,;\t] ?(?=\D)|Unable to|Failed to|NVIDIA-SMI", line)[0].strip(" :")
    if moment := next(filter(None, map(dates.parse_line, [in_front, *reversed(above)])), None):
        at = recording.instant(moment)
        if (not before or before.at <= at) and (not after or at <= after.at):
            return at
    if not is_log or not answers:
        return None
    if before and after:
        return before.at + max(0, min(step, (after.at - before.at) // 2))
    return before.at + step if before else answers[0].at - step


def _add(facts: HostFacts, gpu: str, failures: list[_Failure], answers: list[Answer]) -> None:
    """A failure that no row can contradict ends when all the GPUs answer again without it."""
    has_rows = any(answer.gpu == gpu for answer in answers)
    expected = {answer.gpu for answer in answers[: failures[0].position]}
    for failure, end in zip(failures, [*(later.position for later in failures[1:]), len(answers)], strict=True):
        facts.readings.append(Reading(gpu, failure.at, failure.values))
        since = [answer for answer in answers[failure.position : end] if answer.at > failure.at]
        answering = {answer.gpu for answer in since}
        if since and gpu == NO_GPU:
            facts.readings.append(Reading(gpu, since[0].at, {"driver_state": int(DriverState.OK)}))
        # The other GPUs answer once between two failures, so it takes a second round.
        elif not has_rows and len(since) > len(answering) and answering >= expected:
            facts.readings.append(Reading(gpu, since[0].at, {"nvml_error": 0}))
