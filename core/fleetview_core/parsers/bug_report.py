"""The head of nvidia-bug-report.log, which names the host and the time for every other part of it."""

import re

from fleetview_core.model.facts import NO_GPU, Snapshot, Topic
from fleetview_core.parsers import dates
from fleetview_core.parsers.recording import Recording

NAME = "nvidia-bug-report"

_BUG_REPORT = re.compile(r"Start of NVIDIA bug report|nvidia-bug-report\.sh Version")
_UNAME = re.compile(r"^uname: Linux (\S+) (\S+)", re.MULTILINE)
_REPORT_DATE = re.compile(r"^Date: (.{10,60})$", re.MULTILINE)
_SMI_DATE = re.compile(r"^Timestamp +: (.{10,60})$", re.MULTILINE)


def read(recording: Recording) -> None:
    head = recording.text[:20_000]
    if not _BUG_REPORT.search(head):
        return
    recording.found(NAME)
    date, uname = _REPORT_DATE.search(head), _UNAME.search(head)
    moment = dates.parse_in_any_language(date[1]) if date else None
    if date and not moment:
        # nvidia-smi writes its own time in English everywhere.
        moment = dates.parse(own[1]) if (own := _SMI_DATE.search(recording.text)) else None
        recording.note(f"Its date, {date[1]!r}, cannot be read; dated by {'nvidia-smi' if moment else 'its file'}.")
        date = None
    if moment and moment.tzinfo and not recording.hints.zone:
        recording.hints = recording.hints.with_zone(moment.tzinfo)
    if date and moment and not moment.tzinfo and not recording.hints.zone:
        recording.note(f"The zone in its date, {date[1]!r}, could be several.")
    recording.collected = recording.instant(moment) if moment else None
    if uname:
        # Every log in it is this host's, under whichever of its names.
        recording.hints = recording.hints.with_host(uname[1])
        config = {"kernel.release": uname[2]}
        recording.facts().snapshots.append(
            Snapshot(Topic.CONFIG, NO_GPU, recording.collected or recording.undated_instant(), config)
        )
