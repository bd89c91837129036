"""Reads a file here and sends its facts to the collector, which so never parses a stranger's file."""

import dataclasses
import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from fleetview_core.catalog.events import MILESTONES
from fleetview_core.client.collector import Client
from fleetview_core.model.facts import MAX_NAME_LENGTH, HostFacts, stable_id
from fleetview_core.parsers import documents, files, unpacking
from fleetview_core.parsers.recording import Hints, Recording
from fleetview_core.parsers.unpacking import ArchiveMember
from fleetview_core.util import times

FACTS_PER_REQUEST = 20_000

_EXTENSIONS = re.compile(r"(\.(log|txt|csv|tsv|xml|out|prom|gz|xz|bz2|zip|tar|tgz|txz|tbz2))+$", re.IGNORECASE)
_ANY_HOSTS = re.compile(r"dmesg|kern|kernel|kmsg|syslog|messages|journal|journalctl|nvidia-smi")


class Source(NamedTuple):
    """A file, or one of those in an archive."""

    name: str
    member: ArchiveMember
    hints: Hints


def sources(name: str, hints: Hints) -> list[Source]:
    saved = None
    if name == "-":
        members = unpacking.members(sys.stdin.buffer, documents.MAX_FILE_BYTES)
    else:
        with files.opened(Path(name)) as file:
            members = unpacking.members(file, documents.MAX_FILE_BYTES)
            saved = os.fstat(file.fileno()).st_mtime_ns // 1000
    # An archive is taken for the folder that it would unpack to.
    places = {one.name: f"{hints.default_host}/{one.name}" for one in members if one.name}
    hosts, found = default_hosts(list(places.values())), []
    for member in members:
        # Build tools and archives set file times to 0 or 1980.
        plausible = (
            at for at in (member.saved, saved) if at and hints.saved - 20 * 365 * times.DAY < at <= hints.saved
        )
        host = hosts[places[member.name]] if member.name else hints.default_host
        own = dataclasses.replace(hints, saved=next(plausible, hints.saved), default_host=host)
        found.append(Source(f"{name}/{member.name}" if len(members) > 1 else name, member, own))
    return found


def read(source: Source) -> tuple[Recording, str]:
    """The file's facts, and a digest of its text."""
    text = files.text_of(source.member)
    return documents.read(text, source.hints), hashlib.sha256(text.encode(errors="replace")).hexdigest()


def load(client: Client, source: Source, pool: str | None, progress: Callable[[int, int], None]) -> dict[str, Any]:
    """Says what was loaded and what was skipped."""
    (recording, digest), name, hints = read(source), source.name, source.hints
    # Only its content can tell a second copy that was dated differently. Undated piped output is always new.
    fingerprint = None if recording.undated and name == "-" else digest
    retime = any(hint is not None for hint in (hints.zone, hints.year, hints.boot_time, hints.start))
    parts = [part for facts in recording.hosts.values() for part in _parts(replace(facts, pool=pool))]
    new = {host: Counter[str]() for host in recording.hosts}
    for number, part in enumerate(parts):
        progress(number, len(parts))
        stored: Any = client._import(part, fingerprint and stable_id(fingerprint, number), retime)
        new[part.host].update(stored)
    return {
        "formats": recording.formats,
        "hosts": [_summary(facts) | {"new": dict(new[host])} for host, facts in recording.hosts.items()],
        "skipped": [
            {"reason": reason, "lines": count, "first_line": recording.first_skipped_line[reason]}
            for reason, count in recording.skipped.items()
        ],
        "notes": recording.notes,
    }


def default_hosts(names: Sequence[str]) -> dict[str, str]:
    """By file: its name, with its folder's in front where the name alone could be any host's."""
    paths = {name: Path(name).absolute() for name in names if name != "-"}
    stems = {name: _EXTENSIONS.sub("", path.name) for name, path in paths.items()}
    folders = Counter(stem for stem, _ in {(stem, paths[name].parent) for name, stem in stems.items()})
    hosts = {}
    for name, stem in stems.items():
        shared = folders[stem] > 1
        host = f"{paths[name].parent.name}-{stem}" if shared or _ANY_HOSTS.fullmatch(stem) else stem
        hosts[name] = re.sub(r"[^\w.-]+", "-", host)[:MAX_NAME_LENGTH] or Hints.default_host
    return hosts


def _parts(facts: HostFacts) -> Iterator[HostFacts]:
    longest = max(len(facts.readings), len(facts.events), len(facts.snapshots), 1)
    for start in range(0, longest, FACTS_PER_REQUEST):
        part = slice(start, start + FACTS_PER_REQUEST)
        yield replace(facts, readings=facts.readings[part], events=facts.events[part], snapshots=facts.snapshots[part])


def _summary(facts: HostFacts) -> dict[str, Any]:
    moments = [reading.at for reading in facts.readings] + [
        at for event in facts.events for at in (event.at, event.last)
    ]
    return {
        "host": facts.host,
        "gpus": len(facts.gpus),
        "readings": len(facts.readings),
        "event_lines": sum(event.count for event in facts.events if event.kind not in MILESTONES),
        "first": times.to_iso(min(moments)) if moments else None,
        "last": times.to_iso(max(moments)) if moments else None,
    }
