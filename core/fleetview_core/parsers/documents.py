"""Recognises what a file holds by its content, and hands each part to its reader."""

import re
from itertools import pairwise

from fleetview_core.catalog.metrics import HOST
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.parsers import dates
from fleetview_core.parsers.dcgm import saved
from fleetview_core.parsers.kernel import log
from fleetview_core.parsers.kernel.lines import Section, read_section
from fleetview_core.parsers.recording import Hints, Recording
from fleetview_core.parsers.smi import capture as smi_capture
from fleetview_core.parsers.smi import csv_header, csv_log, query, table
from fleetview_core.util.errors import NotForImport
from fleetview_core.util.times import Micros

MAX_FILE_BYTES = 512 * 2**20

_BUG_REPORT = re.compile(r"Start of NVIDIA bug report|nvidia-bug-report\.sh Version")
# A bug report rules off its parts, and lists several system logs under one rule.
_NEXT_LOG = re.compile(r"_{20,}|\s*(/var/log/\S+|journalctl\b.*|dmesg\b.*):\s*|\*\*\* /.*|==> .* <==")
# Of the files that a bug report copies, the installer's log quotes a kernel log of long ago.
_COPIED_FILE = re.compile(r"\*\*\* /(?!var/log/(messages|kern|syslog|dmesg))")
_UNAME = re.compile(r"^uname: Linux (\S+) (\S+)", re.MULTILINE)
_REPORT_DATE = re.compile(r"^Date: (.{10,60})$", re.MULTILINE)
_SMI_DATE = re.compile(r"^Timestamp +: (.{10,60})$", re.MULTILINE)
_LOG_INSTEAD = (
    "Log with `nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used,power.draw,temperature.gpu,clocks.sm "
    "--format=csv -l 10` instead."
)
_NOT_FOR_IMPORT = {
    r"^\[\d+\] [^|\n]+\| +\S+['°]C,|\"query_time\":": f"this is gpustat output. {_LOG_INSTEAD}",
    r"Every \d+[.,]\ds: ": f"this is a screen of `watch`, which redraws only what changes. {_LOG_INSTEAD}",
    r'system[./]gpu\.(process\.)?\d|"_wandb"': f"this is a Weights & Biases (W&B) export. {_LOG_INSTEAD}",
    r"^\[\w{3} \d\d \d{4} [\d:]{8}\] \[\w+\] \[tid \d+\]": "this is a Fabric Manager log, which has no driver events "
    "or metrics. Import the host's kernel log (`dmesg -T` or `journalctl -k`) for its Xid and SXid errors.",
    r"DCGM_FI_": "it names dcgm-exporter's metrics, but has no GPU's value in the exporter's own text format. Save a "
    "scrape with `curl http://HOST:9400/metrics`.",
    r"^# gpu +pwr": f"this is `nvidia-smi dmon` output. {_LOG_INSTEAD}",
}


def read(text: str, hints: Hints) -> Recording:
    if not text.strip():
        raise NotForImport("it is empty.")
    recording = Recording(hints)
    lines = text.split("\n")
    scraped = saved.read(lines, recording) if "DCGM_FI_" in text else False
    header = None if scraped else csv_log.header_of(lines, recording)
    if header and (hints.columns or not re.search(r"NVSMI LOG|NVRM: |<nvidia_smi_log>", text)):
        recording.found("CSV log")
        csv_log.read(lines, header, recording)
        return recording
    collected = _read_bug_report_head(text, recording)
    sections = _kernel_sections(lines)
    named = {stamp.host for part in sections for stamp in (part.last_stamp, *(e.stamp for e in part.logged))} - {None}
    if len(named) > 1 and hints.host:
        recording.note(f"It names {len(named)} hosts, and --host has made them one. Leave that out to keep them apart.")
    if len(named) == 1 and not recording.own_host:
        recording.own_host = named.pop()
    _read_nvidia_smi(text, lines, recording, collected)
    if sections:
        recording.found("kernel log")
        log.read(sections, recording, collected or hints.saved)
    # A bug report runs nvidia-smi after it has copied the logs, whatever their clocks say.
    logged = [event.last for facts in recording.hosts.values() for event in facts.events]
    table.read_failures(text, recording, collected and max([collected, *logged]))
    if not recording.formats:
        raise NotForImport(_why_not(text, lines))
    return recording


def _read_bug_report_head(text: str, recording: Recording) -> Micros | None:
    """When the report was made, if this is one and it says."""
    head = text[:20_000]
    if not _BUG_REPORT.search(head):
        return None
    recording.found("nvidia-bug-report")
    date, uname = _REPORT_DATE.search(head), _UNAME.search(head)
    moment = dates.parse_in_any_language(date[1]) if date else None
    if date and not moment:
        # nvidia-smi writes its own time in English everywhere.
        moment = dates.parse(own[1]) if (own := _SMI_DATE.search(text)) else None
        recording.note(f"Its date, {date[1]!r}, cannot be read; dated by {'nvidia-smi' if moment else 'its file'}.")
        date = None
    if moment and moment.tzinfo and not recording.hints.zone:
        recording.hints = recording.hints.with_zone(moment.tzinfo)
    if date and moment and not moment.tzinfo and not recording.hints.zone:
        recording.note(f"The zone in its date, {date[1]!r}, could be several.")
    collected = recording.instant(moment) if moment else None
    if uname:
        # Every log in it is this host's, under whichever of its names.
        recording.hints = recording.hints.with_host(uname[1])
        config = {"kernel.release": uname[2]}
        recording.facts().snapshots.append(
            Snapshot(Topic.CONFIG, HOST, collected or recording.undated_instant(), config)
        )
    return collected


def _kernel_sections(lines: list[str]) -> list[Section]:
    starts = [0, *(number for number, line in enumerate(lines) if len(line) < 200 and _NEXT_LOG.fullmatch(line))]
    parts = (part for part in pairwise([*starts, len(lines)]) if not _COPIED_FILE.match(lines[part[0]]))
    sections = (read_section(lines[start:end], start + 1) for start, end in parts)
    return [section for section in sections if section.is_kernel_log]


def _read_nvidia_smi(text: str, lines: list[str], recording: Recording, collected: Micros | None) -> None:
    captures = {
        "nvidia-smi -q -x": list(query.xml_captures(text, recording)),
        "nvidia-smi -q": query.text_captures(lines) if re.search(r"GPU [0-9A-Fa-f]{4,8}:\S+[ \t]*\n", text) else [],
    }
    # The table says less than -q does about the same moment.
    if not any(captures.values()) and "NVIDIA-SMI" in text:
        captures["nvidia-smi table"] = table.table_captures(lines)
    for name, found in captures.items():
        for capture in found:
            recording.found(name)
            smi_capture.add(capture, recording, collected)
    for number, line in enumerate(lines):
        if line.startswith("timestamp, ") and (header := csv_header.find([line])) and "pid" not in line.split(", "):
            end = next((at for at in range(number + 1, len(lines)) if not lines[at][:1].isdigit()), len(lines))
            if end > number + 1:
                recording.found("CSV log")
                csv_log.read(lines[number:end], header, recording, number + 1)


def _why_not(text: str, lines: list[str]) -> str:
    for pattern, reason in _NOT_FOR_IMPORT.items():
        if re.search(pattern, text[:20_000], re.MULTILINE):
            return reason
    if "NVSMI LOG" in text:
        return "this is `nvidia-smi -q` output, but no GPU is described in it."
    if width := csv_log.looks_headerless(lines):
        return (
            f"it has {width} columns but no header that fleetview knows. Name them in order with --columns, as they "
            "were given to --query-gpu; for example --columns timestamp,index,utilization.gpu,power.draw"
        )
    return (
        "not recognised. Import reads kernel logs, nvidia-smi output (the table, -q, -q -x, --query-gpu CSV), "
        "nvidia-bug-report.log and dcgm-exporter scrapes."
    )
